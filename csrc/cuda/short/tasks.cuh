// A thread block's way through its slices.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/short/config.cuh"

namespace flash::short_keys {

template <class Config>
struct Slice {
  static constexpr int kOrigins = Config::kBackward ? kTensors : kOut + 1;

  Tile sequence;  // the whole of it, with queries as rows
  typename Config::Operand* origins[kOrigins];
  int64_t first_statistic;
  int kv_head, key_capacity;
  Interval rows;  // with the padding
};

// A slice is so little work that finding its lengths and addresses would be much of it. So one warp
// does that for many at once, a lane for each, and leaves out those of another kernel's share.
template <class Config>
struct SliceTable {
  static constexpr int kCapacity = Config::kTableSlices;

  Slice<Config> slices[kCapacity];
  int size;

  FLASH_DEVICE void fill(const PassParams& params, int first_slice) {
    const Problem& problem = params.problem;
    const int index = first_slice + lane() * gridDim.x;
    const auto [rest, kv_head] = params.kv_heads.divide(lesser(index, params.slices - 1));
    const auto [batch, part] = params.parts.divide(rest);
    const Span queries = span_of(problem.queries, batch), keys = span_of(problem.keys, batch);
    const bool is_taken = lane() < kCapacity && index < params.slices &&
                          params.share.has(queries.capacity, keys.length);
    const uint32_t taken = __ballot_sync(kAllLanes, is_taken);
    if (lane() == 0) size = __popc(taken);
    if (!is_taken) return;

    Slice<Config>& slice = slices[__popc(taken & ((1u << lane()) - 1))];
    const bool poisoned = !queries.valid || !keys.valid;
    slice.sequence = {
        batch,      0,           queries.start, poisoned ? 0 : queries.length, queries.capacity,
        keys.start, keys.length, poisoned};
    const int first_head = kv_head * params.group.value();
#pragma unroll
    for (int i = 0; i < slice.kOrigins; ++i) {
      const HeadTensor& tensor = params.tensors[i];
      slice.origins[i] = static_cast<typename Config::Operand*>(tensor.data) +
                         (has_keys_as_rows(i) ? tensor.offset(batch, keys.start, kv_head)
                                              : tensor.offset(batch, queries.start, first_head));
    }
    slice.first_statistic = problem.statistic_index(batch, first_head, queries.start);
    slice.kv_head = kv_head;
    slice.key_capacity = keys.capacity;
    const Interval rows{part * params.part_rows, (part + 1) * params.part_rows};
    slice.rows = rows.within({0, queries.capacity * params.group.value()});
  }
};

// One tile of a slice's rows, with all of its keys. A row is one query head of one token, and a
// token's heads lie together. Even a slice without rows has a task, since its keys have gradients.
template <class Config>
struct Task {
  const SliceTable<Config>* table;
  int entry, first_row;
  bool opens_slice;
  // The buffers that hold its two sides. A slice's keys are loaded once for all of its tasks.
  int query_stage, key_stage;

  FLASH_DEVICE const Slice<Config>& slice() const { return table->slices[entry]; }
  FLASH_DEVICE const Tile& sequence() const { return slice().sequence; }

  // From `first_row` to the slice's end, with its padding.
  FLASH_DEVICE int stored_rows() const { return slice().rows.end - first_row; }
  FLASH_DEVICE bool ends_slice() const { return stored_rows() <= Config::kRows; }

  // These may lie past the table's end, and then have no rows to speak of.
  FLASH_DEVICE Task next_slice() const {
    const int first =
        Config::kBackward ? 0 : table->slices[(entry + 1) % table->kCapacity].rows.begin;
    return {table, entry + 1, first, true, other(query_stage), other(key_stage)};
  }
  FLASH_DEVICE Task next() const {
    if (ends_slice()) return next_slice();
    return {table, entry, first_row + Config::kRows, false, other(query_stage), key_stage};
  }

  static FLASH_DEVICE int other(int stage) { return stage ^ (Config::kStages - 1); }
};

// Calls worker.run(task, next, has_next) for each of the thread block's tasks, which is to start
// the next one's loads. worker.start(task) starts those of a task that has none before it in the
// table.
template <class Config, class Worker>
FLASH_DEVICE void run_tasks(const PassParams& params, SliceTable<Config>& table, Worker& worker) {
  ptx::follow_previous_kernel();
  for (int first = blockIdx.x; first < params.slices; first += table.kCapacity * gridDim.x) {
    if (warp_has_row_before(1)) table.fill(params, first);
    __syncthreads();
    Task<Config> task{&table, 0, Config::kBackward ? 0 : table.slices[0].rows.begin, true};
    if (table.size > 0) worker.start(task);
    while (task.entry < table.size) {
      const Task<Config> next = task.next();
      worker.run(task, next, next.entry < table.size);
      task = next;
      task.table = &table;  // or the compiler forgets that it lies in shared memory
    }
    __syncthreads();
  }
}

}  // namespace flash::short_keys
