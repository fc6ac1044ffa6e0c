#include "cuda/host/call.h"

namespace flash::cuda {

Problem as_tiles_see_it(const Problem& problem, const CacheLayout& cache) {
  if (problem.mask.bitmaps && problem.mask.bitmap_count < CellMask::kPartial) {
    throw std::invalid_argument("the mask lacks the bitmaps of its empty and its full cells");
  }
  Problem seen = problem;
  if (cache.has_table()) {
    seen.keys.rows = cache.capacity();
  } else if (problem.batch == 0 && !problem.keys.starts) {
    seen.keys.rows = 0;  // packed queries may still have rows that no sequence owns
  }
  if (seen.queries.rows == 0 || seen.keys.rows == 0) {
    seen.bias = {};
    seen.mask = {};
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
                        .ways = part.ways,
                        .skippable_rows = order.skippable_rows,
                        .persistent = order.persistent,
                        .reads_slots = kernel.pass == Pass::kForward,
                        .long_tiles = part.long_tiles};
  const Interval batches{0, problem.batch},
      units{0, problem.heads / part.heads_per_unit * part.ways};
  // Passes run one after another, so they can all use the same scratch.
  Workspace scratch = workspace.borrow();
  Schedule schedule = plan_pass(problem, shape, batches, units, machine(kernel), scratch);
  schedule.share = part.share;
  schedule.counter_is_clear = schedule.ticket_counter && part.clear_counter;
  if (schedule.counter_is_clear) schedule.ticket_counter = part.clear_counter;
  if (part.share.is_remainder() && schedule.list) {
    // Each sequence has a slot for its partial tile, but only the long ones are listed.
    const int most_long =
        problem.queries.rows / part.share.taken_queries + problem.keys.rows / part.share.taken_keys;
    schedule.list_capacity -= greater(problem.batch - most_long, 0);
  }
  workspace.make_room_for(scratch);
  return schedule;
}

}  // namespace flash::cuda
