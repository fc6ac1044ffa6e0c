// The codes of an FP8 cache. They are converted by their bits, since gfx942's instructions know
// another e4m3, and gfx90a and gfx1100 have none.
#pragma once

#include "hip/element.h"

namespace flash::hip {

// Of eight channels. As bytes they might take a register each.
using Codes = Vector<uint32_t, 2>;

// In fp16's fields a code's exponent is too small by the difference of their biases.
inline constexpr float kCodeUnit = 1 << (15 - 7);

// Their values in units of kCodeUnit, exactly.
template <DType kType>
FLASH_DEVICE Fragment elements_of(Codes codes) {
  Vector<uint32_t, 4> pairs;
  FLASH_UNROLL
  for (int i = 0; i < 4; ++i) {
    pairs[i] = __builtin_amdgcn_perm(0, codes[i / 2], i % 2 ? 0x03040204 : 0x01040004);
  }
  const auto shifted = __builtin_bit_cast(Vector<int16_t, 8>, pairs) >> 1;
  pairs = __builtin_bit_cast(Vector<uint32_t, 4>, shifted) & 0xBFFFBFFFu;
  // Only a NaN's seven ones carry into the fifth bit of the exponent.
  const auto halves = __builtin_bit_cast(Fragment, pairs | ((pairs + 0x00800080u) & 0x40004000u));
  if constexpr (kType == DType::kFloat16) return halves;
  const auto bits = __builtin_bit_cast(Vector<uint32_t, 8>, widen<DType::kFloat16>(halves));
  return halves_of(/*high=*/true, [&](int i) { return bits[i]; });
}

template <DType kType>
FLASH_DEVICE Fragment elements_of(Fragment bits) {
  return bits;
}

// To the nearest, ties to even. It saturates.
FLASH_DEVICE uint32_t code_of(float value) {
  const float size = __builtin_fminf(__builtin_fabsf(value), 448.f);
  // Adding this leaves a last place that is worth a code's: three below the leading bit, or 2^-9.
  const uint32_t exponent = greater(__builtin_bit_cast(uint32_t, size) >> 23, 127u - 6);
  const float rounder = __builtin_bit_cast(float, (exponent + 20) << 23);
  const uint32_t places = __builtin_bit_cast(uint32_t, size + rounder) & 31;
  const uint32_t code = value != value ? 0x7F : (exponent - (127 - 6)) * 8 + places;
  return code | (__builtin_bit_cast(uint32_t, value) >> 24 & 0x80);
}

FLASH_DEVICE Codes codes_of(Float8 values) {
  Codes codes = {};
  FLASH_UNROLL
  for (int i = 0; i < 8; ++i) codes[i / 4] |= code_of(values[i]) << i % 4 * 8;
  return codes;
}

}  // namespace flash::hip
