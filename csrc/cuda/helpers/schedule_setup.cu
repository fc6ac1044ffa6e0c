#include "core/blocks.h"
#include "core/slots.h"
#include "cuda/common/device.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/start.cuh"
#include "cuda/helpers/long_tiles.h"
#include "cuda/helpers/schedule_setup.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/progress.cuh"

namespace flash::cuda {
namespace {

struct Setup {
  Problem problem;
  Schedule schedule;
};

// ---- The list of tiles ----

constexpr int kListThreads = 1024;
constexpr int kCostClasses = 32;

struct ListJob {
  Setup setup;
  bool runs_ahead;
};

// In blocks.
FLASH_DEVICE int cost_of(const Setup& setup, const Tile& tile) {
  const auto& [problem, schedule] = setup;
  const Band band = band_of(problem, tile, schedule.keys_resident, /*takes_chunks=*/true);
  const Interval seen = Sight::of(band, tile.row, schedule.tile_rows).of_any;
  const int blocks = blocks_of(seen, schedule.block_columns).size();
  const BlockMaps& maps = schedule.maps;
  if (!maps.words) return blocks;
  // The heads share one list, so the first stands for all.
  return lesser(blocks,
                maps.summaries[maps.index(tile.batch, 0, tile.row / schedule.tile_rows)].count);
}

// By a warp, whose lanes have a class each, with so many tiles and steps. Returns how many of the
// shortest tiles keep the other thread blocks busy while the last unit's longest runs.
FLASH_DEVICE int count_trailing(const Schedule& schedule, int tiles, float steps) {
  const float mean = steps / greater(tiles, 1);
  const int top = __ffs(__ballot_sync(kAllLanes, tiles > 0) | 1u << 31) - 1;
  float so_far = steps;
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, so_far, distance);
    if (lane() >= distance) so_far += earlier;
  }
  const float all = __shfl_sync(kAllLanes, so_far, 31), longest = __shfl_sync(kAllLanes, mean, top);
  const float needed =
      (longest * schedule.thread_blocks - all * schedule.units_per_stream) / schedule.units.size();
  const float own = fminf(fmaxf(needed - (all - so_far), 0.f), steps);
  return __reduce_add_sync(kAllLanes, tiles > 0 ? lesser(int(ceilf(own / mean)), tiles) : 0);
}

// A counting sort by the logarithm of a tile's cost. That is fine enough to balance the load, and
// coarse enough to leave a sequence's tiles together.
__global__ void __launch_bounds__(kListThreads) list_tiles(const __grid_constant__ ListJob job) {
  const Setup& setup = job.setup;
  const auto& [problem, schedule] = setup;
  __shared__ int cursors[kCostClasses];
  __shared__ float steps[kCostClasses];  // only under a Mask
  if (threadIdx.x < kCostClasses) cursors[threadIdx.x] = 0, steps[threadIdx.x] = 0.f;
  ptx::admit_next_kernel();
  if (job.runs_ahead) {
    ptx::acquire_from_device();
  } else {
    await_inputs(job);
  }

  const bool valid = __syncthreads_and(
      starts_seem_valid(problem, schedule.rows_of(problem), threadIdx.x, kListThreads));
  const SlotReader tile_in(problem, schedule, valid);

  const auto for_each_tile = [&](auto visit) {
    const auto visit_if_any = [&](const Tile& tile) {
      if (tile.row < tile.row_capacity) visit(tile, cost_of(setup, tile) | 1);
      return tile.row < tile.row_capacity;
    };
    if (valid && setup.schedule.share.is_remainder()) {
      // Few of the many sequences are left, so it is faster to ask each than to search for slots.
      for (int sequence = threadIdx.x - 1; sequence <= setup.problem.batch;
           sequence += kListThreads) {
        Tile tile = tile_in.in_packed(sequence, 0);
        while (visit_if_any(tile)) tile.row += setup.schedule.tile_rows;
      }
    } else {
      for (int slot = threadIdx.x; slot < setup.schedule.list_capacity; slot += kListThreads) {
        if (!setup.schedule.long_tiles.has(slot)) visit_if_any(tile_in(slot));
      }
    }
  };

  for_each_tile([&](const Tile&, int cost) {
    atomicAdd(&cursors[__clz(cost)], 1);
    if (setup.schedule.maps.words) atomicAdd(&steps[__clz(cost)], float(cost));
  });
  __syncthreads();
  if (threadIdx.x < kCostClasses) {
    const int count = cursors[lane()], end = running_sum(count);
    cursors[lane()] = end - count;
    if (lane() == kCostClasses - 1) *schedule.list_size = end;
    if (schedule.maps.words) {
      const int trailing = count_trailing(schedule, count, steps[lane()]);
      if (lane() == kCostClasses - 1) schedule.list_size[1] = end - trailing;
    }
    if (lane() == 0 && schedule.ticket_counter && !schedule.counter_is_clear)
      *schedule.ticket_counter = 0;
  }
  __syncthreads();
  for_each_tile([&](const Tile& tile, int cost) {
    setup.schedule.list[atomicAdd(&cursors[__clz(cost)], 1)] = tile;
  });
  if (job.runs_ahead) ptx::follow_previous_kernel();  // since the next waits only for this one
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
  Interval in_part{blocks, 0}, wholly{blocks, 0};
  int whole_blocks = 0;
  for (int block = lane(); block < blocks; block += 32) {
    if (tile.may_match(ranges[block])) in_part = {lesser(in_part.begin, block), block + 1};
    if (!tile.all_match(ranges[block])) continue;
    wholly = {lesser(wholly.begin, block), block + 1};
    ++whole_blocks;
  }
  for (Interval* hull : {&in_part, &wholly}) {
    *hull = {__reduce_min_sync(kAllLanes, hull->begin), __reduce_max_sync(kAllLanes, hull->end)};
  }
  if (__reduce_add_sync(kAllLanes, whole_blocks) != wholly.size()) wholly = {0, 0};
  if (lane() == 0) schedule.matching_blocks[warp_index()] = {in_part, wholly};
}

