// The dropout mask: a function of (seed, offset, batch, head, row, column).
//
// Each row and each column gets a well-mixed odd 32-bit key, and an element's 16 random bits are
// the top of their product: multiply-shift hashing (Dietzfelbinger et al., 1997). The mixing is
// paid once per row or column, so an element costs one multiply and one compare in any register
// layout, transposed or not.
#pragma once

#include "core/problem.h"

namespace flash {

// MurmurHash3's 32-bit finaliser, a bijection.
FLASH_INLINE uint32_t mix_bits(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

enum class DropoutAxis : uint32_t { kQueries = 0x243F6A88u, kKeys = 0x13198A2Eu };

// The keys of one head's rows or columns. `batch`, `head` and `position` include their offsets.
struct DropoutStream {
  uint32_t state;

  static FLASH_INLINE DropoutStream of(DropoutAxis axis, uint64_t seed, uint64_t offset,
                                       uint32_t batch, uint32_t head) {
    const uint32_t words[] = {uint32_t(seed),
                              uint32_t(seed >> 32),
                              uint32_t(offset),
                              uint32_t(offset >> 32),
                              batch,
                              head};
    uint32_t state = uint32_t(axis);
    for (uint32_t word : words) state = mix_bits(state ^ word);
    return {state};
  }

  FLASH_INLINE uint32_t key(uint32_t position) const {
    return mix_bits(state + position * kStep) | 1u;
  }

  FLASH_INLINE DropoutStream from(uint32_t position) const { return {state + position * kStep}; }

  static constexpr uint32_t kStep = 0x9E3779B9u;
};

// The stream of one of a call's heads, with all offsets applied: key() takes local positions.
FLASH_INLINE DropoutStream dropout_stream(const Problem& problem, DropoutAxis axis, uint32_t batch,
                                          uint32_t head) {
  const bool queries = axis == DropoutAxis::kQueries;
  uint32_t first = queries ? problem.queries.offset : problem.keys.offset;
  if (const int32_t* origin = problem.dropout_origin) {
    batch += origin[0];
    head += origin[1];
    first += origin[queries ? 2 : 3];
  }
  return DropoutStream::of(axis, problem.rng_state[0], problem.rng_state[1],
                           batch + problem.batch_offset, head + problem.head_offset)
      .from(first);
}

// p in 65536ths, to the nearest. A threshold of 0 drops nothing.
inline uint32_t dropout_threshold(double p) { return lesser(uint32_t(p * 65536 + 0.5), 65535u); }

FLASH_INLINE bool dropout_keeps(uint32_t row_key, uint32_t column_key, uint32_t threshold) {
  return row_key * column_key >= threshold << 16;
}

}  // namespace flash
