// Lists the pieces of a call with many tiles, in two queues and roughly longest first.
#include "cuda/common/device.h"
#include "cuda/common/start.cuh"
#include "cuda/sm90/split/cutting.cuh"
#include "cuda/sm90/split/launch.h"

namespace flash::sm90 {
namespace {

constexpr int kListWarps = 16, kListThreads = 32 * kListWarps;

// A counting sort, with two classes to each power of two. That is fine enough to balance the load,
// and coarse enough to leave a sequence's tiles together.
constexpr int kQueueClasses = 32;

FLASH_DEVICE int size_class(float blocks) {
  const int doubled_log = (__float_as_int(fmaxf(blocks, 1.f)) - __float_as_int(1.f)) >> 22;
  return greater(kQueueClasses - 1 - doubled_log, 0);
}

FLASH_DEVICE int class_of(const Schedule& schedule, const CutTile& cut) {
  const int queue = streams_alone(schedule, cut.tile) ? kStreamQueue : kComputeQueue;
  return queue * kQueueClasses + size_class(pieces_under(cut.pieces, cut.steps));
}

// Such that both queues would end together if DRAM kept up. If it does not, it is never idle. But
// first, each queue's `urgent` pieces, which no worker has time for two of, must start at once.
FLASH_DEVICE int streaming_workers(int workers, float steps, float streamed_steps,
                                   const int (&urgent)[kPieceQueues]) {
  constexpr float kStreamedStep = 1.1f;  // however few its rows, it waits for DRAM
  const int all_urgent = urgent[kComputeQueue] + urgent[kStreamQueue];
  if (all_urgent > workers)
    return ceilf(workers * (urgent[kStreamQueue] * ptx::reciprocal(all_urgent)));
  const float streamed = kStreamedStep * streamed_steps;
  const int even =
      ceilf(workers * streamed * ptx::reciprocal(fmaxf(steps - streamed_steps + streamed, 1.f)));
  return clamp(even, urgent[kStreamQueue], workers - urgent[kComputeQueue]);
}

__global__ void __launch_bounds__(kListThreads)
    list_kernel(const __grid_constant__ PieceParams params) {
  const Schedule& schedule = params.schedule;
  const PiecePlan& plan = params.plan;
  __shared__ PieceSearch<kListWarps> search;
  __shared__ PieceCounts counts;
  __shared__ int cursors[kPieceQueues * kQueueClasses], partial_rows, split_tiles, merge_shares;
  if (threadIdx.x < kPieceQueues * kQueueClasses) cursors[threadIdx.x] = 0;
  if (threadIdx.x == 0) counts = {}, partial_rows = split_tiles = merge_shares = 0;
  ptx::admit_next_kernel();
  await_inputs(params);

  const bool valid =
      starts_seem_valid(params.problem, params.problem.queries, threadIdx.x, kListThreads);
  const SlotReader slots(params.problem, schedule, __syncthreads_and(valid),
                         params.cache.first_slots);
  // Very many short sequences may have left nothing, and then their slots are not worth a search.
  const bool has_tiles =
      !schedule.share.is_remainder() ||
      __syncthreads_or(finds_any_in(schedule.share, params.problem, threadIdx.x, kListThreads));
  // Backwards, so that within a class a causal sequence's longer tiles tend to come first.
  const int last_slot = schedule.list_capacity - 1;
  const CutTile first = tile_in(params, slots, last_slot - threadIdx.x);
  const auto each_tile = [&](auto visit) {
    for (int slot = threadIdx.x; has_tiles && slot - int(threadIdx.x) < schedule.list_capacity;
         slot += kListThreads) {
      visit(slot < kListThreads ? first : tile_in(params, slots, last_slot - slot));
    }
  };
  const auto load = search.weigh(params, each_tile);
  const int limit = plan.num_splits ? kMaxRows : search.choose(params, load, each_tile);
  const auto each_cut_tile = [&](auto visit) {
    each_tile([&](CutTile cut) {
      if (cut.pieces == 0) return;
      const int blocks = cut.steps;
      cut.pieces = plan.num_splits
                       ? lesser(fixed_pieces(plan.num_splits, cut.tile.row_length), blocks)
                       : pieces_under(limit, blocks);
      visit(cut);
    });
  };

  each_cut_tile([&](CutTile cut) {
    atomicAdd(&cursors[class_of(schedule, cut)], cut.pieces);
    if (cut.pieces == 1) return;
    cut.first_partial = atomicAdd(&partial_rows, cut.pieces * rows_in_use(schedule, cut.tile));
    plan.split_tiles[atomicAdd(&split_tiles, 1)] = cut;
    atomicAdd(&counts.merge_shares, cut.pieces);
  });
  __syncthreads();

  if (threadIdx.x < 32) {
    const int units = schedule.units.size();
    const int last_urgent = size_class(0.6f * load.steps * units * ptx::reciprocal(plan.workers));
    int start = 0, urgent[kPieceQueues];
#pragma unroll
    for (int queue = 0; queue < kPieceQueues; ++queue) {
      int& cursor = cursors[queue * kQueueClasses + lane()];
      const int end = running_sum(cursor), listed = __shfl_sync(kAllLanes, end, 31);
      cursor = start + end - cursor;
      start += listed;
      urgent[queue] = units * __shfl_sync(kAllLanes, end, last_urgent);
      if (lane() == 0) counts.listed[queue] = listed;
    }
    if (lane() == 0) {
      counts.streaming_workers =
          streaming_workers(plan.workers, load.steps, load.streamed_steps, urgent);
      *plan.counts = counts;
    }
  }
  __syncthreads();

  const auto list = [&](const CutTile& cut, int index) {
    plan.list[atomicAdd(&cursors[class_of(schedule, cut)], 1)] = cut.piece(schedule, index);
  };
  each_cut_tile([&](const CutTile& cut) {
    if (cut.pieces == 1) list(cut, 0);
  });
  // Neighbouring tiles' pieces of one index stream the same keys, and so are listed together.
  for (int tile = lane(); tile - lane() < split_tiles; tile += 32) {
    const CutTile cut = tile < split_tiles ? plan.split_tiles[tile] : CutTile{};
    for (int index = threadIdx.x / 32; index < cut.pieces; index += kListWarps) {
      list(cut, index);
      plan.merge_shares[atomicAdd(&merge_shares, 1)] = {cut.tile, cut.first_partial, cut.pieces,
                                                        index};
    }
  }
}

}  // namespace

void list_pieces(const PieceParams& params, Queue queue) {
  launch(list_kernel, {1, kListThreads}, params, queue);
}

}  // namespace flash::sm90
