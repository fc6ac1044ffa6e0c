// A thread block's tile and the steps through it. They live in shared memory, because the
// accumulators leave no registers for them.
#pragma once

#include "cuda/common/step.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/config.cuh"
#include "cuda/sm80/shared_tile.cuh"

namespace flash::sm80 {

template <class Config>
class Assignment {
  // Only in a forward do they differ.
  static constexpr int kResidentBytes = sizeof(typename Config::Query),
                       kStreamedBytes = sizeof(typename Config::KeyValue);

 public:
  // By the whole block, first of all. False if the schedule has no tile for it.
  FLASH_DEVICE bool take(const PassParams& params) {
    const Schedule& schedule = params.schedule;
    ptx::follow_previous_kernel();
    const unsigned listed = schedule.list ? *schedule.list_size : 0;
    if (schedule.list && blockIdx.x >= listed * schedule.units.size()) return false;
    Work work;
    const bool unlisted = !Config::kBackward && schedule.is_unlisted();
    if (unlisted && !find_unlisted_work(params.problem, schedule, work)) return false;
    if (threadIdx.x == 0) {
      if (!unlisted) {
        work = schedule.list ? listed_work(schedule, listed, blockIdx.x)
                             : uniform_work(params.problem, schedule, blockIdx.x);
      }
      fill(params, work);
    }
    __syncthreads();
    return true;
  }

  FLASH_DEVICE const Work& work() const { return work_; }
  FLASH_DEVICE const Tile& tile() const { return work_.tile; }
  FLASH_DEVICE int kv_head() const { return kv_head_; }

  // With pages only: the keys that the tile sees, and what a bad page does once a barrier follows.
  FLASH_DEVICE Interval seen() const { return seen_; }
  FLASH_DEVICE void poison() { work_.tile.poisoned = true; }

  // `value`, as if each step might change it. ptxas would hoist what derives from it into registers
  // that the accumulators need. It sees through ptx::opaque, but not through a load.
  FLASH_DEVICE int anew(int value) const { return value + zero_; }

  // Downwards, so that causal tiles over keys stream the same queries together.
  FLASH_DEVICE Step first_step(const Schedule& schedule) const {
    return step_below(blocks_.range().end, schedule);
  }

  FLASH_DEVICE Step step_after(Step step, const Schedule& schedule) const {
    if (Config::kKeysResident && step.head + 1 < first_head_ + schedule.heads_per_unit) {
      return {step.flags, step.column, step.head + 1};
    }
    return step_below(unsigned(step.column) / Config::kColumns, schedule);
  }

  FLASH_DEVICE StridedRows resident_rows(const PassParams& params, int role) const {
    const HeadTensor& tensor = params.resident[role];
    const int head = Config::kKeysResident ? kv_head_ : first_head_;
    return {start_of<kResidentBytes>(tensor, tile().row_start, head),
            kResidentBytes * tensor.row_stride,
            {tile().row, tile().row_length}};
  }

  FLASH_DEVICE StridedRows streamed_rows(const PassParams& params, int role, Step step) const {
    const HeadTensor& tensor = params.streamed[role];
    const uint64_t head_bytes = Config::kKeysResident ? kStreamedBytes * tensor.head_stride : 0;
    return {streamed_[role] + unsigned(step.head) * head_bytes,
            kStreamedBytes * tensor.row_stride,
            {step.column, tile().column_length}};
  }

  // In a pass over keys, the LSE's index of the step's first query.
  FLASH_DEVICE int64_t first_statistic(const PassParams& params, Step step) const {
    return first_statistic_ + step.column + int64_t{step.head} * params.problem.queries.rows;
  }

 private:
  FLASH_DEVICE void fill(const PassParams& params, const Work& work) {
    const Schedule& schedule = params.schedule;
    work_ = work;
    zero_ = 0;
    first_head_ = work.unit * schedule.heads_per_unit;
    kv_head_ = unsigned(first_head_) / params.problem.group();
    for (int role : {kScore, kValue}) {
      streamed_[role] = start_of<kStreamedBytes>(params.streamed[role], work.tile.column_start,
                                                 Config::kKeysResident ? 0 : kv_head_);
    }
    first_statistic_ = params.problem.statistic_index(work.tile.batch, 0, work.tile.column_start);
    blocks_ = find_blocks<Config>(params.problem, schedule, work);
    if constexpr (Config::kPaged) {
      seen_ = band_of(params.problem, work.tile, false, Config::kChunks)
                  .seen_by_any(work.tile.row, Config::kRows);
    }
  }

  FLASH_DEVICE Step step_below(int block, const Schedule& schedule) const {
    const int lowest = blocks_.range().begin;
    while ((block = blocks_.highest_of(schedule, {lowest, block})) >= lowest) {
      const uint32_t flags = blocks_.classify(schedule, tile(), block);
      if (!(flags & kHidden)) return {flags, block * Config::kColumns, first_head_};
    }
    return {Step::kStop};
  }

  template <int kElementBytes>
  FLASH_DEVICE const char* start_of(const HeadTensor& tensor, int row, int head) const {
    return static_cast<const char*>(tensor.data) +
           kElementBytes * tensor.offset(tile().batch, row, head);
  }

  Work work_;
  BlocksOf<Config> blocks_;
  Interval seen_;
  const char* streamed_[2];
  int64_t first_statistic_;
  int first_head_, kv_head_, zero_;
};

}  // namespace flash::sm80