LaunchShape warp_for_each(int64_t entries, unsigned tables) {
  return {dim3(ceil_div<int64_t>(entries, kSegmentWarps), tables), 32 * kSegmentWarps};
}

// ---- A Mask's maps: a thread block for each, and a warp for each word ----

constexpr int kMostMapWarps = 16;

FLASH_INLINE int map_warps(const Schedule& schedule) {
  return lesser(schedule.maps.words_per_map, kMostMapWarps);
}

__global__ void map_blocks(const __grid_constant__ Setup setup) {
  constexpr int kCell = CellMask::kCell;
  const auto& [problem, schedule] = setup;
  const CellMask& mask = problem.mask;
  __shared__ MapSummary summaries[kMostMapWarps];
  const int index = blockIdx.x, slice = index / schedule.tiles_per_sequence;
  const int warp = threadIdx.x / 32, warps = map_warps(schedule);

  const auto cells_of = [](int run, int size, const Side& side) {
    return blocks_of({run * size, lesser((run + 1) * size, side.rows)}, kCell);
  };
  const Interval down =
      cells_of(index % schedule.tiles_per_sequence, schedule.tile_rows, schedule.rows_of(problem));
  const int64_t key_cells = ceil_div(problem.keys.rows, kCell);
  const int32_t* codes = mask.cells + slice * key_cells * ceil_div(problem.queries.rows, kCell);
  const int64_t row_stride = schedule.keys_resident ? 1 : key_cells,
                column_stride = schedule.keys_resident ? key_cells : 1;
  ptx::follow_previous_kernel();

  MapSummary summary{};
  for (int word = warp; word < schedule.maps.words_per_map; word += warps) {
    const Interval across =
        cells_of(32 * word + lane(), schedule.block_columns, schedule.columns_of(problem));
    bool any = false, all = true;
    constexpr int kMostCells = 3;  // that a tile or a block touches
    const auto is_touched = [&](int i) {
      return i / kMostCells < down.size() && i % kMostCells < across.size();
    };
    int found[kMostCells * kMostCells];  // all in flight together
#pragma unroll
    for (int i = 0; i < kMostCells * kMostCells; ++i) {
      const int row = down.begin + i / kMostCells, column = across.begin + i % kMostCells;
      found[i] = is_touched(i) ? codes[row * row_stride + column * column_stride] : 0;
    }
#pragma unroll
    for (int i = 0; i < kMostCells * kMostCells; ++i) {
      any |= is_touched(i) && found[i] != CellMask::kEmpty;
      all &= !is_touched(i) || found[i] == CellMask::kFull;
    }
    const uint32_t seen = __ballot_sync(kAllLanes, any);
    const uint32_t partial = seen & __ballot_sync(kAllLanes, !all);
    if (lane() == 0) schedule.maps.words_of(index)[word] = {seen, partial};
    if (!seen) continue;
    if (summary.count == 0) summary.hull.begin = 32 * word + __ffs(seen) - 1;
    summary.hull.end = 32 * word + highest_bit(seen) + 1;
    summary.count += count_bits(seen);
    summary.partial_count += count_bits(partial);
  }
  if (lane() == 0) summaries[warp] = summary;
  __syncthreads();
  if (warp > 0) return;
  summary = lane() < warps ? summaries[lane()] : MapSummary{};
  const int count = __reduce_add_sync(kAllLanes, summary.count);
  const int begin = __reduce_min_sync(kAllLanes, summary.count ? summary.hull.begin : INT32_MAX);
  summary = {{count ? begin : 0, __reduce_max_sync(kAllLanes, summary.hull.end)},
             count,
             __reduce_add_sync(kAllLanes, summary.partial_count)};
  if (lane() == 0) schedule.maps.summaries[index] = summary;
}

}  // namespace

void set_up_schedule(const Problem& problem, const Schedule& schedule, Queue queue,
                     bool runs_ahead) {
  const Setup setup{problem, schedule};
  if (schedule.maps.words) {
    const int64_t maps =
        int64_t{problem.mask.batch} * problem.mask.heads * schedule.tiles_per_sequence;
    launch(map_blocks, {dim3(maps), 32 * map_warps(schedule)}, setup, queue);
  }
  if (schedule.long_tiles.capacity) cut_long_tiles(problem, schedule, queue);
  if (schedule.list) {
    launch(list_tiles, {1, kListThreads}, ListJob{setup, runs_ahead}, queue);
  } else if (schedule.ticket_counter && !schedule.counter_is_clear) {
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
