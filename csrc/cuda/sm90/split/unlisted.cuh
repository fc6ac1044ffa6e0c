// The plan of a call with fewer tiles than workers. Each worker makes it for itself, which is quicker
// than a launch, and takes every so-many-th piece.
#pragma once

#include "cuda/sm90/split/cutting.cuh"

namespace flash::sm90 {

// In shared memory.
struct OwnPieces {
  Piece pieces[kMostUnlistedPieces];
  int count;
};

// In shared memory. A thread takes one slot.
template <int kWarps>
class UnlistedPlanner {
 public:
  // By the whole block, which must meet at a barrier before it reads `own`.
  FLASH_DEVICE void plan(const PieceParams& params, OwnPieces& own) {
    const Schedule& schedule = params.schedule;
    const bool valid = starts_seem_valid(params.problem, params.problem.queries, threadIdx.x, 32 * kWarps);
    const SlotReader slots(params.problem, schedule,
                           !params.problem.packed() || __syncthreads_and(valid), params.cache.first_slots);
    CutTile cut = tile_in(params, slots, threadIdx.x);
    const auto each_tile = [&](auto visit) { visit(cut); };
    const int limit = search_.choose(params, search_.weigh(params, each_tile), each_tile);

    cut.pieces *= pieces_under(limit, cut.blocks.size());
    const int is_split = cut.pieces > 1;
    Tally all;
    const Tally before = tally({cut.pieces, is_split, is_split * cut.pieces * rows_in_use(schedule, cut.tile), is_split * rows_stored(schedule, cut.tile), cut.pieces}, all);
    cut.first_partial = before.partial_rows;

    // A unit's pieces run together, since they share keys.
    int count = 0;
    for (unsigned ticket = blockIdx.x; ticket < all.pieces * schedule.units.size(); ticket += gridDim.x, ++count) {
      const int unit = ticket / all.pieces, index = ticket % all.pieces - before.pieces;
      if (index < 0 || index >= cut.pieces) continue;
      own.pieces[count] = cut.piece(schedule, index);
      own.pieces[count].unit = unit;
    }
    if (threadIdx.x == 0) own.count = count;

    if (blockIdx.x + 1 < gridDim.x || !params.plan.counts) return;
    if (is_split) params.plan.split_tiles[before.split_tiles] = cut;
    if (threadIdx.x == 0) {
      *params.plan.counts = {.split_tiles = all.split_tiles, .most_rows = all.most_rows, .most_pieces = all.most_pieces};
    }
  }

 private:
  struct Tally {
    int pieces, split_tiles, partial_rows;
    int most_rows, most_pieces;
  };

  static FLASH_DEVICE Tally of_warp(Tally own) {
    return {__reduce_add_sync(kAllLanes, own.pieces), __reduce_add_sync(kAllLanes, own.split_tiles),
            __reduce_add_sync(kAllLanes, own.partial_rows), __reduce_max_sync(kAllLanes, own.most_rows),
            __reduce_max_sync(kAllLanes, own.most_pieces)};
  }

  // Gives the sums of the threads before this one.
  FLASH_DEVICE Tally tally(Tally own, Tally& all) {
    const int warp = threadIdx.x / 32;
    const Tally whole_warp = of_warp(own);
    if (lane() == 0) warps_[warp] = whole_warp;
    __syncthreads();
    const Tally theirs = lane() < kWarps ? warps_[lane()] : Tally{};
    all = of_warp(theirs);
    const Tally earlier = of_warp(lane() < warp ? theirs : Tally{});
    return {earlier.pieces + running_sum(own.pieces) - own.pieces,
            earlier.split_tiles + running_sum(own.split_tiles) - own.split_tiles,
            earlier.partial_rows + running_sum(own.partial_rows) - own.partial_rows};
  }

  PieceSearch<kWarps> search_;
  Tally warps_[kWarps];
};

}  // namespace flash::sm90
