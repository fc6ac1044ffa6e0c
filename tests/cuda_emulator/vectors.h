// The host's vectors, in which the matrix instructions are computed.
#pragma once

#include <cstdint>

namespace emulator {

// Eight words, or the eight columns of a product.
using Words = uint32_t __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));

// The values in the low 16 bits of each word.
inline Floats values_of(Words words, bool half) {
  if (!half) return Floats(words << 16);
  // As a float's bits, a half's are too small by 2^112, subnormal ones too.
  const Words magnitude = (words & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x7C00 << 13 ? magnitude | 0xFF << 23 : finite) | words >> 15 << 31);
}

}  // namespace emulator
