#include "cuda/sm90/wide/launch.h"

#include "core/piece_planning.h"
#include "cuda/sm90/split/launch.h"
#include "cuda/sm90/wide/params.h"

namespace flash::sm90 {
namespace {

using namespace cuda;

// Each token's list stands for its sequence's keys. The tables were only for the append.
ForwardArgs with_chosen_keys(ForwardArgs args) {
  args.problem.keys = {.rows = args.chosen_keys};
  args.cache = {.pages = args.cache.pages, .page_size = args.cache.page_size};
  return args;
}

// Of a sequence of the mean length, the tiles that read each KV head.
int64_t readers_of(const Problem& problem, int tile_rows) {
  const int heads = packed_heads(problem, tile_rows, false);
  const int tokens = mean_rows(problem, problem.queries);
  return int64_t{ceil_div(greater(tokens, 1), tile_rows / heads)} * (problem.group() / heads);
}

// Whether tiles twice as tall would be about as full, and their keys would come by TMA. Under
// `num_splits`, a sequence's tiles must not depend on its neighbours.
bool pairs_pay(const Kernel& kernel, const ForwardArgs& args, int box_rows, Machine machine) {
  const int64_t alone = readers_of(args.problem, kernel.tile_rows),
                paired = 2 * readers_of(args.problem, 2 * kernel.tile_rows);
  return box_rows && !args.num_splits && machine.resident_blocks > 1 && 7 * paired <= 8 * alone;
}

// Tokens that choose their keys cannot share a tile.
int rows_of_tile(const Problem& problem, int most) {
  int rows = most;
  while (problem.has_indices && problem.group() % rows != 0) --rows;
  return rows;
}

// A split tile's partial results are as large as two blocks. So where a few teams fewer would have
// as many sequences each, or each sequence as many teams, those thread blocks stay idle.
Machine without_odd_teams(const Problem& problem, TileShape shape, Machine machine) {
  const int heads = packed_heads(problem, shape.rows, false);
  const int64_t members =
      int64_t{ceil_div(problem.queries.rows, shape.rows / heads)} * (problem.heads / heads);
  const int teams = (machine.resident_blocks - 1) / members;
  if (problem.packed() || teams == 0) return machine;
  const int each = ceil_div(problem.batch, teams);
  const int even = each > 1 ? problem.batch / each : teams - teams % problem.batch;
  if (problem.batch % each == 0 && 16 * even >= 15 * teams)
    machine.resident_blocks = even * members + 1;
  return machine;
}

// Whether a part of a block goes to L2 while it waits for its buffer.
bool prefetch_pays(HeadPart part, const Kernel& kernel, const WideParams& params, int64_t readers) {
  // A lone tile waits for DRAM in any case, and many find their keys in L2.
  constexpr int kFewReaders = 8;
  if (readers > kFewReaders) return false;
  if (!kernel.is_latent()) return params.outgrows_l2 && readers > 1;
  // A lone tile's few blocks are best asked for at once.
  if (!params.outgrows_l2) return readers == 1;
  // The front part has a stage less, and codes hold their stage while they are widened.
  return part == kFront || params.problem.types.kv == DType::kFloat8;
}

void find_sources(WideParams& params) {
  const Problem& problem = params.problem;
  const WideSource q{params.q, problem.head_dim}, qv{params.qv, problem.value_dim};
  const WideSource k{params.k, problem.head_dim, 0}, v{params.v, problem.value_dim, 1};
  params.sources[kOfQueries] = problem.has_qv ? qv : q;
  params.sources[kOfKeys] = problem.has_qv ? v : k;
  params.sources[kOfValues] = v;
  params.rotary_sources[kOfQueries] = q;
  params.rotary_sources[kOfKeys] = k;
}

}  // namespace

void enqueue_wide(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call) {
  const ForwardArgs paged = args.problem.has_indices ? with_chosen_keys(args) : with_pages(args);
  const Problem& problem = paged.problem;
  const int box_rows = problem.has_indices ? 0 : box_rows_for(paged, kernel.block_columns);
  Machine machine = call.machine(kernel);
  const bool is_paired = pairs_pay(kernel, paged, box_rows, machine);
  const int members = is_paired ? 2 : 1;
  const TileShape shape{rows_of_tile(problem, members * kernel.tile_rows), kernel.block_columns,
                        kernel.value_dim};
  machine.resident_blocks /= members;
  machine = without_odd_teams(problem, shape, machine);
  PieceSchedule planned = plan_pieces(paged, share, shape, machine, call.workspace);
  if (!call.queue) return;

  PiecePlan& plan = planned.plan;
  // A step takes as long with fewer rows, and a latent one reads its keys but once.
  plan.block_wait *= float(shape.rows) / (members * kernel.tile_rows);
  if (kernel.is_latent()) plan.block_wait *= 0.5f;
  WideParams params{shared_params(paged, planned, box_rows, call.device)};
  params.is_paired = is_paired;
  params.appended_ends = problem.has_indices ? args.problem.keys.used : nullptr;
  const int64_t readers = members * readers_of(problem, shape.rows);
  for (const HeadPart part : {kFront, kMiddle, kBack})
    params.prefetches[part] = prefetch_pays(part, kernel, params, readers);
  find_sources(params);
  launch_pieces(kernel, params, is_paired, call);
}

}  // namespace flash::sm90
