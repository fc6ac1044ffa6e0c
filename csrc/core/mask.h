// Causal masks, windows, chunks and sequence ends, as intervals of visible positions.
#pragma once

#include "core/problem.h"

namespace flash {

struct Interval {
  int begin, end;

  FLASH_INLINE int size() const { return end - begin; }
  FLASH_INLINE bool empty() const { return end <= begin; }
  FLASH_INLINE Interval within(Interval other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  FLASH_INLINE bool covers(int first, int count) const {
    return begin <= first && first + count <= end;
  }
};

// Row r of a score matrix sees the columns in [r + lower, r + upper] that exist.
struct Band {
  int rows, columns, lower, upper;
  // Unless `chunk` is 0, it sees only those that lie in its own chunk. Row 0 and column 0 lie at
  // these positions, of which one is 0.
  int chunk, row_position, column_position;

  FLASH_INLINE Band transposed() const {
    return {columns, rows, -upper, -lower, chunk, column_position, row_position};
  }

  FLASH_INLINE Interval seen_by(int row) const { return between(row, row); }

  // These two consider only the rows in [first, first + count) that exist.
  FLASH_INLINE Interval seen_by_any(int first, int count) const {
    return lower > upper ? Interval{0, 0} : between(first, last_row(first, count));
  }
  FLASH_INLINE Interval seen_by_all(int first, int count) const {
    return between(last_row(first, count), first);
  }

 private:
  FLASH_INLINE int last_row(int first, int count) const { return lesser(first + count, rows) - 1; }
  FLASH_INLINE Interval between(int left_row, int right_row) const {
    const Interval seen{greater(left_row + lower, 0), lesser(right_row + upper + 1, columns)};
    return chunk ? seen.within({chunk_start(left_row), chunk_start(right_row) + chunk}) : seen;
  }
  FLASH_INLINE int chunk_start(int row) const {
    const int position = row + row_position, rest = position % chunk;
    return position - (rest < 0 ? rest + chunk : rest) - column_position;
  }
};

// The key that lies on query 0's diagonal.
FLASH_INLINE int diagonal_shift(const Problem& problem, int query_length, int key_length) {
  return problem.bottom_right ? key_length - query_length : 0;
}

// The band of one sequence, with queries as rows. A kernel that takes no chunks spares their code.
FLASH_INLINE Band make_band(const Problem& problem, int query_length, int key_length,
                            bool takes_chunks = false) {
  const int shift = diagonal_shift(problem, query_length, key_length);
  return {query_length,
          key_length,
          problem.lower + shift,
          problem.upper + shift,
          takes_chunks ? problem.attention_chunk : 0,
          shift};
}

// The first key of a sequence that its tree concerns. It may be negative.
FLASH_INLINE int first_draft(const Problem& problem, int key_length) {
  return key_length - problem.queries.rows;
}

// Only if the call has a tree. True of what lies outside it.
FLASH_INLINE bool tree_keeps(const Problem& problem, int sequence, int query, int draft) {
  const unsigned drafts = problem.queries.rows;
  if (unsigned(query) >= drafts || unsigned(draft) >= drafts) return true;
  return problem.tree_mask[int64_t{sequence} * problem.tree_batch_stride + query * drafts + draft];
}

// The blocks of `size` positions that an interval touches.
FLASH_INLINE Interval blocks_of(Interval positions, int size) {
  if (positions.empty()) return {0, 0};
  return {positions.begin / size, ceil_div(positions.end, size)};
}

// The blocks that it covers.
FLASH_INLINE Interval whole_blocks_of(Interval positions, int size) {
  if (positions.empty()) return {0, 0};
  return {ceil_div(positions.begin, size), positions.end / size};
}

}  // namespace flash
