// Writes a fragment straight from registers, which needs no shared memory and no barrier.
#pragma once

#include "cuda/common/fragment.cuh"

namespace flash::cuda {

// Transposes a quad's 4x4 words: lane c trades its word w for word c of lane w.
FLASH_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
  const auto trade = [](uint32_t& low, uint32_t& high, int lane_bit) {
    const bool upper = lane() & lane_bit;
    const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? low : high, lane_bit);
    low = upper ? got : low;
    high = upper ? high : got;
  };
  trade(words[0], words[1], 1);
  trade(words[2], words[3], 1);
  trade(words[0], words[2], 2);
  trade(words[1], words[3], 2);
}

// Stores the first `columns` of one of the lane's two rows, 16 bytes at a time. By the whole warp.
template <class Element, int kColumns>
FLASH_DEVICE void store_row(const Fragment<kColumns>& fragment, int half, Element* row,
                            int columns) {
  static_assert(sizeof(Element) == 2 && kColumns % 32 == 0, "a quad stores 32 columns at a time");
  Element* const to = row + 4 * lane_column();
  const int columns_left = columns - 4 * lane_column();
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = fragment.values + column / 2 + 4 * i + 2 * half;
      words[i] = pack_pair<Element>(pair[0], pair[1]);
    }
    transpose_in_quad(words);
    if (column < columns_left) {
      *reinterpret_cast<uint4*>(to + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

// The same, unrounded. A quad's pairs already fill a 32-byte sector.
template <int kColumns>
FLASH_DEVICE void store_row(const Fragment<kColumns>& fragment, int half, float* row, int columns) {
  float* const to = row + lane_column();
#pragma unroll
  for (int column = 0; column < kColumns; column += 8) {
    const float* pair = fragment.values + column / 2 + 2 * half;
    if (column < columns) *reinterpret_cast<float2*>(to + column) = {pair[0], pair[1]};
  }
}

// The same, an element at a time, for a row of any alignment.
template <class Element, int kColumns>
FLASH_DEVICE void store_unaligned_row(Fragment<kColumns>& fragment, int half, Element* row,
                                      int columns) {
  fragment.each([&](float value, Slot at) {
    if (at.half == half && at.column < columns - lane_column())
      (row + lane_column())[at.column] = Element(value);
  });
}

// Stores the first `rows` of the warp's 16 rows.
template <class Element, int kColumns>
FLASH_DEVICE void store_rows(const Fragment<kColumns>& fragment, Element* first_row,
                             int64_t row_stride, int rows, int columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    store_row(fragment, half, first_row + row * row_stride, row < rows ? columns : 0);
  }
}

}  // namespace flash::cuda
