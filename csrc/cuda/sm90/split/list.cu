// Lists the pieces of a call with many tiles, in two queues and roughly longest first.
#include "cuda/common/device.h"
#include "cuda/common/start.cuh"
#include "cuda/sm90/split/cutting.cuh"
#include "cuda/sm90/split/guessed_indices.cuh"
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

struct ListStorage {
  PieceSearch<kListWarps> search;
  GuessedIndices<kListThreads> indices;
  PieceCounts counts;
  int cursors[kPieceQueues * kQueueClasses], partial_rows, split_count, merge_shares;
  CutTile split_tiles[kListThreads];  // of a guess
};

// The whole thread block calls these together.
class Lister {
 public:
  // `problem` and `first_slots` take the place of those in `params`.
  FLASH_DEVICE Lister(const PieceParams& params, const Problem& problem, const int32_t* first_slots,
                      CutTile* split_tiles, ListStorage& shared)
      : params_(params),
        problem_(problem),
        first_slots_(first_slots),
        split_tiles_(split_tiles),
        shared_(shared) {}

  // Where a thread has one slot, it writes nothing but shared memory and the split tiles.
  FLASH_DEVICE void plan() {
    const Schedule& schedule = params_.schedule;
    if (threadIdx.x < kPieceQueues * kQueueClasses) shared_.cursors[threadIdx.x] = 0;
    if (threadIdx.x == 0) {
      shared_.counts = {};
      shared_.partial_rows = shared_.split_count = shared_.merge_shares = 0;
    }
    const bool starts_are_valid =
        __syncthreads_and(starts_seem_valid(problem_, problem_.queries, threadIdx.x, kListThreads));
    // Very many short sequences may have left nothing, and then their slots are not worth a search.
    const bool has_tiles =
        !schedule.share.is_remainder() || !starts_are_valid ||
        __syncthreads_or(finds_any_in(schedule.share, problem_, threadIdx.x, kListThreads));
    slots_ = has_tiles ? schedule.list_capacity : 0;
    find_tiles(starts_are_valid);

    const auto tiles = [&](auto visit) { each_tile(visit); };
    const auto load = shared_.search.weigh(params_, tiles);
    limit_ = params_.plan.num_splits ? kMaxRows : shared_.search.choose(params_, load, tiles);
    each_cut_tile([&](CutTile cut) {
      atomicAdd(&shared_.cursors[class_of(schedule, cut)], cut.pieces);
      if (cut.pieces == 1) return;
      cut.first_partial =
          atomicAdd(&shared_.partial_rows, cut.pieces * rows_in_use(schedule, cut.tile));
      split_tiles_[atomicAdd(&shared_.split_count, 1)] = cut;
      atomicAdd(&shared_.counts.merge_shares, cut.pieces);
    });
    __syncthreads();
    if (threadIdx.x < 32) place_classes(load);
    __syncthreads();
  }

  FLASH_DEVICE void write() const {
    const PiecePlan& plan = params_.plan;
    if (threadIdx.x == 0) *plan.counts = shared_.counts;
    const auto list = [&](const CutTile& cut, int index) {
      plan.list[atomicAdd(&shared_.cursors[class_of(params_.schedule, cut)], 1)] =
          cut.piece(params_.schedule, index);
    };
    each_cut_tile([&](const CutTile& cut) {
      if (cut.pieces == 1) list(cut, 0);
    });
    // Neighbouring tiles' pieces of one index stream the same keys, and so are listed together.
    for (int tile = lane(); tile - lane() < shared_.split_count; tile += 32) {
      const CutTile cut = tile < shared_.split_count ? split_tiles_[tile] : CutTile{};
      for (int index = threadIdx.x / 32; index < cut.pieces; index += kListWarps) {
        list(cut, index);
        plan.merge_shares[atomicAdd(&shared_.merge_shares, 1)] = {cut.tile, cut.first_partial,
                                                                  cut.pieces, index};
      }
    }
  }

 private:
  // Backwards, so that within a class a causal sequence's longer tiles tend to come first.
  FLASH_DEVICE void find_tiles(bool starts_are_valid) {
    Schedule schedule = params_.schedule;
    schedule.keys_resident = false;  // as a constant, or the problem's copy would leave registers
    const SlotReader slots(problem_, schedule, starts_are_valid, first_slots_);
    first_ = {};
#pragma unroll 1
    for (int place = threadIdx.x; place < slots_; place += kListThreads) {
      const CutTile cut = tile_in(params_, slots, slots_ - 1 - place);
      if (place < kListThreads) {
        first_ = cut;
      } else {
        params_.plan.uncut_tiles[place] = cut;
      }
    }
  }

  template <class Visit>
  FLASH_DEVICE void each_tile(Visit visit) const {
    CutTile cut = first_;
#pragma unroll 1
    for (int place = threadIdx.x; place - int(threadIdx.x) < slots_;) {
      visit(cut);
      place += kListThreads;
      cut = place < slots_ ? params_.plan.uncut_tiles[place] : CutTile{};
    }
  }

