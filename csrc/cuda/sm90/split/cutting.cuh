// Decides, on the device and from the true lengths, into how many pieces each tile is cut.
//
// One number settles it: the most blocks that a piece may have. Each lane of a warp estimates the
// call's time under another such limit, and the best wins.
#pragma once

#include "core/blocks.h"
#include "core/slots.h"
#include "cuda/common/fragment.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

using namespace cuda;

// Times are in steps of a full tile.
inline constexpr float kPieceTime = 1.7f;  // to begin and end a piece
inline constexpr float kMergeTime = 1.f;   // to have anything to merge

// The tile of a slot, uncut. It has no piece if the slot is empty, and else at least one block.
FLASH_DEVICE CutTile tile_in(const PieceParams& params, const SlotReader& slots, int slot) {
  const Schedule& schedule = params.schedule;
  const Tile tile = slots(slot);
  const Band band = band_of(params.problem, tile, false, /*takes_chunks=*/true);
  const bool exists = tile.row < tile.row_capacity;
  Interval blocks =
      blocks_of(Sight::of(band, tile.row, schedule.tile_rows).of_any, schedule.block_columns);
  int steps = blocks.size();
  if (schedule.maps.words && exists) {
    const MapSummary seen = schedule.maps.of_all_heads(tile.batch, params.problem.mask.heads,
                                                       tile.row / schedule.tile_rows);
    blocks = blocks.within(seen.hull);
    steps = lesser(seen.count, blocks.size());
  }
  if (blocks.empty()) return {tile, {0, 1}, kWholeTile, exists, 1};
  return {tile, blocks, kWholeTile, exists, steps};
}

FLASH_DEVICE int pieces_under(int limit, int blocks) { return ceil_div<unsigned>(blocks, limit); }

FLASH_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// It lies in shared memory, and a thread block of kWarps warps uses it together.
template <int kWarps>
class PieceSearch {
 public:
  // For each unit.
  struct Load {
    float tiles, steps;
    float streamed_steps;   // those of tiles that streams_alone()
    float distinct_blocks;  // that must come from DRAM
  };

  // each_tile(visit) calls visit(tile) for all of a thread's tiles, as often in every thread.
  template <class EachTile>
  FLASH_DEVICE Load weigh(const PieceParams& params, EachTile each_tile) {
    const Schedule& schedule = params.schedule;
    const int warp = threadIdx.x / 32;
    Load own{};
    int longest = 0;
    each_tile([&](const CutTile& cut) {
      const float blocks = cut.pieces * cut.steps;
      const float sharing =
          greater(ceil_div<unsigned>(cut.tile.row_length, schedule.tile_rows), 1u);
      own.tiles += cut.pieces;
      own.steps += blocks;
      own.streamed_steps += streams_alone(schedule, cut.tile) ? blocks : 0.f;
      own.distinct_blocks += blocks * ptx::reciprocal(sharing * schedule.units_per_stream);
      longest = greater(longest, cut.pieces * cut.steps);
    });
    own = summed(own);
    longest = __reduce_max_sync(kAllLanes, longest);
    if (lane() == 0) loads_[warp] = own, longest_[warp] = longest;
    if (warp == 0) trials_[lane()] = {};
    __syncthreads();
    return summed(lane() < kWarps ? loads_[lane()] : Load{});
  }

