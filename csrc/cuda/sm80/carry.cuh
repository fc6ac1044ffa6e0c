// Sums a long row in legs of longest_leg() keys, with no memory but the tile's own output.
//
// After a leg, the result so far is rounded into `out`, and the accumulator keeps only what that
// rounding left. So it is small again, and nothing is lost.
#pragma once

#include "cuda/common/softmax.cuh"

namespace flash::sm80 {

// One of a lane's two rows.
template <class Element>
struct CarriedRow {
  Element* stored;  // from the lane's first column
  int columns;      // that exist from there, so none for an absent row
  int half;

  // `then` and `now` are the row's sums when it was put aside, and at present.
  template <int kColumns>
  FLASH_DEVICE void take_back(cuda::Fragment<kColumns>& sum, RowSums then, RowSums now) const {
    const float weight = then.sum * cuda::weight_of(then.max, now.max);
    each_pair(sum, [&](float* pair, uint32_t& word) {
      const float2 carried = cuda::unpack_pair<Element>(word);
      pair[0] = fmaf(carried.x, weight, pair[0]);
      pair[1] = fmaf(carried.y, weight, pair[1]);
    });
  }

  template <int kColumns>
  FLASH_DEVICE void put_aside(cuda::Fragment<kColumns>& sum, RowSums now) const {
    const float normaliser = now.sum == 0.f ? 0.f : ptx::reciprocal(now.sum);
    each_pair(sum, [&](float* pair, uint32_t& word) {
      word = cuda::pack_pair<Element>(pair[0] * normaliser, pair[1] * normaliser);
      const float2 carried = cuda::unpack_pair<Element>(word);
      pair[0] = fmaf(carried.x, -now.sum, pair[0]);
      pair[1] = fmaf(carried.y, -now.sum, pair[1]);
    });
  }

 private:
  template <int kColumns, class Visit>
  FLASH_DEVICE void each_pair(cuda::Fragment<kColumns>& sum, Visit visit) const {
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      if (column >= columns) break;
      visit(sum.values + column / 2 + 2 * half, *reinterpret_cast<uint32_t*>(stored + column));
    }
  }
};

}  // namespace flash::sm80
