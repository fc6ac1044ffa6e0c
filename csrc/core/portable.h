// Lets core/ compile as plain C++, CUDA and HIP without including a vendor header.
#pragma once

#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define FLASH_INLINE \
  __attribute__((host)) __attribute__((device)) __attribute__((always_inline)) inline
#else
#define FLASH_INLINE inline
#endif

namespace flash {

inline constexpr float kLog2e = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

FLASH_INLINE int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// The word is not 0.
FLASH_INLINE int highest_bit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(word);
#else
  return 31 - __builtin_clz(word);
#endif
}

template <class T>
FLASH_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FLASH_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FLASH_INLINE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
FLASH_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
FLASH_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace flash
