// The forward pass. Each consumer warpgroup holds 64 queries and streams blocks of keys and values.
//
// This folder, in reading order:
//
//   storage   buffers and barriers
//   producer  the scheduler warp, the options warp and the loader
//   mainloop  the GEMMs and the softmax
//   tiles     a tile's rows and its epilogue
#pragma once

#include "cuda/sm90/forward/mainloop.cuh"
#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/forward/tiles.cuh"

namespace flash::sm90 {

// The producer's other three warps.
template <class Config>
FLASH_DEVICE void help_loader(const ForwardParams& params, ForwardStorage<Config>& shared,
                              int helper) {
  if (helper == 0) {
    schedule_tiles<Config>(params, shared);
  } else if constexpr (Config::kGeneral) {
    if (helper == 1) load_options<Config>(params, shared);
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = ptx::swizzled_shared<ForwardStorage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_pipelines(params, shared);

  if (warp < kProducerWarps) {
    ptx::shrink_registers<Config::kTiling.producer_registers()>();
    if (warp == 0) {
      ForwardLoader<Config>(params, shared).run();
    } else {
      help_loader<Config>(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    ForwardConsumer<Config, WholeTiles<Config>>(params, shared, warp - kProducerWarps).run();
  }
}

template <class Config>
Kernel describe_forward() {
  return Config::template describe<ForwardStorage<Config>>(forward_kernel<Config>);
}

}  // namespace flash::sm90
