// Stands in for csrc/hip/dialect.h: makes each kernel a host function and models its builtins.
#pragma once

#include "../banks.h"
#include "../matrix.h"

#define FLASH_DEVICE inline
#define FLASH_UNROLL
#define FLASH_IN_LDS

#define FLASH_HIP_KERNEL(name, ...)                                                            \
  static_assert(kThreads == emulator::kThreads && sizeof(__VA_ARGS__::Shared) <= kLdsBytes);   \
  extern "C" __attribute__((visibility("default"))) void name(const void* params, void* lds) { \
    __VA_ARGS__::run(*static_cast<const __VA_ARGS__::Params*>(params),                         \
                     *static_cast<__VA_ARGS__::Shared*>(lds));                                 \
  }

namespace flash::dialect {

using Words = emulator::Vector<unsigned, 4>;

// A raw buffer: 48 bits of address, no stride, and a size that each word is checked against.
inline Words buffer_load(Words descriptor, unsigned offset, int, int) {
  const auto* base = reinterpret_cast<const char*>(uint64_t{descriptor[1]} << 32 | descriptor[0]);
  Words words = {};
  for (int i = 0; i < 4; ++i) {
    if (offset + 4 * i + 4 > descriptor[2]) break;
    words[i] = reinterpret_cast<const unsigned*>(base + offset)[i];
  }
  return words;
}

template <class T>
T lds_read(const void* address) {
  using namespace emulator;
  if (emulator_counts_conflicts) note_access(Access::kRead, address, sizeof(T));
  return *static_cast<const T*>(address);
}

template <class T>
void lds_write(void* address, T value) {
  using namespace emulator;
  if (emulator_counts_conflicts) note_access(Access::kWrite, address, sizeof(T));
  *static_cast<T*>(address) = value;
}

template <class T>
T scalar_load(const T* address) {
  return *address;
}

inline int opaque(int value) { return value; }

template <class T>
void pin(T&) {}

inline void atomic_add(float* address, float value) { *address += value; }

}  // namespace flash::dialect

namespace emulator {

inline const int* gather(Event event, int value) {
  Exchange& shared = begin_exchange();
  shared.words[lane_index()] = value;
  meet(event);
  return shared.words;
}

inline uint64_t ballot(bool condition) {
  const int* votes = gather(Event::kBallot, condition);
  uint64_t bits = 0;
  for (int lane = 0; lane < wave_lanes(); ++lane) bits |= uint64_t(votes[lane]) << lane;
  return bits;
}

}  // namespace emulator

inline uint32_t __builtin_amdgcn_workgroup_id_x() { return emulator::workgroup_index(); }
inline uint32_t __builtin_amdgcn_workitem_id_x() { return emulator::thread_index(); }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_s_barrier() { emulator::barrier(); }
inline uint32_t __builtin_amdgcn_ballot_w32(bool condition) { return emulator::ballot(condition); }
inline uint64_t __builtin_amdgcn_ballot_w64(bool condition) { return emulator::ballot(condition); }

inline int __builtin_amdgcn_readfirstlane(int value) {
  return emulator::gather(emulator::Event::kReadFirstLane, value)[0];
}

inline int __builtin_amdgcn_ds_bpermute(int byte_address, int value) {
  return emulator::gather(emulator::Event::kPermute,
                          value)[byte_address / 4 % emulator::wave_lanes()];
}

// Lane i of each half takes the lane of the other half that digit i of (high, low) names.
inline uint32_t __builtin_amdgcn_permlanex16(uint32_t, uint32_t value, uint32_t low, uint32_t high,
                                             bool, bool) {
  const int lane = emulator::lane_index();
  const int source = (uint64_t{high} << 32 | low) >> lane % 16 * 4 & 15;
  return emulator::gather(emulator::Event::kPermute, value)[(~lane & 16) + source];
}

// In each 16 lanes, lanes 4r to 4r + 3 read row r of a 4 x 16 matrix, and lane i gets column i.
inline emulator::Vector<short, 4> __builtin_amdgcn_ds_read_tr16_b64_v4i16(const void* address) {
  using namespace emulator;
  auto quad = flash::dialect::lds_read<Vector<short, 4>>(address);
  const int lane = lane_index();
  Exchange& shared = begin_exchange();
  std::memcpy(shared.quads[lane], &quad, sizeof(quad));
  meet(Event::kTranspose);
  for (int r = 0; r < 4; ++r)
    quad[r] = shared.quads[lane / 16 * 16 + 4 * r + lane % 16 / 4][lane % 4];
  return quad;
}

// Each byte of `selector` picks one of the eight of (high, low).
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 32; i += 8) result |= uint32_t(bytes >> 8 * (selector >> i & 7) & 0xFF) << i;
  return result;
}

inline float __builtin_amdgcn_exp2f(float x) { return std::exp2(x); }
inline float __builtin_amdgcn_logf(float x) { return std::log2(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1.f / x; }
