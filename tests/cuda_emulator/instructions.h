// The CUDA built-ins and PTX wrappers that the mma.sync kernels use, after the PTX ISA's
// definitions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "gpu.h"
#include "threads.h"

#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ thread_local  // one copy for all the fibers
#define __grid_constant__
#define __launch_bounds__(...)
#define FLASH_DEVICE inline
#define threadIdx (uint3{emulator::thread_in_block(), 0, 0})

inline dim3 blockIdx, gridDim;

namespace emulator {
inline constexpr int kMostSharedBytes = 227 * 1024;  // of each block of a cluster
}

namespace flash::cuda::decode {
alignas(1024) inline thread_local char shared[2 * emulator::kMostSharedBytes];
}

namespace emulator {

inline unsigned thread_in_block() { return current_thread - cluster_rank() * block_threads; }

inline int lane() { return current_thread % 32; }

// Every lane's value. Two buffers take turns, as a lane may go on before the rest have read.
template <class T>
const T* gather(const T& own) {
  static T values[2][32];
  T* const buffer = values[warp_meetings & 1];
  buffer[lane()] = own;
  meet_warp();
  return buffer;
}

// Each lane leaves its operands, and the last does the work of all while they wait.
template <class Operands, class Execute>
void as_warp(const Operands& own, Execute execute) {
  static Operands lanes[32];
  static int arrived = 0;
  lanes[lane()] = own;
  arrived = lane() == 0 ? 1 : arrived + 1;
  if (arrived != lane() + 1) fail("a matrix instruction lacks some of its lanes");
  if (arrived == 32) execute(lanes);
  meet_warp();
}

// Fills a block's dynamic shared memory with NaN. Accesses beyond it fail.
void open_shared_memory(int bytes);
char* in_shared(uint32_t address, uint32_t alignment);

struct Copy {
  char* destination;
  const void* source;
  int bytes;

  void land() const;
};

// A copy's destination holds NaN from its issue until a wait covers it. A null source gives zeros.
void start_copy(uint32_t destination, const void* source, int bytes);
void wait_for_copies(size_t pending_groups);
// Hands over this thread's copies that are under way.
std::vector<Copy> take_copies();
// A thread must not end with copies under way.
void end_copies();

void multiply(float* c, const uint32_t* a, const uint32_t* b, bool half);

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  return emulator::gather(value)[emulator::lane() / width * width + source % width];
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, emulator::lane() ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator::lane() - (emulator::lane() < distance ? 0 : distance));
}
inline unsigned __ballot_sync(unsigned, bool own) {
  const bool* votes = emulator::gather(own);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}
inline bool __any_sync(unsigned mask, bool own) { return __ballot_sync(mask, own) != 0; }
inline bool __all_sync(unsigned mask, bool own) { return !__any_sync(mask, !own); }
inline int __reduce_max_sync(unsigned, int own) {
  const int* values = emulator::gather(own);
  return *std::max_element(values, values + 32);
}
inline int __reduce_min_sync(unsigned mask, int own) { return -__reduce_max_sync(mask, -own); }

inline int __reduce_add_sync(unsigned, int own) {
  const int* values = emulator::gather(own);
  return std::accumulate(values, values + 32, 0);
}

inline int __reduce_or_sync(unsigned, int own) {
  const int* values = emulator::gather(own);
  return std::accumulate(values, values + 32, 0, std::bit_or());
}

inline void __syncwarp() { emulator::meet_warp(); }
inline void __syncthreads() { emulator::meet_block(); }
bool __syncthreads_or(bool own);
inline bool __syncthreads_and(bool own) { return !__syncthreads_or(!own); }

template <class T>
T atomicAdd(T* to, T value) {
  return std::exchange(*to, *to + value);
}
inline int atomicMax(int* to, int value) { return std::exchange(*to, std::max(*to, value)); }
using std::isnan;
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

namespace flash::ptx {

inline void admit_next_kernel() {}
inline void follow_previous_kernel() { emulator::gpu.show_stale_values(false); }
inline float load_latest(const float* from) { return *from; }
inline void store_latest(float* to, float value) { *to = value; }
inline void publish_to_device() {}
inline void count_up(int* counter) { ++*counter; }
inline int read_count(const int* counter) { return *counter; }
inline void yield_to_earlier_kernel() { emulator::fail("a wait for a kernel that has ended"); }
inline void discard_line(const void* line) { std::memset(const_cast<void*>(line), 0xFF, 128); }
inline void pin(auto&) {}
inline auto opaque(auto value) { return value; }

template <int kUnitBytes>
const char* advanced(const char* base, uint32_t units) {
  return base + uint64_t{units} * kUnitBytes;
}

inline float exp2(float x) { return std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float tanh(float x) { return std::tanh(x); }
inline float reciprocal(float x) { return 1 / x; }

template <class Layout>
Layout& dynamic_shared() {
  return reinterpret_cast<Layout&>(
      cuda::decode::shared[emulator::cluster_rank() * emulator::kMostSharedBytes]);
}

uint32_t shared_address(const void* pointer);

inline uint64_t l2_policy(bool) { return 0; }

inline void copy_16_or_zero(uint32_t destination, const void* source, bool wanted, uint64_t = 0) {
  emulator::start_copy(destination, wanted ? source : nullptr, 16);
}

inline void copy_first_of_16(uint32_t destination, const void* source, int bytes) {
  if (bytes == 16) return emulator::start_copy(destination, source, 16);
  emulator::start_copy(destination, nullptr, 16);
  for (int i = 0; i < bytes; ++i) {
    emulator::start_copy(destination + i, static_cast<const char*>(source) + i, 1);
  }
}

template <int kBytes>
void copy_or_zero(uint32_t destination, const void* source, bool wanted) {
  emulator::start_copy(destination, wanted ? source : nullptr, kBytes);
}

void store_chunk(uint32_t destination, const uint32_t (&words)[4]);

inline uint4 load_chunk(uint32_t source) {
  return *reinterpret_cast<const uint4*>(emulator::in_shared(source, 16));
}

inline void store_global_chunk(void* destination, uint4 chunk) {
  if (reinterpret_cast<uintptr_t>(destination) % 16) emulator::fail("a misaligned store");
  std::memcpy(destination, &chunk, 16);
}

inline void prefetch_line(const void*) {}
inline void prefetch_to_l1(const void*) {}

void commit_copies();

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

void load_matrices(uint32_t* words, uint32_t address);
void load_matrices_transposed(uint32_t* words, uint32_t address);
void store_matrices(uint32_t address, const uint32_t* words);
void store_word(uint32_t address, uint32_t word);
void store_floats(uint32_t address, float first, float second);

template <class Element>
void mma_m16n8k16(float* c, const uint32_t* a, const uint32_t* b) {
  emulator::multiply(c, a, b, std::is_same_v<Element, __half>);
}

}  // namespace flash::ptx
