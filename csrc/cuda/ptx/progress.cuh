// How a kernel follows the progress of an earlier one that is still running. All of that one's
// blocks have begun by then, and none waits for a later kernel, so these waits end.
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// Past L1, so that another block's store shows.
FLASH_DEVICE float load_latest(const float* from) {
  float value;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(from));
  return value;
}

// After all that this warp has stored, as far as this lane knows of it.
FLASH_DEVICE void publish_to_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Makes L1 forget what it held, as a wait for the previous kernel would.
FLASH_DEVICE void acquire_from_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

FLASH_DEVICE void store_latest(float* to, float value) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

// Publishes this thread's earlier writes with it.
FLASH_DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

FLASH_DEVICE int read_count(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Between two looks.
FLASH_DEVICE void yield_to_earlier_kernel() { __nanosleep(200); }

}  // namespace flash::ptx
