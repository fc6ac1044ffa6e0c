#include "core/blocks.h"
#include "core/slots.h"
#include "cuda/common/device.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/start.cuh"
#include "cuda/helpers/schedule_setup.h"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda {
namespace {

struct Setup {
  Problem problem;
  Schedule schedule;
};

// ---- The list of tiles ----

constexpr int kListThreads = 1024;
constexpr int kCostClasses = 32;

// In blocks.
FLASH_DEVICE int cost_of(const Setup& setup, const Tile& tile) {
  const auto& [problem, schedule] = setup;
  const Band band = band_of(problem, tile, schedule.keys_resident);
  const Interval seen = Sight::of(band, tile.row, schedule.tile_rows).of_any;
  return blocks_of(seen, schedule.block_columns).size();
}

// A counting sort by the logarithm of a tile's cost. That is fine enough to balance the load, and
// coarse enough to leave a sequence's tiles together.
__global__ void __launch_bounds__(kListThreads) list_tiles(const __grid_constant__ Setup setup) {
  const auto& [problem, schedule] = setup;
  __shared__ int cursors[kCostClasses];
  if (threadIdx.x < kCostClasses) cursors[threadIdx.x] = 0;
  ptx::admit_next_kernel();
  await_inputs(setup);

  const bool valid =
      starts_seem_valid(problem, schedule.rows_of(problem), threadIdx.x, kListThreads);
  const SlotReader tile_in(problem, schedule, __syncthreads_and(valid));

  const auto for_each_tile = [&](auto visit) {
    for (int slot = threadIdx.x; slot < setup.schedule.list_capacity; slot += kListThreads) {
      const Tile tile = tile_in(slot);
      if (tile.row >= tile.row_capacity) continue;
      visit(tile, __clz(cost_of(setup, tile) | 1));
    }
  };

  for_each_tile([&](const Tile&, int cost_class) { atomicAdd(&cursors[cost_class], 1); });
  __syncthreads();
  if (threadIdx.x < kCostClasses) {
    const int count = cursors[lane()], end = running_sum(count);
    cursors[lane()] = end - count;
    if (lane() == kCostClasses - 1) *schedule.list_size = end;
    if (lane() == 0 && schedule.ticket_counter) *schedule.ticket_counter = 0;
  }
  __syncthreads();
  for_each_tile([&](const Tile& tile, int cost_class) {
    setup.schedule.list[atomicAdd(&cursors[cost_class], 1)] = tile;
  });
}

__global__ void clear_counter(int* counter) {
  ptx::admit_next_kernel();
  ptx::follow_previous_kernel();
  *counter = 0;
}

// ---- Segment tables: a warp for each entry ----

constexpr int kSegmentWarps = 8;

FLASH_DEVICE int64_t warp_index() { return int64_t{blockIdx.x} * kSegmentWarps + threadIdx.x / 32; }

// blockIdx.y is 0 for tiles and 1 for blocks.
__global__ void find_segment_ranges(const __grid_constant__ Setup setup) {
  const auto& [problem, schedule] = setup;
  ptx::follow_previous_kernel();
  const bool tiles = blockIdx.y == 0;
  const Side& side = tiles ? schedule.rows_of(problem) : schedule.columns_of(problem);
  const int size = tiles ? schedule.tile_rows : schedule.block_columns;
  const int runs = ceil_div(side.rows, size);
  if (warp_index() >= int64_t{problem.batch} * runs) return;

  const int64_t* ids = side.segment_ids + warp_index() / runs * side.rows;
  const int first = warp_index() % runs * size;
  SegmentRange range{ids[first], ids[first]};
  for (int i = first + lane(); i < lesser(first + size, side.rows); i += 32) {
    range = {lesser(range.low, ids[i]), greater(range.high, ids[i])};
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    range.low = lesser<int64_t>(range.low, __shfl_xor_sync(kAllLanes, range.low, distance));
    range.high = greater<int64_t>(range.high, __shfl_xor_sync(kAllLanes, range.high, distance));
  }
  if (lane() == 0) (tiles ? schedule.tile_segments : schedule.block_segments)[warp_index()] = range;
}

__global__ void find_matching_blocks(const __grid_constant__ Setup setup) {
  const auto& [problem, schedule] = setup;
  ptx::follow_previous_kernel();
  if (warp_index() >= int64_t{problem.batch} * schedule.tiles_per_sequence) return;

  const int blocks = schedule.blocks_per_sequence;
  const SegmentRange tile = schedule.tile_segments[warp_index()];
  const SegmentRange* ranges =
      schedule.block_segments + warp_index() / schedule.tiles_per_sequence * blocks;
  Interval matching{blocks, 0};
  for (int block = lane(); block < blocks; block += 32) {
    if (tile.may_match(ranges[block])) matching = {lesser(matching.begin, block), block + 1};
  }
  matching = {__reduce_min_sync(kAllLanes, matching.begin),
              __reduce_max_sync(kAllLanes, matching.end)};
  if (lane() == 0) schedule.matching_blocks[warp_index()] = matching;
}

LaunchShape warp_for_each(int64_t entries, unsigned tables) {
  return {dim3(ceil_div<int64_t>(entries, kSegmentWarps), tables), 32 * kSegmentWarps};
}

}  // namespace

void set_up_schedule(const Problem& problem, const Schedule& schedule, Queue queue) {
  const Setup setup{problem, schedule};
  if (schedule.list) {
    launch(list_tiles, {1, kListThreads}, setup, queue);
  } else if (schedule.ticket_counter) {
    launch(clear_counter, {1, 1}, schedule.ticket_counter, queue);
  }
  if (schedule.tile_segments) {
    const int64_t tiles = int64_t{problem.batch} * schedule.tiles_per_sequence;
    const int64_t blocks = int64_t{problem.batch} * schedule.blocks_per_sequence;
    launch(find_segment_ranges, warp_for_each(greater(tiles, blocks), 2), setup, queue);
    launch(find_matching_blocks, warp_for_each(tiles, 1), setup, queue);
  }
}

}  // namespace flash::cuda
