// The conversion of e4m3 to fp16 (sm_89 on).
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// Two instructions. CUDA's own function takes 16 bits, and so costs a shift as well.
FLASH_DEVICE uint2 halves_of_e4m3(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high;\n"
      "  mov.b32 {low, high}, %2;\n"
      "  cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "  cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

}  // namespace flash::ptx
