// One thread block estimates the pass's time under 32 limits on a piece's length, a warp for each,
// and cuts the tiles that exceed the best. The cuts follow from the mask and the sizes alone, so
// equal calls sum in equal order.
#include "core/blocks.h"
#include "core/slots.h"
#include "cuda/common/device.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/start.cuh"
#include "cuda/helpers/long_tiles.h"

namespace flash::cuda {
namespace {

constexpr int kLimits = 32, kCuttingThreads = 32 * kLimits;

struct CuttingJob {
  Problem problem;
  Schedule schedule;

  FLASH_DEVICE Tile tile_in(int slot) const { return SlotReader(problem, schedule, true)(slot); }

  FLASH_DEVICE Interval blocks_in_band(const Tile& tile) const {
    const Band band = band_of(problem, tile, true, /*takes_chunks=*/true);
    return blocks_of(Sight::of(band, tile.row, schedule.tile_rows).of_any, schedule.block_columns);
  }

  FLASH_DEVICE int map_of(const Tile& tile, int head) const {
    return schedule.maps.index(tile.batch, head, tile.row / schedule.tile_rows);
  }
};

// A partial block counts as a step and a half, since it waits for its cells.
FLASH_DEVICE TileSteps count_steps(const CuttingJob& job, const Tile& tile) {
  const int in_band = job.blocks_in_band(tile).size(), heads = job.problem.mask.heads;
  TileSteps steps{};
  for (int head = 0; head < heads; ++head) {
    const MapSummary summary = job.schedule.maps.summaries[job.map_of(tile, head)];
    const int own = lesser(summary.count, in_band) + lesser(summary.partial_count, in_band) / 2;
    steps.most = greater(steps.most, own);
    steps.mean += float(own) / heads;
  }
  return steps;
}

FLASH_DEVICE float warp_total(float x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

struct Estimate {
  int limit;  // as TileSteps counts
  float time;
};

// By a warp. The first cuts nothing, and the last makes some 130 pieces of the longest tile.
FLASH_DEVICE Estimate estimate(const Schedule& schedule, int warp) {
  constexpr float kTileSteps = 1.5f, kPieceSteps = 5;  // to begin and end one, and to add its sums
  constexpr float kLateStart = 1.1f;                   // of the longest
  const LongTiles& tiles = schedule.long_tiles;
  const float heads = schedule.heads_per_unit;
  const float waves_each = float(schedule.units.size()) / schedule.thread_blocks;

  int longest = 0;
  for (int slot = lane(); slot < schedule.list_capacity; slot += 32) {
    longest = greater(longest, tiles.steps[slot].most);
  }
  longest = __reduce_max_sync(kAllLanes, longest);
  const int shortest = ceil_div(LongTiles::kFewestSteps, schedule.heads_per_unit);
  const int limit = greater(ceil_div(longest, 1 + warp + warp * warp / 10), shortest);

  float all = 0, cut = 0, pieces = 0;
  for (int slot = lane(); slot < schedule.list_capacity; slot += 32) {
    const auto [most, mean] = tiles.steps[slot];
    all += mean * heads + kTileSteps;
    if (most > limit) cut += mean * heads, pieces += ceil_div(most, limit);
  }
  all = warp_total(all), cut = warp_total(cut), pieces = warp_total(pieces);
  if (pieces > tiles.capacity) return {limit, CUDART_INF_F};

  const float even = waves_each * (all + pieces * kPieceSteps);
  const float time = fmaxf(even, kLateStart * lesser(limit, longest) * heads);
  if (pieces == 0) return {limit, time};
  const float in_waves = ceilf(waves_each * pieces) * (cut / pieces + kPieceSteps);
  return {limit, fmaxf(time, in_waves) + kPieceSteps};
}

__global__ void __launch_bounds__(kCuttingThreads, 1)
    cutting_kernel(const __grid_constant__ CuttingJob job) {
  const Schedule& schedule = job.schedule;
  const LongTiles& tiles = schedule.long_tiles;
  __shared__ Estimate estimates[kLimits];
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  ptx::admit_next_kernel();
  await_inputs(job);

  for (int slot = threadIdx.x; slot < schedule.list_capacity; slot += kCuttingThreads) {
    tiles.steps[slot] = count_steps(job, job.tile_in(slot));
  }
  __syncthreads();
  const Estimate own = estimate(schedule, threadIdx.x / 32);
  if (lane() == 0) estimates[threadIdx.x / 32] = own;
  __syncthreads();
  Estimate best = estimates[0];
  for (const Estimate& other : estimates) best = other.time < best.time ? other : best;

  for (int slot = threadIdx.x; slot < schedule.list_capacity; slot += kCuttingThreads) {
    if (tiles.steps[slot].most <= best.limit) continue;
    const Tile tile = job.tile_in(slot);
    const int pieces = ceil_div(tiles.steps[slot].most, best.limit);
    const int first = atomicAdd(&count, pieces);
    for (int i = 0; i < pieces; ++i) tiles.pieces[first + i] = {tile, i, pieces};
  }
  __syncthreads();
  if (threadIdx.x == 0) *tiles.verdict = {best.limit, count};

  // Each unit's pieces take equal shares of the blocks that it sees.
  const int units = schedule.units.size();
  for (int i = threadIdx.x; i < count * units; i += kCuttingThreads) {
    const auto [tile, index, pieces] = tiles.pieces[i / units];
    const int map = job.map_of(tile, i % units * schedule.heads_per_unit);
    tiles.blocks[i] =
        BlockMap(schedule.maps.words_of(map)).share_of(job.blocks_in_band(tile), index, pieces);
  }
}

}  // namespace

void cut_long_tiles(const Problem& problem, const Schedule& schedule, Queue queue) {
  launch(cutting_kernel, {1, kCuttingThreads}, CuttingJob{problem, schedule}, queue);
}

}  // namespace flash::cuda
