// HIP's keywords, spelled without HIP's headers so that a plain clang can build the kernels.
//
// The wave emulator in tests/hip replaces this header, and no other, to run them on the host.
#pragma once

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
