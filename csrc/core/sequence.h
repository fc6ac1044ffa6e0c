// Where a sequence lies, read from device indices that nobody has checked.
#pragma once

#include "core/problem.h"

namespace flash {

// Rows [start, start + length) are in use. Those from there to start + capacity are padding.
struct Span {
  int start, length, capacity;
  bool valid;
};

// Whether `side.starts` gives sequence `sequence` a range of rows that exists.
FLASH_INLINE bool has_valid_bounds(const Side& side, int sequence) {
  if (!side.starts) return true;
  const int start = side.starts[sequence], end = side.starts[sequence + 1];
  return 0 <= start && start <= end && end <= side.rows;
}

// Always within the tensor. An invalid span has no rows in use.
FLASH_INLINE Span span_of(const Side& side, int sequence) {
  if (!has_valid_bounds(side, sequence)) return {0, 0, 0, false};
  const int start = side.starts ? side.starts[sequence] : 0;
  const int capacity = side.starts ? side.starts[sequence + 1] - start : side.rows;
  const int length = side.used ? side.used[sequence] : capacity;
  const bool valid = 0 <= length && length <= capacity;
  return {start, valid ? length : 0, capacity, valid};
}

// The same for keys that may begin at `first_slots`, as CacheLayout has them.
FLASH_INLINE Span span_of(const Side& side, int sequence, const int32_t* first_slots) {
  const Span span = span_of(side, sequence);
  const int first = first_slots ? first_slots[sequence] : 0;
  if (first < 0 || first > span.length) return {0, 0, 0, false};
  return {span.start + first, span.length - first, span.capacity - first, span.valid};
}

}  // namespace flash
