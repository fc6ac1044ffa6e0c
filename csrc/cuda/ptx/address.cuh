// Shared-memory addresses as PTX takes them, and restraints on the compiler.
#pragma once

#include <cstdint>

#define FLASH_DEVICE __device__ __forceinline__

namespace flash::ptx {

FLASH_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A block's dynamic shared memory.
template <class Layout>
FLASH_DEVICE Layout& dynamic_shared() {
  extern __shared__ __align__(128) char dynamic_bytes[];
  return *reinterpret_cast<Layout*>(dynamic_bytes);
}

// The same, aligned to a period of the 128-byte swizzle.
template <class Layout>
FLASH_DEVICE Layout& swizzled_shared() {
  extern __shared__ __align__(1024) char swizzled_bytes[];
  return *reinterpret_cast<Layout*>(swizzled_bytes);
}

// Hides a value's origin. What derives from it is then computed where it is used, not hoisted out
// of the loop into registers that the accumulators need.
template <class T>
FLASH_DEVICE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

FLASH_DEVICE float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

template <class T>
FLASH_DEVICE T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Stops the compiler moving reads and writes of these registers across the call. For one thing, it
// does not know that wgmma is asynchronous.
template <int kCount>
FLASH_DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i]));
}

template <int kCount>
FLASH_DEVICE void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i]));
}

}  // namespace flash::ptx
