// The split forward: the forward's mainloop on pieces of tiles, for calls whose tiles would not
// fill the GPU, and for every cache. It splits keys as Flash-Decoding does (Dao et al., 2023), and
// runs prompts beside decoding as POD-Attention does (Kamath et al., 2025).
//
//   cutting.cuh          how many pieces each tile gets
//   list.cu              the order of the pieces, by a kernel before this one
//   guessed_indices.cuh  what that plans from, before its own predecessor has ended
//   sources.cuh          a thread block's next piece, from that list or as one of a team
//   scheduler.cuh        turns it into legs
//   legs.cuh             what those tell the other warps
//   storage.cuh          buffers and barriers
//   copiers.cuh          the loads, and the pages
//   gather.cuh           those by cp.async
//   tiles.cuh            packed heads, and the epilogue
//   merge.cu             the kernel after this one
#pragma once

#include "cuda/common/start.cuh"
#include "cuda/sm90/forward/mainloop.cuh"
#include "cuda/sm90/split/copiers.cuh"
#include "cuda/sm90/split/scheduler.cuh"
#include "cuda/sm90/split/tiles.cuh"

namespace flash::sm90 {

// By the whole block, before its warps take their roles.
template <class Storage>
FLASH_DEVICE void open_split(const SplitParams& params, Storage& shared, int* discarded, int warp) {
  if (threadIdx.x == 0) {
    if (params.box_rows) {
      ptx::prefetch_map(params.maps[0]);
      ptx::prefetch_map(params.maps[1]);
    }
    if (params.boxes_queries) ptx::prefetch_map(params.query_map);
    shared.init_barriers();
    ptx::publish_to_async_proxy();
  }
  touch_parameters(params, discarded);
  __syncthreads();

  if (warp > 0) ptx::follow_previous_kernel();  // the scheduler first makes a guess
}

template <class Config>
FLASH_DEVICE void produce_legs(const SplitParams& params, SplitStorage<Config>& shared, int warp) {
  ptx::shrink_registers<Config::kTiling.producer_registers()>();
  if (warp == 0) {
    LegScheduler<Config, SplitStorage<Config>>(params, shared).run();
  } else if (warp == 1) {
    BlockCopier<Config, true>(params, shared).run();
  } else if (warp == 2) {
    BlockCopier<Config, false>(params, shared).run();
  } else {
    QueryCopier<Config>(params, shared).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    split_kernel(const __grid_constant__ SplitParams params) {
  auto& shared = ptx::swizzled_shared<SplitStorage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_split(params, shared, shared.discarded, warp);

  if (warp < kProducerWarps) {
    produce_legs<Config>(params, shared, warp);
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    ForwardConsumer<Config, SplitTiles<Config>>(params, shared, warp - kProducerWarps).run();
  }
}

template <class Config>
Kernel describe_split() {
  return Config::template describe<SplitStorage<Config>>(split_kernel<Config>);
}

}  // namespace flash::sm90
