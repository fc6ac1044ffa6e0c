// Shared-memory addresses as PTX takes them, and restraints on the compiler.
#pragma once

#include <bit>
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

// `base` plus so many units. A wide multiplication takes some 25 cycles beside wgmma, and only the
// funnel shift keeps ptxas from making one of this.
template <int kUnitBytes>
FLASH_DEVICE const char* advanced(const char* base, uint32_t units) {
  const char* sum;
  asm("{ .reg .b32 low, high, more;\n"
      "  mov.b64 {low, high}, %1;\n"
      "  shl.b32 more, %2, %3;\n"
      "  add.cc.u32 low, low, more;\n"
      "  shf.l.wrap.b32 more, %2, 0, %3;\n"
      "  addc.u32 high, high, more;\n"
      "  mov.b64 %0, {low, high}; }"
      : "=l"(sum)
      : "l"(base), "r"(units), "n"(std::countr_zero<unsigned>(kUnitBytes)));
  return sum;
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
