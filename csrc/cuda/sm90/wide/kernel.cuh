// The wide forward, for latent attention and for heads of up to 512 channels. Its tiles, pieces and
// merge are the split forward's. docs/mla.md gives the reasons for the rest.
//
//   storage.cuh   the stages, and whose turn it is at the tensor cores
//   copier.cuh    the loads, the pages and the chosen keys
//   boxes.cuh     those by TMA
//   rows.cuh      those by cp.async
//   pair.cuh      two thread blocks that share their loads
//   scorer.cuh    S and the softmax
//   summer.cuh    P V
//   widen.cuh     an e4m3 cache
//   epilogue.cuh  the end of a leg
#pragma once

#include "cuda/common/start.cuh"
#include "cuda/sm90/split/scheduler.cuh"
#include "cuda/sm90/wide/copier.cuh"
#include "cuda/sm90/wide/scorer.cuh"
#include "cuda/sm90/wide/summer.cuh"

namespace flash::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    wide_kernel(const __grid_constant__ WideParams params) {
  using Storage = WideStorage<Config>;
  auto& shared = ptx::swizzled_shared<Storage>();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    if (params.box_rows) {
      ptx::prefetch_map(params.maps[0]);
      ptx::prefetch_map(params.maps[1]);
    }
    shared.init_barriers();
    ptx::publish_to_async_proxy();
  }
  touch_parameters(params, shared.discarded);
  if (params.is_paired) {
    ptx::meet_cluster();
  } else {
    __syncthreads();
  }

  if (warp > 0) ptx::follow_previous_kernel();  // the scheduler first makes a guess

  if (warp < kProducerWarps) {
    ptx::shrink_registers<Config::kTiling.producer_registers()>();
    if (warp == 0) {
      if (ptx::cluster_rank() == 0) LegScheduler<Config, Storage>(params, shared).run();
    } else {
      WideCopier<Config>(params, shared, warp - 1).run();
    }
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    if (warp / 4 == kScorer) {
      Scorer<Config>(params, shared, warp % 4).run();
    } else if (warp / 4 == kLeftSummer) {
      Summer<Config, kLeftSummer>(params, shared, warp % 4).run();
    } else {
      Summer<Config, kRightSummer>(params, shared, warp % 4).run();
    }
  }
  if (params.is_paired) ptx::meet_cluster();  // until its loads have landed in the other member
}

template <class Config>
Kernel describe_wide() {
  return Config::template describe<WideStorage<Config>>(wide_kernel<Config>);
}

}  // namespace flash::sm90
