// How the producer warps and the consumer warpgroups wait for each other.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/sm90/variant.cuh"

namespace flash::sm90 {

// A position in a ring of buffers.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t lap = 0;  // its parity

  FLASH_DEVICE void advance() {
    if (kStages == 1 || ++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }

  FLASH_DEVICE Cursor previous() const {
    return stage == 0 ? Cursor{kStages - 1, lap ^ 1} : Cursor{stage - 1, lap};
  }
};

FLASH_DEVICE void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  if (ptx::elect_one()) barrier.arrive();
}

// The barriers of a ring of buffers. Whole warps call these.
template <int kStages>
class Ring {
 public:
  FLASH_DEVICE void init(int filling_arrivals, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(filling_arrivals);
      empty_[stage].init(reading_warps);
    }
  }

  FLASH_DEVICE void await_empty(Cursor<kStages> at) { empty_[at.stage].wait(at.lap ^ 1); }
  FLASH_DEVICE ptx::Barrier& full(Cursor<kStages> at) { return full_[at.stage]; }

  // One lane runs start_copies(barrier), which must bring exactly `bytes`. What the warp has
  // written so far is published with them.
  template <class StartCopies>
  FLASH_DEVICE void fill(Cursor<kStages> at, uint32_t bytes, StartCopies start_copies) {
    __syncwarp();
    if (ptx::elect_one()) {
      full(at).arrive_expecting(bytes);
      start_copies(full(at));
    }
  }

  FLASH_DEVICE void await_full(Cursor<kStages> at) { full(at).wait(at.lap); }

  // Never waits, so its latency can pass under other work.
  FLASH_DEVICE bool is_full(Cursor<kStages> at) { return full(at).is_complete(at.lap); }

  FLASH_DEVICE void release(Cursor<kStages> at) { arrive_as_warp(empty_[at.stage]); }

 private:
  ptx::Barrier full_[kStages], empty_[kStages];
};

// Passes the tensor cores from consumer to consumer, so that one's softmax runs under the next
// one's products: the ping-pong of FlashAttention-3 (Shah et al., 2024).
template <class V>
class Turns {
 public:
  FLASH_DEVICE explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == V::kConsumers - 1) pass();
  }

  FLASH_DEVICE void take() const { ptx::numbered_barrier_wait(1 + consumer_, kThreads); }

  FLASH_DEVICE void pass() const {
    const int next = consumer_ + 1 == V::kConsumers ? 0 : consumer_ + 1;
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

// A kernel's whole body: sets up `Shared`, then splits the block into its roles.
template <class V, class Shared, template <class> class Producer, template <class> class Consumer,
          class Params>
FLASH_DEVICE void run_roles(const Params& params) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(params.resident[0].map);
    ptx::prefetch_map(params.streamed[0].map);
    ptx::prefetch_map(params.streamed[1].map);
    shared.init_barriers();
    ptx::publish_to_async_proxy();
  }
  __syncthreads();
  ptx::follow_previous_kernel();

  if (warp < 4) {
    ptx::shrink_registers<V::kTiling.producer_registers()>();
    if (warp == 0) {
      Producer<V>(params, shared).run();
    } else {
      Producer<V>::assist(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<V::kTiling.consumer_registers()>();
    Consumer<V>(params, shared, warp - 4).run();
  }
}

}  // namespace flash::sm90
