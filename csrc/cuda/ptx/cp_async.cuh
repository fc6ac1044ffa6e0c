// Per-thread asynchronous copies from global to shared memory (sm_80 on).
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// Copies 16 bytes past L1, or writes zeros without touching `source` if not `wanted`.
FLASH_DEVICE void copy_16_or_zero(uint32_t destination, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(wanted ? 16 : 0)
               : "memory");
}

FLASH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `kPending` of this thread's committed groups.
template <int kPending>
FLASH_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace flash::ptx
