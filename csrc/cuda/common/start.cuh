// How a kernel begins if its first microseconds count.
#pragma once

#include "cuda/ptx/grid.cuh"

namespace flash::cuda {

// Pulls the parameters into the constant cache at once, or each of their lines would miss in turn.
// `discarded` is in shared memory, with a word for each warp.
template <class Params>
FLASH_DEVICE void touch_parameters(const Params& params, volatile int* discarded) {
  constexpr int kWords = sizeof(Params) / 4, kLineWords = 16;
  const int* words = reinterpret_cast<const int*>(&params);
  int mixed = words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  discarded[threadIdx.x / 32] = mixed;
}

// Does that while it waits for the stream's earlier kernels.
template <class Params>
FLASH_DEVICE void await_inputs(const Params& params) {
  __shared__ int discarded[32];
  touch_parameters(params, discarded);
  ptx::follow_previous_kernel();
}

}  // namespace flash::cuda
