// The forward and the split forward for q, k and v in e4m3. They have the 16-bit kernels'
// producers and epilogues, and a fourth warpgroup that transposes V. docs/fp8.md has the design.
//
//   storage.cuh    one more barrier for each stage
//   consumer.cuh   the mainloop
//   softmax.cuh    weights in e4m3
//   descales.cuh   what a tile's codes are worth
//   transpose.cuh  V, as wgmma needs it
//   prepass.cu     the same by a kernel before this one
//
// widening.cuh is a kernel of its own, for 16-bit queries over a cache in e4m3.
#pragma once

#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/forward/tiles.cuh"
#include "cuda/sm90/fp8/consumer.cuh"
#include "cuda/sm90/fp8/descales.cuh"
#include "cuda/sm90/fp8/transpose.cuh"
#include "cuda/sm90/split/kernel.cuh"

namespace flash::sm90 {

// The life of a transposing warp. If that `is_done` already, it only passes the blocks on.
template <class Config, class Forward>
FLASH_DEVICE void transpose_blocks(Fp8Storage<Config, Forward>& storage, int member, bool is_done) {
  constexpr int kClasses = Transposer::kClasses / kTransposingWarps;
  constexpr int kPanels = Forward::ValueTile::kPanels;
  constexpr int kAhead = Config::kTiling.converter_loads();
  ptx::shrink_registers<Config::kTiling.converter_registers>();
#pragma unroll 1
  for (PipelineState<Config::kStages> at;; at.advance()) {
    storage.forward.value_pipeline.await_full(at);
    if (storage.has_ended) return;
    if (!is_done) {
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        Transposer(storage.forward.v[0].address(), at.stage * kPanels + panel)
            .run<kClasses, kAhead>(member * kClasses);
      }
      ptx::publish_to_async_proxy();
    }
    arrive_as_warp(storage.transposed_pipeline.full(at));
  }
}

// All warps but the producer's, numbered from 0.
template <class Config, class Tiles, class Storage>
FLASH_DEVICE void follow_producer(const typename Tiles::Params& params, Storage& storage, int warp,
                                  bool is_transposed) {
  if (warp >= Config::kConsumerWarps) {
    return transpose_blocks(storage, warp - Config::kConsumerWarps, is_transposed);
  }
  ptx::grow_registers<Config::kTiling.consumer_registers()>();
  const auto end = Fp8Consumer<Config, Tiles>(params, storage, warp).run();
  // The transposing warps have done every block, and wait for another.
  if (threadIdx.x == 32 * kProducerWarps) {
    storage.has_ended = true;
    storage.forward.value_pipeline.full(end).arrive();
  }
}

// ---- Whole tiles ----

template <class Config>
struct WholeFp8Tiles : WholeTiles<Config> {
  static FLASH_DEVICE auto descales(const ForwardParams& params, const Work& work) {
    return TileDescales(params, work.tile, unsigned(work.unit) / params.problem.group());
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    fp8_forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& storage = ptx::swizzled_shared<Fp8Storage<Config, ForwardStorage<Config>>>();
  const int warp = uniform(threadIdx.x / 32);
  open_pipelines(params, storage);

  if (warp < kProducerWarps) {
    ptx::shrink_registers<Config::kTiling.producer_registers()>();
    if (warp == 0) {
      ForwardLoader<Config>(params, storage.forward).run();
    } else if (warp == 1) {
      schedule_tiles<Config>(params, storage.forward);
    }
  } else {
    follow_producer<Config, WholeFp8Tiles<Config>>(params, storage, warp - kProducerWarps,
                                                   params.values_are_transposed);
  }
}

template <class Config>
Kernel describe_fp8_forward() {
  using Storage = Fp8Storage<Config, ForwardStorage<Config>>;
  return Config::template describe<Storage>(fp8_forward_kernel<Config>);
}

// ---- Pieces ----

template <class Config>
struct SplitFp8Tiles : SplitTiles<Config> {
  static FLASH_DEVICE auto descales(const SplitParams& params, const PlannedLeg<Config>& leg) {
    return TileDescales(params, leg.tile, leg.kv_head);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    fp8_split_kernel(const __grid_constant__ SplitParams params) {
  auto& storage = ptx::swizzled_shared<Fp8Storage<Config, SplitStorage<Config>>>();
  const int warp = uniform(threadIdx.x / 32);
  open_split(params, storage, storage.forward.discarded, warp);

  if (warp < kProducerWarps) {
    produce_legs<Config>(params, storage.forward, warp);
  } else {
    follow_producer<Config, SplitFp8Tiles<Config>>(params, storage, warp - kProducerWarps, false);
  }
}

template <class Config>
Kernel describe_fp8_split() {
  using Storage = Fp8Storage<Config, SplitStorage<Config>>;
  return Config::template describe<Storage>(fp8_split_kernel<Config>);
}

}  // namespace flash::sm90
