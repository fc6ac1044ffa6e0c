// Shared-memory barriers (mbarrier) and the hardware's numbered ones.
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// racecheck does not follow an order from __syncwarp() on through one lane's arrival. So in a build
// for it an arrival has 32 shares, and each lane of a warp brings its own.
#ifdef FLASH_FOR_RACECHECK
inline constexpr int kShares = 32;
#else
inline constexpr int kShares = 1;
#endif

// A phase completes once `arrivals` threads have arrived and all expected bytes have landed.
class Barrier {
 public:
  FLASH_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(arrivals * kShares));
  }

  FLASH_DEVICE void arrive() {
    for (int share = 0; share < kShares; ++share) bring_share();
  }

  FLASH_DEVICE void bring_share() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  FLASH_DEVICE void bring_share_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's earlier cp.async copies have landed.
  FLASH_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the latest phase of this parity is complete.
  FLASH_DEVICE void wait(uint32_t parity) {
#ifdef FLASH_TRAP_ON_DEADLOCK
    const long long deadline = clock64() + (1ll << 32);
    while (!try_wait(parity)) {
      if (clock64() > deadline) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

  FLASH_DEVICE bool is_complete(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done;\n"
        "  mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  FLASH_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  FLASH_DEVICE bool try_wait(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  uint64_t state_;
};

// Barrier 0 is __syncthreads().
FLASH_DEVICE void numbered_barrier_wait(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Waits, and tells whether `vote` holds in all those threads.
FLASH_DEVICE bool numbered_barrier_all(int number, int threads, bool vote) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred own, all;\n"
      "  setp.ne.u32 own, %3, 0;\n"
      "  bar.red.and.pred all, %1, %2, own;\n"
      "  selp.u32 %0, 1, 0, all; }"
      : "=r"(all)
      : "r"(number), "r"(threads), "r"(uint32_t{vote})
      : "memory");
  return all;
}

FLASH_DEVICE void numbered_barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace flash::ptx
