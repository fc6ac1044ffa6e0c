// The backward passes. Each consumer warpgroup holds 64 rows of two tensors and streams two more.
//
// Passes over keys and over queries mirror each other, so they share this code. The "score"
// tensors are Q and K, whose product is S. The "value" tensors are dO and V, whose product is dP.
//
//   P = exp(S - lse)             resident score gradient (dK or dQ) += dS * streamed score tensor
//   dS = P * (dP - delta)        dV += P * dO
//
// With keys resident, S comes out transposed, which leaves P and dS in registers as left operands.
//
// This folder, in reading order:
//
//   storage            buffers and barriers
//   producer           the loader and the statistics warp
//   statistics         the LSE and delta of a block's columns
//   inputs             a consumer's place in the pipelines, and the GEMMs that read them
//   differentiation    from S and dP to P and dS
//   separate_mainloop  dQ alone, or dK and dV
//   fused_mainloop     all three gradients in a single pass
//   query_gradient     its dQ, and the warps that write it
//   paired_mainloop    dK and dV of large heads
//   relay              how two consumers of the same rows pass fragments
//   quarters           storage, loads and GEMMs for heads above 256
//   wide_mainloop      dQ, dK or dV of those
//   epilogue           storing the resident gradients
#pragma once

#include "cuda/sm90/backward/fused_mainloop.cuh"
#include "cuda/sm90/backward/paired_mainloop.cuh"
#include "cuda/sm90/backward/producer.cuh"
#include "cuda/sm90/backward/separate_mainloop.cuh"
#include "cuda/sm90/backward/wide_mainloop.cuh"

namespace flash::sm90 {

// The producer's other three warps. The first are the consumers' dQ writers, or copiers.
template <class Config>
FLASH_DEVICE void help_loader(const BackwardParams& params, BackwardStorage<Config>& shared,
                              int helper) {
  if (helper == Config::kConsumers) {
    if constexpr (BackwardStorage<Config>::kHasStatisticsWarp) {
      complete_steps<Config>(params, shared);
    }
  } else if constexpr (Config::kSinglePass) {
    write_query_gradients<Config>(params, shared, helper);
  } else if constexpr (Config::kTiling.quartered) {
    constexpr int kSummed = BackwardStorage<Config>::kSummedTensor;
    if (helper == 0) {
      copy_quarters(params.problem, params.streamed[kSummed], shared, shared.summed,
                    shared.summed_pipeline);
    } else {
      copy_quarters(params.problem, params.streamed[1 - kSummed], shared, shared.passing,
                    shared.passing_pipeline);
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = ptx::swizzled_shared<BackwardStorage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_pipelines(params, shared, Config::kKeysResident && params.overlap.awaits_delta);

  if (warp < kProducerWarps) {
    ptx::shrink_registers<Config::kTiling.producer_registers()>();
    if (warp == 0) {
      BackwardLoader<Config>(params, shared).run();
      // Whatever waits for this kernel has then waited for the previous one too.
      if constexpr (Config::kKeysResident) ptx::follow_previous_kernel();
    } else {
      help_loader<Config>(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    const int consumer_warp = warp - kProducerWarps;
    if constexpr (Config::kTiling.quartered) {
      WideConsumer<Config>(params, shared, consumer_warp).run();
    } else if constexpr (Config::kTiling.paired) {
      PairedConsumer<Config>(params, shared, consumer_warp).run();
    } else if constexpr (Config::kSinglePass) {
      FusedConsumer<Config>(params, shared, consumer_warp).run();
    } else {
      SeparateConsumer<Config>(params, shared, consumer_warp).run();
    }
  }
}

template <class Config>
Kernel describe_backward() {
  return Config::template describe<BackwardStorage<Config>>(backward_kernel<Config>);
}

}  // namespace flash::sm90
