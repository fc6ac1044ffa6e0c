// The forward and the split forward for q, k and v in e4m3. They have the 16-bit kernels'
// producers and epilogues. docs/fp8.md has the design.
//
//   consumer.cuh   the mainloop
//   softmax.cuh    weights in e4m3
//   transpose.cuh  V, as wgmma needs it
#pragma once

#include "cuda/sm90/fp8/consumer.cuh"
#include "cuda/sm90/split/kernel.cuh"

namespace flash::sm90 {

// ---- Whole tiles ----

template <class Config>
struct WholeFp8Tiles : WholeTiles<Config> {
  static constexpr bool kConsumersTranspose = false;

  static FLASH_DEVICE auto descales(const ForwardParams& params, const Work& work) {
    return TileDescales(params, work.tile, unsigned(work.unit) / params.problem.group());
  }
};

template <class Config>
struct WholeFp8Storage : Fp8Storage<Config, ForwardStorage<Config>> {
  static constexpr int kTransposingWarps = 2;  // that the producer has to spare

  FLASH_DEVICE void init_barriers() {
    WholeFp8Storage::Fp8Storage::init_barriers(kTransposingWarps);
  }
};

// The life of a transposing warp.
template <int kWarp, class Config>
FLASH_DEVICE void transpose_blocks(WholeFp8Storage<Config>& storage) {
  constexpr int kClasses = Transposer::kClasses / WholeFp8Storage<Config>::kTransposingWarps;
  constexpr int kAhead = Config::kTiling.producer_registers() >= 40 ? 4 : 2;
#pragma unroll 1
  for (PipelineState<Config::kStages> at;; at.advance()) {
    storage.forward.value_pipeline.await_full(at);
    if (storage.has_ended) return;
    storage.template transpose_values<kClasses, kAhead>(at, kWarp * kClasses);
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    fp8_forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& storage = ptx::swizzled_shared<WholeFp8Storage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_pipelines(params, storage);

  if (warp < kProducerWarps) {
    ptx::shrink_registers<Config::kTiling.producer_registers()>();
    if (warp == 0) {
      ForwardLoader<Config>(params, storage.forward).run();
    } else if (warp == 1) {
      schedule_tiles<Config>(params, storage.forward);
    } else if (warp == 2) {
      transpose_blocks<0>(storage);
    } else {
      transpose_blocks<1>(storage);
    }
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    const auto end =
        Fp8Consumer<Config, WholeFp8Tiles<Config>>(params, storage, warp - kProducerWarps).run();
    // The transposing warps have done every block, and wait for another.
    if (threadIdx.x == 32 * kProducerWarps) {
      storage.has_ended = true;
      storage.forward.value_pipeline.full(end).arrive();
    }
  }
}

template <class Config>
Kernel describe_fp8_forward() {
  return Config::template describe<WholeFp8Storage<Config>>(fp8_forward_kernel<Config>);
}

// ---- Pieces ----

template <class Config>
struct SplitFp8Tiles : SplitTiles<Config> {
  static constexpr bool kConsumersTranspose = true;  // as this producer has no warp to spare

  static FLASH_DEVICE auto descales(const SplitParams& params, const PlannedLeg<Config>& leg) {
    return TileDescales(params, leg.tile, leg.kv_head);
  }
};

template <class Config>
struct SplitFp8Storage : Fp8Storage<Config, SplitStorage<Config>> {
  FLASH_DEVICE void init_barriers() {
    SplitFp8Storage::Fp8Storage::init_barriers(Config::kConsumerWarps);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    fp8_split_kernel(const __grid_constant__ SplitParams params) {
  auto& storage = ptx::swizzled_shared<SplitFp8Storage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_split(params, storage, storage.forward.discarded, warp);

  if (warp < kProducerWarps) {
    produce_legs<Config>(params, storage.forward, warp);
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    Fp8Consumer<Config, SplitFp8Tiles<Config>>(params, storage, warp - kProducerWarps).run();
  }
}

template <class Config>
Kernel describe_fp8_split() {
  return Config::template describe<SplitFp8Storage<Config>>(fp8_split_kernel<Config>);
}

}  // namespace flash::sm90
