// The 32-bit shared-memory addresses that PTX instructions take.
#pragma once

#include <cstdint>

#define FLASH_DEVICE __device__ __forceinline__

namespace flash::ptx {

FLASH_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hides a value's origin. What derives from it is then computed where it is used, not hoisted out
// of the loop into registers that the accumulators need.
template <class T>
FLASH_DEVICE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace flash::ptx
