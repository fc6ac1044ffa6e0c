// Lanes, waves and workgroups, and the arithmetic that has an instruction of its own.
#pragma once

#include "hip/dialect.h"
#include "hip/target.h"

namespace flash::hip {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

using Float4 = Vector<float, 4>;
using Float8 = Vector<float, 8>;

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kNaN = __builtin_nanf("");

FLASH_DEVICE uint32_t workgroup_index() { return __builtin_amdgcn_workgroup_id_x(); }
FLASH_DEVICE uint32_t thread_index() { return __builtin_amdgcn_workitem_id_x(); }
FLASH_DEVICE int lane_index() { return thread_index() % kLanes; }

// Through a scalar register, so that branches on it do not count as divergent.
FLASH_DEVICE int wave_index() { return __builtin_amdgcn_readfirstlane(thread_index() / kLanes); }

// A matrix instruction sees a wave as groups of 16 lanes.
inline constexpr int kGroups = kLanes / kBlock;
FLASH_DEVICE int lane_group() { return lane_index() / kBlock; }
FLASH_DEVICE int lane_in_group() { return lane_index() % kBlock; }

FLASH_DEVICE void workgroup_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// How many steps of a GEMM its reads of LDS run ahead. RDNA has more waves to hide their latency,
// and no registers to spare.
inline constexpr int kReadLead = kIsRdna ? 0 : 1;

// Holds the compiler to that lead. Left alone, on CDNA it waits for each read where it is issued,
// and on RDNA it issues so many that it spills.
FLASH_DEVICE void schedule_reads() {
  constexpr int kVector = 0x2, kScalar = 0x4, kTranscendental = 0x400;  // which may cross
  __builtin_amdgcn_sched_barrier(kIsRdna ? kScalar : kVector | kScalar | kTranscendental);
}

// Every lane of the wave must call these four together.

// A bit for each lane in which `condition` holds.
FLASH_DEVICE uint64_t ballot(bool condition) {
#if defined(__gfx1100__) || defined(__gfx1201__)
  return __builtin_amdgcn_ballot_w32(condition);
#else
  return __builtin_amdgcn_ballot_w64(condition);
#endif
}

template <class T>
FLASH_DEVICE T read_lane(T value, int lane) {
  return __builtin_bit_cast(T,
                            __builtin_amdgcn_ds_bpermute(4 * lane, __builtin_bit_cast(int, value)));
}

FLASH_DEVICE float sum_over_groups(float value) {
  FLASH_UNROLL
  for (int distance = kBlock; distance < kLanes; distance *= 2) {
    value += read_lane(value, lane_index() ^ distance);
  }
  return value;
}

FLASH_DEVICE float max_over_groups(float value) {
  FLASH_UNROLL
  for (int distance = kBlock; distance < kLanes; distance *= 2) {
    value = __builtin_fmaxf(value, read_lane(value, lane_index() ^ distance));
  }
  return value;
}

// In LDS. Every thread of the workgroup must call any() together, and only once.
class Vote {
 public:
  FLASH_DEVICE bool any(bool condition) {
    of_wave_[wave_index()] = ballot(condition) != 0;
    workgroup_barrier();
    bool found = false;
    for (bool each : of_wave_) found |= each;
    return __builtin_amdgcn_readfirstlane(found);
  }

 private:
  bool of_wave_[kWaves];
};

FLASH_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FLASH_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }
FLASH_DEVICE float fast_log(float x) { return __builtin_amdgcn_logf(x) * kLn2; }
FLASH_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// The series takes over near 0, where the closed form cancels and a large softcap would show it.
FLASH_DEVICE float fast_tanh(float x) {
  const float square = x * x;
  const float series = x + x * square * (square * (2.f / 15) - 1.f / 3);
  const float closed_form = 1.f - 2.f * fast_reciprocal(fast_exp(2.f * x) + 1.f);
  return square < 1.f / 64 ? series : closed_form;
}

}  // namespace flash::hip
