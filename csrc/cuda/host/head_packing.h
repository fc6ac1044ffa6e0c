// How many heads of a group share a tile of the sm90 forward. Each then has fewer tokens in it,
// which wastes less at a sequence's end and along a band. A warp's 16 rows are always one head's.
#pragma once

#include <numeric>

#include "core/planning.h"
#include "cuda/host/kernel.h"

namespace flash::cuda {

inline constexpr double kWholeTileSteps = 1.4;  // to begin and end a whole tile

// A bias, dropout's keys and a Mask's cells are staged for one head.
constexpr bool packs_heads(const KernelRow& row) {
  return row.pass == Pass::kForward && row.types.q != DType::kFloat8 && !row.is_general() &&
         !row.features.has(Feature::kMask);
}

// Warps that are left over repeat the last head.
constexpr int tokens_in_tile(int tile_rows, int heads) {
  return tile_rows / kWarpRows / heads * kWarpRows;
}

inline int heads_in_tile(const Problem& problem, const Kernel& kernel) {
  if (!packs_heads(kernel) || problem.group() == 1 || problem.keys.segment_ids) return 1;
  const int queries = greater<int>(mean_rows(problem, problem.queries), 1);
  const int keys = mean_rows(problem, problem.keys);
  const int columns = kernel.block_columns;

  // For one query head of a sequence of the mean length.
  const auto steps = [&](int heads) {
    const int tokens = tokens_in_tile(kernel.tile_rows, heads);
    const double tiles = is_ragged(problem) ? greater(double(queries) / tokens + 0.5, 1.0)
                                            : ceil_div(queries, tokens);
    // A tile sees up to its last token, in whole blocks.
    const int overshoot = (columns - std::gcd(tokens, columns)) / 2;
    double seen = keys;
    if (problem.upper < kMaxRows) seen += (tokens - lesser(queries, keys)) / 2 + overshoot;
    seen = lesser(seen, 2.0 * overshoot + problem.upper - problem.lower + tokens);
    return tiles / heads * (greater(seen / columns, 1.0) + kWholeTileSteps);
  };
  int best = 1;
  double least = steps(1);
  for (int heads = 2; heads <= lesser(problem.group(), kernel.tile_rows / kWarpRows); ++heads) {
    constexpr double kSmallerBoxes = 1.02;
    if (problem.group() % heads != 0) continue;
    if (const double time = kSmallerBoxes * steps(heads); time < least) best = heads, least = time;
  }
  return best;
}

}  // namespace flash::cuda
