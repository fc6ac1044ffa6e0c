// Programmatic dependent launch. Before sm_90 kernels do not overlap, and this does nothing.
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// Every kernel calls this before it touches global memory. It waits for the stream's earlier
// kernels, and lets the next one start on its own set-up.
FLASH_DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace flash::ptx
