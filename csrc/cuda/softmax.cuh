// Softmax over a row that arrives in blocks (Milakov and Gimelshein, 2018), and its recomputation
// from the LSE. A logit is `scale` times a score, and `scale` is positive.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/math.cuh"

namespace flash::cuda {

// exp2(score * c - max * c) is one fused multiply-add, but only the second product is rounded. The
// residue grows with the logit until it overflows, so from this size on we subtract first.
inline constexpr float kLargeLogit = 1024.f;

struct FinishedRow {
  float normaliser;  // turns the accumulated output into the result
  float lse;
};

class OnlineSoftmax {
 public:
  FLASH_DEVICE void reset() {
    row_max_[0] = row_max_[1] = -CUDART_INF_F;
    row_sum_[0] = row_sum_[1] = 0.f;
  }

  // Turns scores into unnormalised weights. Earlier blocks' results must be multiplied by
  // `correction`.
  template <int kColumns>
  FLASH_DEVICE void absorb(Fragment<kColumns>& scores, float scale, float (&correction)[2]) {
    const float scale_log2 = scale * kLog2e;
    float new_max[2] = {row_max_[0], row_max_[1]};
    scores.each([&](float score, Slot at) { new_max[at.half] = fmaxf(new_max[at.half], score); });

    float pivot[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      new_max[half] = quad_max(new_max[half]);
      pivot[half] = new_max[half] == -CUDART_INF_F ? 0.f : new_max[half];
      correction[half] = ptx::exp2((row_max_[half] - pivot[half]) * scale_log2);
      row_max_[half] = new_max[half];
      row_sum_[half] *= correction[half];
    }

    if (__any_sync(kAllLanes, fmaxf(fabsf(pivot[0]), fabsf(pivot[1])) * scale > kLargeLogit)) {
      scores.each([&](float& score, Slot at) { score -= pivot[at.half]; });
      pivot[0] = pivot[1] = 0.f;
    }
    const float offset[2] = {-pivot[0] * scale_log2, -pivot[1] * scale_log2};
    scores.each([&](float& score, Slot at) {
      score = ptx::exp2(fmaf(score, scale_log2, offset[at.half]));
      row_sum_[at.half] += score;
    });
  }

  // `sink` is one more logit in the denominator, or -inf.
  FLASH_DEVICE FinishedRow finish(int half, float scale, float sink) const {
    const float sum = quad_sum(row_sum_[half]);
    const float max_logit = __fmul_rn(row_max_[half], scale);
    const float top = fmaxf(max_logit, sink);
    if (top == -CUDART_INF_F && sum == 0.f) return {0.f, top};
    const float share = ptx::exp2((max_logit - top) * kLog2e);
    const float total = fmaf(sum, share, ptx::exp2((sink - top) * kLog2e));
    return {share * ptx::reciprocal(total), fmaf(ptx::log2(total), kLn2, top)};
  }

 private:
  float row_max_[2];
  float row_sum_[2];  // of this lane's columns; the quad's are added at the end
};

FLASH_DEVICE bool is_extreme(float lse) { return fabsf(lse) > kLargeLogit; }

// Turns scores into probabilities. `extreme`, the same in all lanes, says whether any of the
// warp's LSEs is_extreme().
template <int kColumns, class Lse>
FLASH_DEVICE void recompute_softmax(Fragment<kColumns>& scores, float scale, const Lse& lse,
                                    bool extreme) {
  if (!extreme) {
    const float scale_log2 = scale * kLog2e;
    scores.each([&](float& score, Slot at) {
      score = ptx::exp2(fmaf(score, scale_log2, lse[at] * -kLog2e));
    });
    return;
  }
  scores.each([&](float& score, Slot at) {
    // Rounded as finish() rounds it, so that a row's largest logit cancels exactly.
    const float excess = __fmul_rn(score, scale) - lse[at];
    score = lse[at] == -CUDART_INF_F ? 0.f : ptx::exp2((excess > 0.f ? 0.f : excess) * kLog2e);
  });
}

}  // namespace flash::cuda
