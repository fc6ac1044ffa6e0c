// How the attention and merge kernels begin.
#pragma once

#include "cuda/decode/plan.h"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda::decode {

// Waits for the stream's earlier kernels. Meanwhile it pulls the parameters into the constant
// cache, or each of their lines would miss in turn on a short call's critical path.
FLASH_DEVICE void await_inputs(const Params& params) {
  constexpr int kWords = sizeof(Params) / 4, kLineWords = 16;
  [[maybe_unused]] __shared__ volatile int discarded[8];
  const int* words = reinterpret_cast<const int*>(&params);
  int mixed = words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  discarded[threadIdx.x / 32] = mixed;
  ptx::follow_previous_kernel();
}

}  // namespace flash::cuda::decode
