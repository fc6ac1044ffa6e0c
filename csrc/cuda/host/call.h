// What the launches of one call share on the host: its device, its scratch and its queue.
#pragma once

#include <optional>

#include "core/planning.h"
#include "cuda/common/device.h"
#include "cuda/helpers/schedule_setup.h"
#include "cuda/host/kernel.h"

namespace flash::cuda {

// What one launch covers, and how it divides its tiles' work, as a Schedule has them.
struct Part {
  int heads_per_unit = 1, ways = 1;
  Share share;
  LongTiles long_tiles{};
  int* clear_counter = nullptr;  // a zero to count tickets from, which spares a launch
  int spare_blocks = 0;          // whose multiprocessors it leaves to the next kernel
  bool lists_ahead = false;      // see set_up_schedule()
  bool is_set_up = false;        // whether the caller has launched set_up_schedule() itself
};

// How a family's kernels take their tiles. Both are PassShape's.
struct TileOrder {
  bool persistent;
  int skippable_rows = 0;
};

// A paged call has as many keys as its table has slots. One without scores has no bias or masks.
Problem as_tiles_see_it(const Problem& problem, const CacheLayout& cache = {});

// The same, for kernels that know only pages: without a table, each sequence owns one.
ForwardArgs with_pages(const ForwardArgs& args);

// Whether the keys and values may be more than L2 holds. `problem` is as_tiles_see_it().
bool outgrows_l2(const Problem& problem, const DeviceInfo& device);

// Without a queue, a call launches nothing and only takes what it would need from `workspace`.
struct Call {
  const DeviceInfo& device;
  Workspace& workspace;
  std::optional<Queue> queue;

  Machine machine(const Kernel& kernel) const {
    return {device.multiprocessors * kernel.blocks_per_multiprocessor, device.l2_bytes};
  }

  Schedule plan(const Kernel& kernel, const Problem& problem, Part part, TileOrder order) const;

  // `params` has the `schedule` that plan() gave for this `order`.
  template <class Params>
  void launch(const Kernel& kernel, const Params& params, TileOrder order,
              const Part& part = {}) const {
    if (!part.is_set_up) set_up_schedule(params.problem, params.schedule, *queue, part.lists_ahead);
    int64_t blocks = work_bound(params.schedule);
    if (order.persistent)
      blocks = lesser<int64_t>(blocks, machine(kernel).resident_blocks - part.spare_blocks);
    cuda::launch(reinterpret_cast<void (*)(Params)>(kernel.function),
                 {dim3(blocks), kernel.threads, kernel.shared_bytes}, params, *queue);
  }
};

}  // namespace flash::cuda
