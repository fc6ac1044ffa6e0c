// The host's vectors, in which the matrix instructions are computed.
#pragma once

#include <algorithm>
#include <cstdint>

namespace emulator {

// Eight words, or the eight columns of a product.
using Words = uint32_t __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));
using Shorts = uint16_t __attribute__((vector_size(16)));

inline Words joined(Shorts low, Shorts high) {
  using Half = uint32_t __attribute__((vector_size(16)));
  const Half a = Half(low), b = Half(high);
  return Words{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
}

// Each perfect shuffle rotates the six bits of (row, column) by one.
inline void transpose(Words (&rows)[8]) {
  for (int round = 0; round < 3; ++round) {
    Words next[8];
    for (int i = 0; i < 4; ++i) {
      next[2 * i] = __builtin_shuffle(rows[i], rows[i + 4], Words{0, 8, 1, 9, 2, 10, 3, 11});
      next[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + 4], Words{4, 12, 5, 13, 6, 14, 7, 15});
    }
    std::ranges::copy(next, rows);
  }
}

// The values in the low 16 bits of each word.
inline Floats values_of(Words words, bool half) {
  if (!half) return Floats(words << 16);
  // As a float's bits, a half's are too small by 2^112, subnormal ones too.
  const Words magnitude = (words & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x7C00 << 13 ? magnitude | 0xFF << 23 : finite) | words >> 15 << 31);
}

}  // namespace emulator
