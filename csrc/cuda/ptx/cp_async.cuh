// Per-thread asynchronous copies from global to shared memory (sm_80 on).
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

FLASH_DEVICE uint64_t l2_policy(bool evict_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// Copies 16 bytes past L1, or writes zeros without touching `source` if not `wanted`.
// `destination` must not be a sum with a warp-uniform term: ptxas 13.0 folds that term into the
// instruction, which together with a cache policy comes out illegal.
FLASH_DEVICE void copy_16_or_zero(uint32_t destination, const void* source, bool wanted,
                                  uint64_t policy) {
  asm volatile(
      "{\n"
      ".reg .pred unwanted;\n"
      "setp.eq.u32 unwanted, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, unwanted, %3;\n"
      "}"
      :
      : "r"(destination), "l"(source), "r"(uint32_t{wanted}), "l"(policy)
      : "memory");
}

// The same, under the default policy and to any destination. Any bit makes it `wanted`.
FLASH_DEVICE void copy_16_or_zero(uint32_t destination, const void* source, uint32_t wanted) {
  asm volatile(
      "{\n"
      ".reg .pred unwanted;\n"
      "setp.eq.u32 unwanted, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, unwanted;\n"
      "}"
      :
      : "r"(destination), "l"(source), "r"(wanted)
      : "memory");
}

// Reads only the first `bytes` of the 16, and writes zeros for the rest.
FLASH_DEVICE void copy_first_of_16(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

// Copies 4 or 8 bytes, which must pass through L1, or writes zeros.
template <int kBytes>
FLASH_DEVICE void copy_or_zero(uint32_t destination, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
               "n"(kBytes), "r"(wanted ? kBytes : 0)
               : "memory");
}

FLASH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `kPending` of this thread's committed groups.
template <int kPending>
FLASH_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace flash::ptx
