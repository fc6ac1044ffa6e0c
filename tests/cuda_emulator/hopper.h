// The PTX wrappers that only the sm90 kernels use, after the PTX ISA's definitions.
//
// Whatever is asynchronous happens as late as it may. A load's destination holds NaN until no
// thread can go on without it, and a store or a wgmma reads shared memory only when it is waited
// for. So a buffer that is read or freed too early gives a wrong result. Fences are not modelled.
#pragma once

#include <cuda.h>

#include "instructions.h"

namespace flash::cuda {
enum class Float8 : uint8_t;
}

namespace emulator {

// For elements of one or two bytes, rank 4 and the 128-byte swizzle. It refuses what the driver
// does.
decltype(cuTensorMapEncodeTiled) emulated_cuTensorMapEncodeTiled;

// Forgets all that an earlier block left under way.
void reset_barriers();
void reset_gemms();
bool land_copy();
// A thread must not end while a store may still read shared memory.
void end_stores();

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// One lane's part of a 64 x width product, 32 bytes deep. Without a descriptor, `left` is in
// registers.
struct Gemm {
  float* sum;
  int width;
  bool half, keeps_sum, left_transposed, right_transposed;
  uint64_t left, right;
  uint32_t left_words[4];
  bool fp8 = false;
};

void start_gemm(const Gemm& gemm);
void wait_for_gemms(size_t running_groups);

}  // namespace emulator

namespace flash::ptx {

template <class Layout>
Layout& swizzled_shared() {
  return dynamic_shared<Layout>();
}

inline constexpr int kShares = 1;

class Barrier {
 public:
  void init(int arrivals);
  void arrive() { bring_share(); }
  void bring_share() { bring_share_expecting(0); }
  void bring_share_expecting(uint32_t bytes);
  void expect_copies();
  void wait(uint32_t parity);
  bool is_complete(uint32_t parity);

 private:
  uint64_t state_;
};

void numbered_barrier_wait(int number, int threads);
void numbered_barrier_arrive(int number, int threads);
bool numbered_barrier_all(int number, int threads, bool vote);

struct Corner {
  int x0, x1, x2, x3;
};

void load_box(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed, uint64_t = 0);
void store_box(const CUtensorMap& map, Corner at, uint32_t from);
void bulk_add(float* to, uint32_t from, uint32_t bytes);
void commit_bulk_writes();
void wait_for_bulk_reads();
inline void wait_for_bulk_writes() { wait_for_bulk_reads(); }
inline void prefetch_map(const CUtensorMap&) {}
inline void prefetch_box_to_l2(const CUtensorMap&, Corner) {}
inline void publish_to_async_proxy() {}

template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}

inline bool elect_one() {
  __syncwarp();
  return emulator::lane() == 0;
}

inline void wgmma_fence() {}
void wgmma_commit();

template <int kStillRunning>
void wgmma_wait() {
  emulator::wait_for_gemms(kStillRunning);
}

template <class Element, int kWidth>
struct Wgmma {
  static constexpr bool kHalf = std::is_same_v<Element, __half>;

  template <bool kLeftTransposed, bool kRightTransposed>
  static void assign(float* sum, uint64_t left, uint64_t right) {
    emulator::start_gemm(
        {sum, kWidth, kHalf, false, kLeftTransposed, kRightTransposed, left, right});
  }

  template <bool kLeftTransposed, bool kRightTransposed>
  static void add(float* sum, uint64_t left, uint64_t right) {
    emulator::start_gemm(
        {sum, kWidth, kHalf, true, kLeftTransposed, kRightTransposed, left, right});
  }

  template <bool kRightTransposed>
  static void add_from_registers(float* sum, const uint32_t* left, uint64_t right, bool keep_sum) {
    emulator::start_gemm({sum,
                          kWidth,
                          kHalf,
                          keep_sum,
                          false,
                          kRightTransposed,
                          0,
                          right,
                          {left[0], left[1], left[2], left[3]}});
  }
};

template <int kWidth>
struct Wgmma<cuda::Float8, kWidth> {
  static void add(float* sum, uint64_t left, uint64_t right, bool keep_sum) {
    emulator::start_gemm({sum, kWidth, false, keep_sum, false, false, left, right, {}, true});
  }

  static void add(float* sum, const uint32_t* left, uint64_t right, bool keep_sum) {
    emulator::Gemm gemm{sum, kWidth, false, keep_sum, false, false, 0, right, {}, true};
    std::copy_n(left, 4, gemm.left_words);
    emulator::start_gemm(gemm);
  }
};

}  // namespace flash::ptx
