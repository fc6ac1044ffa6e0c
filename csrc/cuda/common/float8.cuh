// Conversions between e4m3 and the types that kernels compute on.
#pragma once

#include <cuda_fp8.h>

#include "cuda/common/element.cuh"
#include "cuda/ptx/convert.cuh"

namespace flash::cuda {

// Selectors of a word's bytes. A transposing ldmatrix leaves two keys' codes in turns.
inline constexpr uint32_t kInOrder = 0x3210, kEvenThenOdd = 0x3120;

// Without FP8 instructions. Each half of `codes` has one in its low byte.
FLASH_DEVICE uint32_t halves_by_bits(uint32_t codes) {
  // In bits 13 to 7 a magnitude reads as 2^-8 of its value, a subnormal one too. The sum carries
  // the sign on from bit 14 to 15. One step more flips bit 14 only for NaN, which needs it set.
  constexpr uint32_t kBit14 = 0x40004000, kStep = 0x00800080;
  const uint32_t moved = ptx::opaque(codes * 128 + kBit14);
  const uint32_t bits = moved ^ ((moved + kStep) & kBit14);
  const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(256.f));
  return reinterpret_cast<const uint32_t&>(pair);
}

// A word's four codes as two pairs, exactly, and NaN as NaN. From sm_89 on, a pair takes one
// instruction to fp16 and four to bf16.
template <class Element, uint32_t kOrder = kInOrder>
FLASH_DEVICE uint2 widen(uint32_t codes) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    const auto convert = [](uint32_t halves) {
      const float2 pair = unpack_pair<Half>(halves);
      return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
    };
    const uint2 halves = widen<Half, kOrder>(codes);
    return {convert(halves.x), convert(halves.y)};
  } else {
    static_assert(std::is_same_v<Element, Half>);
#if __CUDA_ARCH__ >= 890
    return ptx::halves_of_e4m3(kOrder == kInOrder ? codes : __byte_perm(codes, 0, kOrder));
#else
    const auto pair = [&](uint32_t bytes) {
      return halves_by_bits(__byte_perm(codes, 0, 0x4040 | (bytes & 0xF0) << 4 | (bytes & 0xF)));
    };
    return {pair(kOrder), pair(kOrder >> 8)};
#endif
  }
}

// Two codes, rounded to nearest. Beyond 448 they saturate.
FLASH_DEVICE uint32_t narrow_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace flash::cuda
