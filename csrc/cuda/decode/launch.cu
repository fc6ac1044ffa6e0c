// Plans a decode call and launches its two kernels.
#include <stdexcept>

#include "cuda/common/guessed_lengths.h"
#include "cuda/decode/launch.h"
#include "cuda/decode/merge_kernel.cuh"

namespace flash::cuda::decode {
namespace {

// A second thread block on a multiprocessor hides page lookups, arithmetic and the starts of short
// pieces. Without those it only competes for bandwidth, unevenly, and the loser finishes late.
bool only_streams(const ForwardArgs& args, const DeviceInfo& device) {
  constexpr int kLongSequence = 4096;
  const Problem& problem = args.problem;
  const CacheLayout& cache = args.cache;
  const bool computes_more =
      problem.bias.data || problem.keys.segment_ids || problem.types.kv == DType::kFloat8;
  return !computes_more && cache.table_width == 1 && cache.page_size >= kLongSequence &&
         problem.kv_heads <= 16 && int64_t{problem.queries.rows} * problem.group() <= kWarpRows &&
         outgrows_l2(problem, device);
}

int64_t most_tiles(const Problem& problem) {
  const int64_t rows = int64_t{problem.queries.rows} * problem.group();
  return problem.packed() ? rows / kTileRows + problem.batch
                          : ceil_div<int64_t>(rows, kTileRows) * problem.batch;
}

// A few blocks of keys take less time than the launch that would merge their pieces.
bool is_too_short_to_split(const Kernel& kernel, const ForwardArgs& args,
                           const DeviceInfo& device) {
  constexpr int kFewBlocks = 4;
  return args.cache.capacity() <= kFewBlocks * kernel.block_columns &&
         most_tiles(args.problem) * args.problem.kv_heads <= device.multiprocessors;
}

// No more than can run at once, or than could be given a unit if every sequence were full.
int64_t balanced_workers(const Kernel& kernel, const ForwardArgs& args, int64_t tiles,
                         const DeviceInfo& device) {
  const Problem& problem = args.problem;
  const int most_per_multiprocessor = only_streams(args, device) ? 1 : 2;
  const int resident = device.multiprocessors *
                       clamp(device.shared_bytes / kSharedBytes, 1, most_per_multiprocessor);
  const int tile_units = ceil_div(args.cache.capacity(), kernel.block_columns) + kTileOverheadUnits;
  const int workers = resident / problem.kv_heads;
  // DRAM does not miss a few, and tiles that are alike then need no merge.
  if (tiles <= workers && 16 * tiles >= 15 * workers) return tiles;
  return lesser<int64_t>(workers, tiles * tile_units);
}

// As many as L2 keeps until they are read.
int prefetched_blocks(int64_t thread_blocks, const DeviceInfo& device) {
  return device.l2_bytes / 3 * 2 / (thread_blocks * kLargestStage);
}

Plan make_plan(const Kernel& kernel, const ForwardArgs& args, Share share, const DeviceInfo& device,
               Workspace& workspace) {
  const Problem& problem = args.problem;
  const int group = problem.group();
  const int64_t rows = int64_t{problem.queries.rows} * group,
                tiles = greater<int64_t>(most_tiles(problem), 1);
  const int tile_rows = lesser<int64_t>(rows, kTileRows);
  const bool has_legs = args.cache.capacity() > longest_leg(problem.types.out);

  int64_t workers, partial_rows;
  int fixed_pieces = 0, job_count;
  JobsBy jobs_by = JobsBy::kSequence;
  if (args.num_splits > 0) {
    const auto [pieces, partial_tokens] = FixedSplitBound::of(
        problem, args.num_splits, ceil_div(args.cache.capacity(), kernel.block_columns));
    const int64_t extra_pieces =
        partial_tokens * group / kTileRows + int64_t{problem.batch} * pieces;
    workers = greater<int64_t>(lesser(tiles * pieces, tiles + extra_pieces), 1);
    partial_rows = partial_tokens * group + (has_legs ? problem.stored_batch() * rows : 0);
    fixed_pieces = pieces > 1 ? pieces : 0;
    job_count = pieces > 1 ? problem.batch : 0;
  } else {
    workers = greater<int64_t>(balanced_workers(kernel, args, tiles, device), 1);
    partial_rows = workers > 1 || has_legs ? 2 * workers * tile_rows : 0;
    const bool tiles_are_known = !problem.packed() && !problem.queries.used;
    jobs_by = tiles_are_known && tiles <= workers ? JobsBy::kTile : JobsBy::kWorker;
    job_count = workers == 1 ? 0 : jobs_by == JobsBy::kTile ? tiles : workers;
  }
  const int64_t largest = greater(workers * tile_rows, partial_rows) * problem.kv_heads;
  if (greater(greater(rows, tiles), largest) > kMaxRows) {
    throw std::invalid_argument("too many queries for one decode call; divide the batch");
  }

  return {.workers = Divisor(workers),
          .kv_heads = Divisor(problem.kv_heads),
          .group = Divisor(group),
          .page_size = Divisor(greater(args.cache.page_size, 1)),
          .tile_rows = Divisor(tile_rows),
          .most_units = int(kMaxRows / tiles),
          .share = share,
          .outgrows_l2 = outgrows_l2(args.problem, device),
          .has_legs = has_legs,
          .guesses = GuessedLengths::suffice_for(args, kMostGuessedLengths),
          .prefetched_blocks = prefetched_blocks(workers * problem.kv_heads, device),
          .jobs_by = jobs_by,
          .job_count = job_count,
          .merge_groups = merge_groups_for(args.num_splits ? args.num_splits : workers / tiles),
          .fixed_pieces = fixed_pieces,
          .jobs = workspace.take<MergeJob>(job_count),
          .sums = workspace.take<RowSums>(partial_rows * problem.kv_heads),
          .outputs = workspace.take<float>(partial_rows * problem.kv_heads * kernel.value_dim),
          .output_stride = kernel.value_dim};
}

}  // namespace

void enqueue(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call) {
  ForwardArgs forward = with_pages(args);
  const Problem& problem = forward.problem;
  if (args.num_splits == 0 && is_too_short_to_split(kernel, forward, call.device)) {
    forward.num_splits = 1;
  }
  const Params params{forward, make_plan(kernel, forward, share, call.device, call.workspace)};
  const Plan& plan = params.plan;
  if (!call.queue) return;

  const unsigned blocks = plan.workers.value() * problem.kv_heads;
  // With room for two, the previous kernel's last blocks would crowd some multiprocessors.
  const bool runs_alone = forward.num_splits == 0 && only_streams(forward, call.device);
  const int shared_bytes = greater(kernel.shared_bytes, runs_alone * call.device.shared_bytes / 2);
  launch(reinterpret_cast<void (*)(Params)>(kernel.function),
         {blocks, kernel.threads, shared_bytes}, params, *call.queue);
  if (plan.job_count == 0) return;
  const unsigned rows = plan.job_count * problem.kv_heads * plan.tile_rows.value();
  launch(with_element(problem.types.out, [](auto x) { return merge_kernel<decltype(x)>; }),
         {dim3(rows, plan.merge_groups / kFewestMergeGroups), merge_threads(problem.value_dim)},
         params, *call.queue);
}

}  // namespace flash::cuda::decode
