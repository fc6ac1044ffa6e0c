// Programmatic dependent launch. Before sm_90 kernels do not overlap, and this does nothing.
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// Lets the stream's next kernel start on its own set-up. A brief kernel does that first of all, so
// that it does not hold up that launch.
FLASH_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the stream's earlier kernels. A kernel calls this before it writes global memory or
// relies on what it reads there, unless it follows their progress (progress.cuh).
FLASH_DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_next_kernel();
}

}  // namespace flash::ptx
