// A running softmax (Milakov and Gimelshein, 2018) that rescales lazily, as FlashAttention-4 does.
#pragma once

#include "hip/gemm.h"

namespace flash::hip {

// Takes `other` into `total`. Returns what the sums that went with each must be multiplied by.
FLASH_DEVICE Vector<float, 2> combine(RowTotal& total, RowTotal other) {
  const float larger = __builtin_fmaxf(total.reference, other.reference);
  const float origin = larger == -kInfinity ? 0.f : larger;
  const float own = fast_exp(total.reference - origin), others = fast_exp(other.reference - origin);
  total = {larger, total.sum * own + other.sum * others};
  return {own, others};
}

// The sink as a row's further weight, which is 0 without one.
FLASH_DEVICE RowTotal sink_of(const Problem& problem, int head) {
  return {problem.sink ? problem.sink[head] : -kInfinity, 1.f};
}

struct FinishedRow {
  float factor;  // normalises the output
  float lse;

  // Takes in the sink, if there is one.
  static FLASH_DEVICE FinishedRow of(RowTotal total, const Problem& problem, int head) {
    const float decay = combine(total, sink_of(problem, head))[0];
    return {total.sum == 0.f ? 0.f : decay * problem.keep_scale / total.sum,
            total.reference + fast_log(total.sum)};
  }
};

// Weights are relative to a reference that was once their row's maximum. It moves only when some
// score in the wave exceeds its own by kHeadroom, so a usual tile neither rescales the output nor
// exchanges anything between lanes. The reference is subtracted before the scale is applied, so
// equal scores give exactly exp(0), however large they are.
template <class C>
class OnlineSoftmax {
 public:
  FLASH_DEVICE explicit OnlineSoftmax(float scale) : scale_(scale) {
    FLASH_UNROLL
    for (float& limit : limit_) limit = -kInfinity;
  }

  // Turns scores into weights, and rescales the Accumulator `out`, if there is one, to match.
  template <class... Sums>
  FLASH_DEVICE void absorb(Scores<C>& scores, Sums&... out) {
    float largest[C::kBlocks];
    bool outgrown = false;
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      largest[block] = scores.values[block][0];
      FLASH_UNROLL
      for (float score : scores.values[block])
        largest[block] = __builtin_fmaxf(largest[block], score);
      outgrown |= largest[block] > limit_[block];
    }
    if (__builtin_expect(ballot(outgrown) != 0, false)) {
      FLASH_UNROLL
      for (int block = 0; block < C::kBlocks; ++block) {
        [[maybe_unused]] const float decay = raise(block, max_over_groups(largest[block]));
        (out.scale(block, decay), ...);
      }
    }
    scores.for_each([&](int block, int slot) {
      float& score = scores.values[block][slot];
      score = fast_exp2((score - reference_[block]) * (scale_ * kLog2e));
      lane_sum_[block] += score;
    });
  }

  FLASH_DEVICE RowTotal total(int block) const {
    return {maximum(block) * scale_, sum_over_groups(lane_sum_[block])};
  }

 private:
  // Weights reach 128, or its square where rounding doubles this: still within fp16.
  static constexpr float kHeadroom = 7 * kLn2;

  FLASH_DEVICE float maximum(int block) const {
    return limit_[block] == -kInfinity ? -kInfinity : reference_[block];
  }

  // Returns what the row's sums must be multiplied by.
  FLASH_DEVICE float raise(int block, float largest) {
    const float old = maximum(block);
    if (!(largest > old)) return 1.f;
    const float decay = fast_exp2((old - largest) * (scale_ * kLog2e));
    reference_[block] = largest;
    limit_[block] = largest + kHeadroom * fast_reciprocal(scale_);
    lane_sum_[block] *= decay;
    return decay;
  }

  float scale_;
  float reference_[C::kBlocks] = {};  // 0 while the row has seen nothing
  float limit_[C::kBlocks];           // -inf meanwhile
  float lane_sum_[C::kBlocks] = {};
};

}  // namespace flash::hip
