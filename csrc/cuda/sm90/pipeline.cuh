// How the producer warps and the consumer warpgroups wait for each other.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/progress.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/sm90/config.cuh"

namespace flash::sm90 {

// A position in a pipeline.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;  // flips each time the stages wrap round

  FLASH_DEVICE void advance() {
    if (kStages == 1 || ++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  FLASH_DEVICE PipelineState previous() const {
    return stage == 0 ? PipelineState{kStages - 1, phase ^ 1} : PipelineState{stage - 1, phase};
  }
};

FLASH_DEVICE void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  if (ptx::kShares > 1 || ptx::elect_one()) barrier.bring_share();
}

// The barriers of a circle of buffers, its stages: one says full, and one empty. Whole warps call
// these.
template <int kStages>
class Pipeline {
 public:
  FLASH_DEVICE void init(int filling_arrivals, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(filling_arrivals);
      empty_[stage].init(reading_warps);
    }
  }

  FLASH_DEVICE void await_empty(PipelineState<kStages> at) { empty_[at.stage].wait(at.phase ^ 1); }
  FLASH_DEVICE ptx::Barrier& full(PipelineState<kStages> at) { return full_[at.stage]; }

  // One lane runs start_copies(barrier), which must bring exactly `bytes`. What the warp has
  // written so far is published with them.
  template <class StartCopies>
  FLASH_DEVICE void fill(PipelineState<kStages> at, uint32_t bytes, StartCopies start_copies) {
    __syncwarp();
    if (ptx::elect_one()) {
      full(at).bring_share_expecting(bytes);
      start_copies(full(at));
    } else if (ptx::kShares > 1) {
      full(at).bring_share();
    }
  }

  FLASH_DEVICE void await_full(PipelineState<kStages> at) { full(at).wait(at.phase); }

  // Never waits, so its latency can pass under other work.
  FLASH_DEVICE bool is_full(PipelineState<kStages> at) { return full(at).is_complete(at.phase); }

  FLASH_DEVICE void release(PipelineState<kStages> at) { arrive_as_warp(empty_[at.stage]); }

 private:
  ptx::Barrier full_[kStages], empty_[kStages];
};

// Passes the tensor cores from consumer to consumer, so that one's softmax runs under the next
// one's GEMMs: the ping-pong of FlashAttention-3 (Shah et al., 2024).
template <class Config>
class PingPong {
 public:
  FLASH_DEVICE explicit PingPong(int consumer) : consumer_(consumer) {
    if (consumer == Config::kConsumers - 1) pass();
  }

  FLASH_DEVICE void take() const { ptx::numbered_barrier_wait(1 + consumer_, kThreads); }

  FLASH_DEVICE void pass() const {
    // These kernels would keep the barrier's number, and spill it.
    constexpr bool kIsTight =
        Config::kRow.pass == Pass::kSplitForward && Config::kConsumers == 3 && Config::kCells;
    const int own = kIsTight ? ptx::opaque(consumer_) : consumer_;
    const int next = own + 1 == Config::kConsumers ? 0 : own + 1;
    ptx::numbered_barrier_arrive(1 + next, kThreads);
  }

  // Absorbs the last pass, which nobody else would.
  FLASH_DEVICE void end() const {
    if (consumer_ == 0) take();
  }

 private:
  static constexpr int kThreads = 2 * 128;  // the giver's and the taker's
  int consumer_;
};

// The first warpgroup produces, and the others consume.
inline constexpr int kProducerWarps = 4;

// By the whole block, before its warps take their roles. One that `runs_ahead` leaves its wait for
// the previous kernel until later.
template <class Storage>
FLASH_DEVICE void open_pipelines(const PassParams& params, Storage& shared,
                                 bool runs_ahead = false) {
  if (threadIdx.x == 0) {
    ptx::prefetch_map(params.resident[0].map);
    ptx::prefetch_map(params.streamed[0].map);
    ptx::prefetch_map(params.streamed[1].map);
    shared.init_barriers();
    ptx::publish_to_async_proxy();
  }
  __syncthreads();
  if (runs_ahead) {
    ptx::admit_next_kernel();
    ptx::acquire_from_device();
  } else {
    ptx::follow_previous_kernel();
  }
}

}  // namespace flash::sm90
