#include "cuda/host/call.h"

namespace flash::cuda {

Problem as_tiles_see_it(const Problem& problem, const CacheLayout& cache) {
  Problem seen = problem;
  if (cache.has_table()) seen.keys.rows = cache.capacity();
  if (seen.queries.rows == 0 || seen.keys.rows == 0) {
    seen.bias = {};
    seen.queries.segment_ids = seen.keys.segment_ids = nullptr;
  }
  return seen;
}

ForwardArgs with_pages(const ForwardArgs& args) {
  ForwardArgs paged = args;
  paged.problem = as_tiles_see_it(args.problem, args.cache);
  if (!args.cache.has_table()) {
    paged.cache.pages = args.problem.batch;
    paged.cache.page_size = args.problem.keys.rows;
  }
  return paged;
}

bool outgrows_l2(const Problem& problem, const DeviceInfo& device) {
  return most_kv_bytes(problem) > device.l2_bytes;
}

Schedule Call::plan(const Kernel& kernel, const Problem& problem, Part part,
                    TileOrder order) const {
  const bool keys_resident = keeps_keys_resident(kernel.pass);
  const auto [q, kv, out] = problem.types;
  const int read_bytes = problem.head_dim * bytes_of(keys_resident ? q : kv) +
                         problem.value_dim * bytes_of(keys_resident ? out : kv);
  const int summed_bytes =
      kernel.pass == Pass::kAllGradients ? problem.head_dim * bytes_of(DType::kFloat32) : 0;
  const PassShape shape{.keys_resident = keys_resident,
                        .tile_rows = kernel.tile_rows,
                        .block_columns = kernel.block_columns,
                        .streamed_bytes = read_bytes + summed_bytes,
                        .heads_per_unit = part.heads_per_unit,
                        .skippable_rows = order.skippable_rows,
                        .persistent = order.persistent,
                        .reads_slots = kernel.pass == Pass::kForward};
  const Interval units{part.heads.begin / part.heads_per_unit,
                       part.heads.end / part.heads_per_unit};
  // Passes run one after another, so they can all use the same scratch.
  Workspace scratch = workspace.borrow();
  Schedule schedule = plan_pass(problem, shape, part.batches, units, machine(kernel), scratch);
  schedule.share = part.share;
  workspace.make_room_for(scratch);
  return schedule;
}

}  // namespace flash::cuda