  template <class Visit>
  FLASH_DEVICE void each_cut_tile(Visit visit) const {
    const int num_splits = params_.plan.num_splits;
    each_tile([&](CutTile cut) {
      if (cut.pieces == 0) return;
      cut.pieces = num_splits ? lesser(fixed_pieces(num_splits, cut.tile.row_length), cut.steps)
                              : pieces_under(limit_, cut.steps);
      visit(cut);
    });
  }

  // By one warp: turns each class's count into its place in the list.
  FLASH_DEVICE void place_classes(PieceSearch<kListWarps>::Load load) const {
    const int units = params_.schedule.units.size(), workers = params_.plan.workers;
    const int last_urgent = size_class(0.6f * load.steps * units * ptx::reciprocal(workers));
    int start = 0, urgent[kPieceQueues];
#pragma unroll
    for (int queue = 0; queue < kPieceQueues; ++queue) {
      int& cursor = shared_.cursors[queue * kQueueClasses + lane()];
      const int end = running_sum(cursor), listed = __shfl_sync(kAllLanes, end, 31);
      cursor = start + end - cursor;
      start += listed;
      urgent[queue] = units * __shfl_sync(kAllLanes, end, last_urgent);
      if (lane() == 0) shared_.counts.listed[queue] = listed;
    }
    if (lane() == 0) {
      shared_.counts.streaming_workers =
          streaming_workers(workers, load.steps, load.streamed_steps, urgent);
    }
  }

  const PieceParams& params_;
  const Problem& problem_;
  const int32_t* first_slots_;
  CutTile* split_tiles_;
  ListStorage& shared_;
  int slots_;
  CutTile first_;  // of this thread's tiles, which in most calls is its only one
  int limit_;
};

__global__ void __launch_bounds__(kListThreads)
    list_kernel(const __grid_constant__ PieceParams params) {
  __shared__ ListStorage shared;
  __shared__ int discarded[kListWarps];
  ptx::admit_next_kernel();
  touch_parameters(params, discarded);

  // The workspace is still the previous kernel's, and a Mask's maps are its result.
  const Schedule& schedule = params.schedule;
  bool guesses = shared.indices.has_room_for(params.problem) &&
                 schedule.list_capacity <= kListThreads && !schedule.maps.words;
  Problem problem = params.problem;
  const int32_t* first_slots = params.cache.first_slots;
  if (guesses) {
    shared.indices.read(params);
    shared.indices.stand_in(problem, first_slots);
    __syncthreads();
  } else {
    ptx::follow_previous_kernel();
  }
  Lister lister(params, problem, first_slots,
                guesses ? shared.split_tiles : params.plan.split_tiles, shared);
#pragma unroll 1
  for (;; guesses = false) {
    lister.plan();
    if (!guesses) break;
    ptx::follow_previous_kernel();
    if (!__syncthreads_or(shared.indices.read(params))) break;
  }
  lister.write();
}

// Tiles that are alike need no sorting, so a thread lists each.
__global__ void __launch_bounds__(kListThreads)
    list_in_order(const __grid_constant__ PieceParams params) {
  const Schedule& schedule = params.schedule;
  const PiecePlan& plan = params.plan;
  const auto [cut_tiles, pieces] = plan.last_wave;
  ptx::admit_next_kernel();
  await_inputs(params);
  const int place = blockIdx.x * kListThreads + threadIdx.x;
  if (place >= schedule.list_capacity) return;
  const SlotReader slots(params.problem, schedule, true, params.cache.first_slots);
  CutTile cut = tile_in(params, slots, schedule.list_capacity - 1 - place);

  const int among_cut = place - (schedule.list_capacity - cut_tiles);
  if (among_cut >= 0) cut.pieces = pieces, cut.first_partial = among_cut * pieces * plan.tile_rows;
  for (int index = 0; index < cut.pieces; ++index) {
    plan.list[place + index * cut_tiles] = cut.piece(schedule, index);
    if (among_cut < 0) break;
    plan.merge_shares[among_cut * pieces + index] = {cut.tile, cut.first_partial, pieces, index};
  }
  if (place > 0) return;
  const int listed = schedule.list_capacity + cut_tiles * (pieces - 1);
  // No worker begins with the second queue, so there the pieces wait for every unit's whole tiles.
  const int later = streams_alone(schedule, cut.tile) ? listed : cut_tiles * pieces;
  *plan.counts = {.listed = {listed - later, later}, .merge_shares = cut_tiles * pieces};
}

}  // namespace

void list_pieces(const PieceParams& params, Queue queue) {
  if (params.plan.keeps_order) {
    const int blocks = ceil_div(params.schedule.list_capacity, kListThreads);
    launch(list_in_order, {dim3(blocks), kListThreads}, params, queue);
  } else {
    launch(list_kernel, {1, kListThreads}, params, queue);
  }
}

}  // namespace flash::sm90
