// The CUDA built-ins and PTX wrappers that csrc/cuda/decode uses, after the PTX ISA's definitions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

#include "threads.h"

#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ thread_local  // one copy for all the fibers
#define __grid_constant__
#define __launch_bounds__(...)
#define FLASH_DEVICE inline
#define threadIdx (uint3{unsigned(emulator::current_thread()), 0, 0})

inline dim3 blockIdx, gridDim;

namespace flash::cuda::decode {
alignas(128) inline thread_local char shared[99 * 1024];
}

namespace emulator {

inline int lane() { return current_thread() % 32; }

// Every lane's value. Two buffers take turns, as a lane may go on before the rest have read.
template <class T>
const T* gather(const T& own) {
  static T values[2][kMaxThreads];
  static int turn = 0;
  const int buffer = turn;
  values[buffer][current_thread()] = own;
  if (lane() == 31) turn ^= 1;
  meet_warp();
  return values[buffer] + current_thread() - lane();
}

inline int count_in_block(bool own) {
  static int counting = 0, total = 0;
  counting += own;
  meet_block();
  if (current_thread() == 0) total = counting, counting = 0;
  meet_block();
  return total;
}

// A copy's destination holds NaN from its issue until a wait covers it.
struct Copy {
  char* destination;
  const void* source;  // null for zeros
};
struct CopyQueue {
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
};
inline CopyQueue copy_queues[kMaxThreads];

template <class Element>
float element_of(uint32_t word, int half) {
  if constexpr (std::is_same_v<Element, __half>) {
    return std::bit_cast<_Float16>(uint16_t(word >> 16 * half));
  } else {
    return std::bit_cast<float>(word >> 16 * half << 16);
  }
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned, T value, int source) {
  return emulator::gather(value)[source % 32];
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
inline void __syncthreads() { emulator::meet_block(); }
inline bool __syncthreads_or(bool own) { return emulator::count_in_block(own) > 0; }
inline bool __syncthreads_and(bool own) { return !__syncthreads_or(!own); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

namespace flash::ptx {

using cuda::decode::shared;

inline void follow_previous_kernel() {}
inline float exp2(float x) { return std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float reciprocal(float x) { return 1 / x; }

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared;
}

inline uint64_t l2_policy(bool) { return 0; }

inline void copy_16_or_zero(uint32_t destination, const void* source, bool wanted, uint64_t) {
  std::memset(shared + destination, 0xFF, 16);
  emulator::copy_queues[threadIdx.x].open.push_back(
      {shared + destination, wanted ? source : nullptr});
}

inline void commit_copies() {
  auto& queue = emulator::copy_queues[threadIdx.x];
  queue.committed.emplace_back().swap(queue.open);
}

template <int kPending>
void wait_for_copies() {
  static constexpr char kZeros[16] = {};
  auto& groups = emulator::copy_queues[threadIdx.x].committed;
  for (; groups.size() > kPending; groups.pop_front()) {
    for (auto [to, from] : groups.front()) std::memcpy(to, from ? from : kZeros, 16);
  }
}

inline void load_matrices(uint32_t* words, uint32_t address) {
  const uint32_t* rows = emulator::gather(address);
  const int lane = emulator::lane();
  for (int m = 0; m < 4; ++m)
    std::memcpy(words + m, shared + rows[8 * m + lane / 4] + lane % 4 * 4, 4);
}

inline void load_matrices_transposed(uint32_t* words, uint32_t address) {
  const uint32_t* rows = emulator::gather(address);
  const int lane = emulator::lane();
  for (int i = 0; i < 8; ++i) {
    const uint32_t row = rows[i / 2 * 8 + lane % 4 * 2 + i % 2];
    std::memcpy(reinterpret_cast<char*>(words) + 2 * i, shared + row + lane / 4 * 2, 2);
  }
}

template <class Element>
void mma_m16n8k16(float* c, const uint32_t* a, const uint32_t* b) {
  // A lane's four positions along k, in its two rows of a and its column of b.
  struct Operands {
    float a[2][4], b[4];
  } own;
  for (int k = 0; k < 4; ++k) {
    for (int row : {0, 1}) own.a[row][k] = emulator::element_of<Element>(a[k / 2 * 2 + row], k % 2);
    own.b[k] = emulator::element_of<Element>(b[k / 2], k % 2);
  }
  const Operands* lanes = emulator::gather(own);
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    const Operands* row_quad = lanes + lane / 4 * 4;
    const Operands* column_quad = lanes + (lane % 4 * 2 + i % 2) * 4;
    for (int k = 0; k < 16; ++k)
      c[i] += row_quad[k / 4].a[i / 2][k % 4] * column_quad[k / 4].b[k % 4];
  }
}

}  // namespace flash::ptx