  // After weigh(). Gives the limit.
  template <class EachTile>
  FLASH_DEVICE int choose(const PieceParams& params, Load load, EachTile each_tile) {
    const PiecePlan& plan = params.plan;
    const int longest = __reduce_max_sync(kAllLanes, lane() < kWarps ? longest_[lane()] : 0);
    const float per_worker = float(params.schedule.units.size()) * ptx::reciprocal(plan.workers);

    // From a quarter of a worker's share to four times it, and then no limit.
    const float share = fmaxf(load.steps * per_worker, 2.f);
    const float wanted = lane() == 31 ? kMaxRows : share * ptx::exp2((lane() - 16) / 8.f);
    const int limit = clamp<float>(ceilf(wanted), 1, greater(longest, 1));
    const int lowest = __shfl_sync(kAllLanes, limit, 0);
    if (plan.extra_piece_capacity == 0 || lowest >= longest) return kMaxRows;

    Trial own{};
    each_tile([&](const CutTile& cut) {
      // Dealt out like cards, or a few warps would have all of a small call's tiles.
      dealt_[threadIdx.x % kWarps][threadIdx.x / kWarps] = {cut.pieces * cut.steps,
                                                            rows_in_use(params.schedule, cut.tile)};
      __syncthreads();
      const auto [own_blocks, own_rows] = dealt_[threadIdx.x / 32][lane()];
      __syncthreads();
      uint32_t lanes = __ballot_sync(kAllLanes, own_blocks > lowest);
      for (; lanes; lanes &= lanes - 1) {
        const int owner = __ffs(lanes) - 1;
        const int blocks = __shfl_sync(kAllLanes, own_blocks, owner);
        const int rows = __shfl_sync(kAllLanes, own_rows, owner);
        const int pieces = pieces_under(limit, blocks);
        own.extra_pieces += pieces - 1;
        own.partial_rows += pieces > 1 ? pieces * rows : 0;
        own.longest = greater(own.longest, pieces_under(pieces, blocks));
        if (2 * blocks > limit) own.long_pieces += pieces, own.long_blocks += blocks;
      }
    });
    if (own.longest) trials_[lane()].add(own);
    __syncthreads();

    const float time = trials_[lane()].time(plan, load, params.schedule.units.size(), per_worker);
    // Times are positive, so they compare as integers. The low bits prefer the higher limit.
    const int rank = (__float_as_int(time) & ~31) | (31 - lane());
    return __shfl_sync(kAllLanes, limit, 31 - __reduce_min_sync(kAllLanes, rank) % 32);
  }

 private:
  // What one limit makes of the tiles that any limit cuts. A long piece has over half the limit.
  struct Trial {
    int extra_pieces, partial_rows, longest, long_pieces;
    unsigned long_blocks;

    FLASH_DEVICE void add(const Trial& other) {
      atomicAdd(&extra_pieces, other.extra_pieces);
      atomicAdd(&partial_rows, other.partial_rows);
      atomicMax(&longest, other.longest);
      atomicAdd(&long_pieces, other.long_pieces);
      atomicAdd(&long_blocks, other.long_blocks);
    }

    FLASH_DEVICE float time(const PiecePlan& plan, Load load, int units, float per_worker) const {
      const int pieces = int(load.tiles) + extra_pieces;
      const float even = (load.steps + pieces * kPieceTime) * per_worker + 0.1f * longest;
      const float typical = long_blocks * ptx::reciprocal(greater(long_pieces, 1));
      const float in_waves =
          ceil_div<unsigned>(long_pieces * units, plan.workers) * (typical + kPieceTime);
      const float busiest = fmaxf(fmaxf(even, in_waves), longest + kPieceTime);
      const bool fits =
          extra_pieces <= plan.extra_piece_capacity && partial_rows <= plan.partial_capacity;
      // Where DRAM sets the pace, the last workers catch up, but too few cannot keep it busy.
      const float waiting = load.distinct_blocks * per_worker * plan.block_wait +
                            0.5f * (busiest - load.steps * per_worker);
      const float merging = kMergeTime + plan.partial_time * partial_rows * per_worker;
      const float time = fmaxf(busiest, waiting) + (partial_rows ? merging : 0.f);
      return fits ? time : CUDART_INF_F;
    }
  };

  static FLASH_DEVICE Load summed(Load load) {
    return {warp_sum(load.tiles), warp_sum(load.steps), warp_sum(load.streamed_steps),
            warp_sum(load.distinct_blocks)};
  }

  Load loads_[kWarps];
  int longest_[kWarps];
  Trial trials_[32];
  struct {
    int blocks, rows;
  } dealt_[kWarps][32 + 1];
};

}  // namespace flash::sm90
