// The rules by which every kernel that splits a row's keys cuts them, whatever its schedule.
#pragma once

#include "core/problem.h"

namespace flash {

// Of a result over some of a row's keys, whose output is not yet normalised. The maximum is kept
// apart from the sum, since an LSE would round the sum away at large logits.
struct alignas(8) RowSums {
  float max, sum;
};

// With `num_splits`, a sequence's partial results are at most those of this many queries.
inline constexpr int kMostSplitQueries = 256;

// With `num_splits`, the most pieces for a sequence of this many queries. It depends on no other.
FLASH_INLINE int fixed_pieces(int num_splits, int queries) {
  return clamp(kMostSplitQueries / greater(queries, 1), 1, num_splits);
}

// What fixed_pieces() can make of a batch, for sizing its workspace.
struct FixedSplitBound {
  int pieces;              // of one sequence
  int64_t partial_tokens;  // of all, or 0 if none is split

  // No tile has over `blocks` blocks of keys.
  static FixedSplitBound of(const Problem& problem, int num_splits, int blocks) {
    const bool lengths_vary = problem.packed() || problem.queries.used;
    const int pieces =
        fixed_pieces(clamp(blocks, 1, num_splits), lengths_vary ? 1 : problem.queries.rows);
    const int64_t tokens = problem.stored_batch() * problem.queries.rows;
    return {pieces,
            pieces > 1 ? lesser(tokens * pieces, int64_t{problem.batch} * kMostSplitQueries) : 0};
  }
};

// Tensor cores truncate their sums, so a long row loses mass. Up to this many keys that stays below
// half a unit in the result's last place. A longer row is summed in legs, which are added in fp32.
FLASH_INLINE constexpr int longest_leg(DType out) {
  return out == DType::kFloat16 ? 1 << 15 : 1 << 17;
}

}  // namespace flash
