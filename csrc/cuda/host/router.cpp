#include "cuda/host/router.h"

#include <algorithm>
#include <cmath>

#include "core/piece_planning.h"
#include "core/refusal.h"
#include "cuda/host/head_packing.h"
#include "cuda/host/short_route.h"

namespace flash::cuda {
namespace {

std::span<const Kernel> rows_of(std::span<const Kernel> table, std::string_view family) {
  const auto belongs = [&](const Kernel& kernel) { return kernel.family == family; };
  const auto first = std::ranges::find_if(table, belongs);
  return {first, std::find_if_not(first, table.end(), belongs)};
}

const Kernel* find(const Family& family, Pass pass, const Problem& problem, Features needed,
                   bool unaligned = false) {
  for (const Kernel& kernel : pass == Pass::kDecode ? family.decode : family.own) {
    if (kernel.pass == pass && kernel.takes(problem, needed) && (!unaligned || kernel.unaligned) &&
        fit_together(kernel.blocks_per_multiprocessor, kernel.shared_bytes, family.shared_bytes)) {
      return &kernel;
    }
  }
  return nullptr;
}

bool is_empty(const Problem& problem) { return problem.stored_batch() == 0 || problem.heads == 0; }

// ---- Forward ----

// The first kernel of each kind that takes a call, or null.
struct Forwards {
  const Kernel *whole, *split, *decode;
  const Kernel* with_legs;  // for rows beyond longest_leg(), if the family has one
};

// Whether one of the decode kernel's tiles holds any sequence's queries, and has enough to do.
bool has_few_queries(const Problem& problem, const Kernel& decode) {
  // Short self-attention is better off where tiles overlap.
  constexpr int kFewestKeys = 64, kKeysPerQuery = 8;
  const int64_t keys = mean_rows(problem, problem.keys),
                queries = mean_rows(problem, problem.queries);
  const bool has_keys =
      problem.keys.used || keys >= greater<int64_t>(kFewestKeys, kKeysPerQuery * queries);
  return has_keys && int64_t{problem.queries.rows} * problem.group() <= decode.tile_rows;
}

// mma.sync keeps up with DRAM only for a warp's rows, or fewer of the widest heads. In a large
// call, that outweighs the split forward's slower start. In FP8 that one falls behind DRAM too.
bool needs_wgmma(const Problem& problem) {
  constexpr double kLargeWork = 16 * 48e6;  // rows times bytes
  const int64_t rows = mean_rows(problem, problem.queries) * problem.group();
  const double bytes = most_kv_bytes(problem);
  const bool reads_masks = problem.bias.data || problem.keys.segment_ids;
  const int most_rows = problem.types.kv == DType::kFloat8 ? 32 : problem.value_dim > 128 ? 4 : 16;
  return rows > most_rows && rows * bytes >= kLargeWork && !reads_masks;
}

// Whether it looks like a serving engine's batch, in which any one sequence may have most keys.
bool has_uneven_keys(const Problem& problem) {
  constexpr int kFewestKeys = 1024;
  const int64_t queries =
      problem.keys.starts ? problem.queries.rows : mean_rows(problem, problem.queries);
  return is_ragged(problem) && problem.keys.rows >= greater<int64_t>(kFewestKeys, queries * 3 / 2);
}

// An estimate for sequences of the mean length, in steps of 128 rows, columns and channels. Its
// constants are fitted to both kernels' times on random shapes.
double forward_time(const Problem& problem, const Kernel& kernel, int multiprocessors) {
  const bool splits = kernel.pass == Pass::kSplitForward;
  const int heads =
      splits ? packed_heads(problem, kernel.tile_rows, false) : heads_in_tile(problem, kernel);
  const int tokens = splits ? kernel.tile_rows / heads : tokens_in_tile(kernel.tile_rows, heads);
  const int64_t queries = greater<int64_t>(mean_rows(problem, problem.queries), 1);
  const int64_t keys = mean_rows(problem, problem.keys);
  const double tiles =
      double(problem.batch) * (problem.heads / heads) * ceil_div<int64_t>(queries, tokens);

  const auto steps = [&](int64_t seen) {
    return double(ceil_div<int64_t>(
        clamp<int64_t>(seen, 1, greater(visible_keys(problem, tokens), 1)), kernel.block_columns));
  };
  const double longest = steps(keys);
  const double shortest =
      problem.upper < kMaxRows ? steps(keys - queries + lesser<int64_t>(tokens, queries)) : longest;
  const double overhead = splits ? kPieceSteps : kWholeTileSteps, waves = tiles / multiprocessors;
  const double even = waves * ((longest + shortest) / 2 + overhead);
  double time =
      greater(greater(even, longest + overhead), std::ceil(waves) * (shortest + overhead));
  if (splits && waves > 1 && has_equal_tiles(problem)) {
    const int units = problem.heads / heads;
    time = plan_last_wave(tiles / units, units, longest, multiprocessors).steps;
    if (kernel.head_dim < 128) time *= 1.15;  // which gain less from it
  } else if (splits && waves < 4) {
    time = lesser(time, 1.06 * even + 3);
  }
  if (splits) time *= 1.03;

  constexpr int kSoftmaxWidth = 112;  // below which the GEMMs no longer set the pace
  const double step = kernel.tile_rows / 128.0 * kernel.block_columns / 128 *
                      greater(kernel.head_dim + kernel.value_dim, kSoftmaxWidth) / 256;
  // The split forward has no room to stage a bias, unless its rows share one.
  const bool reads_bias = splits && problem.bias.data && problem.bias.query_stride != 0;
  constexpr double kListAndMerge = 7;
  return time * step * (reads_bias ? 2 : 1) + (splits ? kListAndMerge : 0);
}

// Only the device knows a Mask's rows. This is whether one that keeps all its keys could far
// outlast the rest of a sparse call.
bool may_have_long_rows(const Problem& problem, const Kernel& whole, int multiprocessors) {
  constexpr int kSparseSteps = 14, kFewSteps = 24;
  const int steps = ceil_div(visible_keys(problem, whole.tile_rows), whole.block_columns);
  const int64_t tiles = tile_bound(problem, problem.queries, whole.tile_rows) * problem.heads;
  return problem.mask.cells &&
         steps > greater<int64_t>(kFewSteps, kSparseSteps * tiles / multiprocessors);
}

// Whole tiles, but for long rows.
Route route_by_row_length(const Problem& problem, Forwards can) {
  const int longest = longest_leg(problem.types.out);
  if (visible_keys(problem, 1) <= longest || !can.with_legs) return Route().add(*can.whole);
  if (!is_ragged(problem) || can.with_legs == can.whole) return Route().add(*can.with_legs);
  return Route()
      .add(*can.whole, {.keys = {0, longest + 1}})
      .add(*can.with_legs, {.keys = {longest + 1, kMaxRows + 1}});
}

Route route_with_split(const Family& family, const ForwardArgs& args, const Problem& problem,
                       Forwards can) {
  // Whatever its neighbours, a sequence must meet the same kernel.
  if (args.num_splits > 0) return Route().add(*can.split);
  if (can.decode && has_few_queries(problem, *can.decode) && !needs_wgmma(problem))
    return Route().add(*can.decode);
  if (!can.whole || has_uneven_keys(problem) ||
      may_have_long_rows(problem, *can.whole, family.multiprocessors)) {
    return Route().add(*can.split);
  }
  if (forward_time(problem, *can.split, family.multiprocessors) <
      forward_time(problem, *can.whole, family.multiprocessors)) {
    return Route().add(*can.split);
  }
  return route_by_row_length(problem, can);
}

// Prompts go to the forward and the rest to the decode kernel, each by its own length.
Route route_without_split(const Problem& problem, Features needed, Forwards can) {
  if (!can.whole) return Route().add(*can.decode);
  // Under `num_splits`, not even a neighbour's length may choose the kernel.
  if (can.with_legs && needed.has(Feature::kNumSplits)) can.whole = can.with_legs;
  if (!can.decode) return route_by_row_length(problem, can);
  if (!needed.has_any(kCacheFeatures) && !(problem.packed() && has_uneven_keys(problem))) {
    return has_few_queries(problem, *can.decode) ? Route().add(*can.decode)
                                                 : route_by_row_length(problem, can);
  }
  // From here on, a sequence fills enough of the forward's tiles to pay.
  constexpr int kFewestTokens = 32, kFewestRows = 4096;
  const bool is_alone = problem.packed() || needed.has(Feature::kNumSplits);
  const int64_t heads = int64_t{problem.heads} * (is_alone ? 1 : problem.batch);
  const int prompt = greater<int64_t>(kFewestTokens, ceil_div<int64_t>(kFewestRows, heads));
  if (problem.queries.rows < prompt) return Route().add(*can.decode);
  if (!problem.packed()) return route_by_row_length(problem, can);
  const bool may_be_long = visible_keys(problem, 1) > longest_leg(problem.types.out);
  return Route()
      .add(may_be_long && can.with_legs ? *can.with_legs : *can.whole,
           {.queries = {prompt, kMaxRows + 1}})
      .add(*can.decode, {.queries = {0, prompt}});
}

// Unaligned rows are slow to read, but a cache may be far larger than what a call reads of it.
bool reads_unaligned(const Problem& problem, Features needed, Forwards can) {
  const bool is_cache =
      needed.has_any(kCacheFeatures) || (problem.keys.used && !problem.keys.starts);
  return is_cache ? can.split || can.decode : can.decode && has_few_queries(problem, *can.decode);
}

// ---- Backward ----

// The single pass needs five GEMMs where two passes need seven, but its sums of dQ must be zeroed
// first and rounded afterwards. Up to about 8 keys a query for each channel, that costs more. The
// GEMMs take whole tiles and blocks, and the sums only the rows that exist.
bool few_keys_per_query(const Problem& problem, const Kernel& single) {
  const int64_t band = problem.upper - problem.lower + 1;
  int64_t most = 8 * single.head_dim;
  if (problem.packed()) return lesser(mean_rows(problem, problem.keys), band) <= most;
  // Under a causal mask, sums that outgrow L2 move the balance further.
  constexpr int64_t kSumsInL2 = 6 << 20;
  if (problem.upper <= 0 && !has_window(problem) &&
      problem.statistic_count() * single.head_dim > kSumsInL2) {
    most = 12 * (single.head_dim > 64 ? 128 : single.head_dim);  // at 96 they are as costly
  }
  const int64_t rows = round_up(problem.queries.rows, single.tile_rows);
  int64_t keys = round_up(problem.keys.rows, single.tile_rows);
  if (problem.upper <= 0) keys -= (lesser(rows, keys) - single.tile_rows) / 2;
  return rows * lesser(keys, band + single.tile_rows) <= most * problem.queries.rows;
}

}  // namespace

Family family_in(std::span<const Kernel> table, std::string_view name, int shared_bytes) {
  const auto rows_if = [&](bool has, std::string_view family) {
    return has ? rows_of(table, family) : table.first(0);
  };
  return {name,
          rows_of(table, name),
          rows_of(table, "decode"),
          rows_if(name != "decode", "short"),
          rows_if(name == "sm90", "medium"),
          shared_bytes};
}

Route route(const Family& family, const ForwardArgs& args) {
  if (is_empty(args.problem) || args.problem.queries.rows == 0) return {};
  const Features needed = features_of(args);
  Problem problem = args.problem;
  if (args.cache.has_table()) problem.keys.rows = args.cache.capacity();
  const bool unaligned = args.alignment < kChunkBytes;
  const auto first = [&](Pass pass) { return find(family, pass, problem, needed, unaligned); };
  Forwards can{first(Pass::kForward), first(Pass::kSplitForward), first(Pass::kDecode)};
  can.with_legs = problem.types.q == DType::kFloat8 ? can.whole : can.split;  // it sums in fp32
  if (family.name == "sm80") {  // whose general forward has them
    Features general = needed;
    general.add(Feature::kSoftcap);
    can.with_legs = find(family, Pass::kForward, problem, general, unaligned);
  }
  if (unaligned && !reads_unaligned(problem, needed, can)) require_chunks(args.alignment);
  if (!can.whole && !can.split && !can.decode) {
    if (const Kernel* wide = first(Pass::kWideForward)) return Route().add(*wide);
  }
  if (const Route shorter = short_route(family, args); shorter.size() > 0) {
    if (!problem.packed()) return shorter;
    if (can.split && has_uneven_keys(problem)) return shorter.then(Route().add(*can.split));
    if (can.whole) return shorter.then(route_by_row_length(problem, can));
  }
  if (can.split) return route_with_split(family, args, problem, can);
  if (!can.whole && !can.decode) throw no_kernel(family.name, problem, needed);
  return route_without_split(problem, needed, can);
}

Route route(const Family& family, const BackwardArgs& args) {
  const Problem& problem = args.problem;
  Route route;
  if (is_empty(problem)) return route;
  const Route shorter = short_route(family, args);
  if (shorter.size() > 0 && !problem.packed()) return shorter;
  const Features needed = features_of(problem);
  const Kernel* single = find(family, Pass::kAllGradients, problem, needed);
  const Kernel* over_keys = find(family, Pass::kKeyValueGradients, problem, needed);

  // A single pass sums dQ in no fixed order. It would also round its sums over the short
  // sequences' dQ.
  if (single && !problem.deterministic && problem.queries.rows > 0 && shorter.size() == 0) {
    // Two passes would also apply the score options twice.
    if (!over_keys || over_keys->is_general() || !few_keys_per_query(problem, *single)) {
      route.add(*single);
      return route;
    }
  }
  if (!single && !over_keys) {  // the widest heads take a pass for each gradient
    for (const Pass pass : {Pass::kQueryGradient, Pass::kKeyGradient, Pass::kValueGradient}) {
      const Kernel* kernel = find(family, pass, problem, needed);
      if (!kernel) throw no_kernel(family.name, problem, needed);
      route.add(*kernel);
    }
    return route;
  }
  // A family without a kernel for dK and dV alone lets its single pass leave dQ out.
  for (const Kernel* kernel :
       {find(family, Pass::kQueryGradient, problem, needed), over_keys ? over_keys : single}) {
    if (!kernel) throw no_kernel(family.name, problem, needed);
    route.add(*kernel);
  }
  return shorter.then(route);
}

}  // namespace flash::cuda
