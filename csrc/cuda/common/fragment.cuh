// A warp's 16 rows of a GEMM, spread over its lanes as mma.sync and wgmma leave them.
#pragma once

#include <math_constants.h>

#include "core/mask.h"
#include "cuda/common/element.cuh"

namespace flash::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

FLASH_DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that all lanes agree, so that it branches and addresses with uniform
// registers.
template <class T>
FLASH_DEVICE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Four neighbouring lanes, a quad, share two rows: lane_row() and the one 8 below. In every
// eight columns, a lane holds lane_column() and the next.
FLASH_DEVICE int lane_row() { return lane() / 4; }
FLASH_DEVICE int lane_column() { return lane() % 4 * 2; }

FLASH_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

FLASH_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Of this lane and those before it.
FLASH_DEVICE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// Of a chunk of 16-bit elements.
template <class Element>
FLASH_DEVICE float dot(uint4 left, uint4 right) {
  const auto pair = [](uint32_t a, uint32_t b) {
    const float2 x = unpack_pair<Element>(a), y = unpack_pair<Element>(b);
    return fmaf(x.x, y.x, x.y * y.y);
  };
  return pair(left.x, right.x) + pair(left.y, right.y) + pair(left.z, right.z) +
         pair(left.w, right.w);
}

// A fragment rounded to the size of `Bits`. Each four words are the left operand of one GEMM that
// is 32 bytes deep.
template <int kColumns, class Bits = uint16_t>
struct PackedFragment {
  uint32_t words[kColumns * sizeof(Bits) / 8];
};

// Which of a lane's elements. Once the loops are unrolled, all three are constants.
struct Slot {
  int index;   // into Fragment::values
  int half;    // 0 for the upper of the lane's two rows, 1 for the lower
  int column;  // less lane_column()
};

template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  FLASH_DEVICE float& operator[](Slot slot) { return values[slot.index]; }
  FLASH_DEVICE float operator[](Slot slot) const { return values[slot.index]; }

  // Calls visit(value, slot) for each of this lane's elements.
  template <class Visit>
  FLASH_DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], Slot{i, i / 2 % 2, i / 4 * 8 + i % 2});
  }

  FLASH_DEVICE void clear() {
    each([](float& value, Slot) { value = 0.f; });
  }

  FLASH_DEVICE void scale_rows(const float (&factors)[2]) {
    each([&](float& value, Slot slot) { value *= factors[slot.half]; });
  }

  template <class Element>
  FLASH_DEVICE PackedFragment<kColumns> pack() const {
    PackedFragment<kColumns> packed;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      packed.words[i] = pack_pair<Element>(values[2 * i], values[2 * i + 1]);
    }
    return packed;
  }
};

// One 32-bit value for each of a fragment's columns, in shared memory.
template <class T, int kColumns>
struct alignas(8) ColumnValues {
  T values[kColumns];

  FLASH_DEVICE void set(int column, T value) { values[column] = value; }

  FLASH_DEVICE T operator[](Slot slot) const {
    struct alignas(8) Pair {
      T values[2];
    };
    const Pair pair = reinterpret_cast<const Pair*>(values)[slot.column / 2 + lane() % 4];
    return pair.values[slot.column % 2];
  }
};

// One value for each of a lane's two rows.
template <class T>
struct RowValues {
  T values[2];

  FLASH_DEVICE T operator[](Slot slot) const { return values[slot.half]; }
};

}  // namespace flash::cuda
