// The backward passes. Each consumer warpgroup holds 64 rows of two tensors and streams two more.
//
// Passes over keys and over queries mirror each other, so they share this code. The "score"
// tensors are Q and K, whose product is S. The "value" tensors are dO and V, whose product is dP.
//
//   P = exp(S - lse)             resident score gradient (dK or dQ) += dS * streamed score tensor
//   dS = P * (dP - delta)        dV += P * dO
//
// With keys resident, S comes out transposed, which leaves P and dS in registers as left operands.
#pragma once

#include "cuda/sm90/backward_consumer.cuh"
#include "cuda/sm90/backward_producer.cuh"
#include "cuda/sm90/fused_consumer.cuh"
#include "cuda/sm90/paired_consumer.cuh"

namespace flash::sm90 {

template <class V>
__global__ void __launch_bounds__(V::kTiling.threads(), 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  if constexpr (V::kTiling.paired) {
    run_roles<V, BackwardShared<V>, BackwardProducer, PairedConsumer>(params);
  } else if constexpr (V::kPass == Pass::kAllGradients) {
    run_roles<V, BackwardShared<V>, BackwardProducer, FusedConsumer>(params);
  } else {
    run_roles<V, BackwardShared<V>, BackwardProducer, BackwardConsumer>(params);
  }
}

template <class V>
Kernel describe_backward(const char* name) {
  return V::template describe<BackwardShared<V>>(name,
                                                 reinterpret_cast<const void*>(backward_kernel<V>));
}

}  // namespace flash::sm90
