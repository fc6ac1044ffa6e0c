// HIP's keywords and address spaces, spelled without HIP's headers so that a plain clang can build
// the kernels.
//
// The wave emulator in tests/hip replaces this header, and no other, to run them on the host.
#pragma once

#include <stdint.h>

#define FLASH_DEVICE __attribute__((device, always_inline)) inline
#define FLASH_UNROLL _Pragma("unroll")

// Defines the entry point `name` of a type with `Params`, `Shared`, `kWavesPerSimd` and `run`.
#define FLASH_HIP_KERNEL(name, ...)                                                  \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(kThreads, kThreads), \
                            amdgpu_waves_per_eu(__VA_ARGS__::kWavesPerSimd))) void   \
  name(const __VA_ARGS__::Params params) {                                           \
    __attribute__((shared)) __VA_ARGS__::Shared shared;                              \
    __VA_ARGS__::run(params, shared);                                                \
  }

#define FLASH_IN_LDS __attribute__((address_space(3)))

namespace flash::dialect {

using Words = unsigned __attribute__((ext_vector_type(4)));

// By LLVM's name, because clang has a builtin for it only from version 19.
__attribute__((device)) Words buffer_load(Words descriptor, unsigned offset, int scalar_offset,
                                          int policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");

// A whole wave calls these together. The emulator counts their bank conflicts.
template <class T>
FLASH_DEVICE T lds_read(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
FLASH_DEVICE void lds_write(void* address, T value) {
  *static_cast<T*>(address) = value;
}

// From an address that all lanes share, and that no kernel in flight writes. A vector load would
// wait behind the next tile's.
template <class T>
FLASH_DEVICE T scalar_load(const T* address) {
  return *reinterpret_cast<const __attribute__((address_space(4))) T*>(uintptr_t(address));
}

// Hides how `value` was made, so that no part of what follows from it is hoisted out of its loop.
FLASH_DEVICE int opaque(int value) {
  asm("" : "+v"(value));
  return value;
}

// Has `value` computed by this point.
template <class T>
FLASH_DEVICE void pin(T& value) {
  asm volatile("" : "+v"(value));
}

FLASH_DEVICE void atomic_add(float* address, float value) {
  __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

}  // namespace flash::dialect
