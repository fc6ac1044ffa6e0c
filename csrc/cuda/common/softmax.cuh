// Softmax over a row that arrives in blocks (Milakov and Gimelshein, 2018), and its recomputation
// from the LSE. A logit is `scale` times a score, `scale` is positive, and `scale_log2` is that
// times kLog2e.
#pragma once

#include "core/splitting.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/gradient_outputs.h"
#include "cuda/ptx/math.cuh"

namespace flash::cuda {

// exp2(score * c - max * c) is one fused multiply-add, but only the second product is rounded. The
// residue grows with the logit until it overflows, so from this size on we subtract first.
inline constexpr float kLargeLogit = 1024.f;

// Never fused into what follows, so that a row's largest logit cancels its LSE exactly.
FLASH_DEVICE float rounded_logit(float score, float scale) { return __fmul_rn(score, scale); }

struct FinishedRow {
  float normaliser;  // turns the accumulated output into the result
  float lse;
};

// exp(logit - max), and 0 in a row that has met no key yet.
FLASH_DEVICE float weight_of(float logit, float max) {
  return ptx::exp2((logit - (max == -CUDART_INF_F ? 0.f : max)) * kLog2e);
}

// Two results over disjoint keys as one, with the factor for each one's output.
struct JoinedRow {
  RowSums sums;
  float shares[2];
};

FLASH_DEVICE JoinedRow join(RowSums first, RowSums second) {
  const float max = fmaxf(first.max, second.max);
  const float shares[2] = {weight_of(first.max, max), weight_of(second.max, max)};
  return {{max, fmaf(first.sum, shares[0], second.sum * shares[1])}, {shares[0], shares[1]}};
}

// `sink` is one more logit in the denominator, or -inf.
FLASH_DEVICE FinishedRow finish_row(RowSums keys, float sink) {
  const auto [all, shares] = join(keys, {sink, 1.f});
  return {all.sum == 0.f ? 0.f : shares[0] * ptx::reciprocal(all.sum),
          fmaf(ptx::log2(all.sum), kLn2, all.max)};
}

FLASH_DEVICE float sink_of(const Problem& problem, int head) {
  return problem.sink ? problem.sink[head] : -CUDART_INF_F;
}

// A scale is a float, or RowValues of them.
FLASH_DEVICE float of_row(float scale, int) { return scale; }
FLASH_DEVICE float of_row(RowValues<float> scales, int half) { return scales.values[half]; }

// Over this lane's columns.
template <int kColumns>
FLASH_DEVICE RowValues<float> lane_maxima(const Fragment<kColumns>& scores) {
  // Four chains, since one would be bound by latency.
  float chains[4] = {scores.values[0], scores.values[1], scores.values[2], scores.values[3]};
#pragma unroll
  for (int i = 4; i < scores.kSize; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores.values[i]);
  return {{fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])}};
}

// Weights are relative to a pivot, which follows the row's maximum only when that has outgrown it
// by a wide margin, as in FlashAttention-4 (Zadouri et al., 2026). Most blocks then need no
// shuffle and no rescaling.
class OnlineSoftmax {
 public:
  FLASH_DEVICE void reset() {
    pivot_[0] = pivot_[1] = limit_[0] = limit_[1] = -CUDART_INF_F;
    row_sum_[0] = row_sum_[1] = 0.f;
  }

  // Brings the pivots up to a new block. If it returns true, in all lanes, earlier blocks' results
  // must be multiplied by `correction`.
  template <int kColumns>
  FLASH_DEVICE bool follow(Fragment<kColumns>& scores, auto scale_log2, float (&correction)[2]) {
    const auto [lane_max] = lane_maxima(scores);
    const bool moved = __any_sync(kAllLanes, lane_max[0] > limit_[0] || lane_max[1] > limit_[1]);
    if (moved) move_pivots(scores, lane_max, scale_log2, correction);
    return moved;
  }

  // After follow(), turns scores into unnormalised weights.
  template <int kColumns>
  FLASH_DEVICE void exponentiate(Fragment<kColumns>& scores, auto scale_log2) {
    exponentiate<0, kColumns / 2>(scores, scale_log2, row_sum_);
  }

  // Whether every row of the warp has a pivot that later blocks may keep.
  FLASH_DEVICE bool is_settled() const { return __all_sync(kAllLanes, lane_is_settled()); }

  // Both steps without the search for maxima. It bets that the pivots will do, checks the weights'
  // sums, and starts again if it lost. `use(weights)` is called for each attempt, and before that
  // `pause()` once, after the lane's first kEarly exponentials. There is no bet to lose if follow()
  // has `followed` these scores.
  template <int kEarly, int kColumns, class Pause, class Use>
  FLASH_DEVICE bool speculate(Fragment<kColumns>& scores, auto scale_log2, bool followed,
                              float (&correction)[2], Pause pause, Use use) {
    const float largest_sum = followed ? CUDART_INF_F : lane_is_settled() ? kLargestSum : -1.f;
    float sums[2] = {-0.f, -0.f};  // so that the first additions fold away
    Fragment<kColumns> weights = scores;
    exponentiate<0, kEarly>(weights, scale_log2, sums);
    if constexpr (kEarly > 0) ptx::pin(sums);
    pause();
    exponentiate<kEarly, kColumns / 2>(weights, scale_log2, sums);
    use(weights);
    const bool lost = __any_sync(kAllLanes, fmaxf(sums[0], sums[1]) > largest_sum);
    if (lost) {
      move_pivots(scores, lane_maxima(scores).values, scale_log2, correction);
      sums[0] = sums[1] = -0.f;
      exponentiate<0, kColumns / 2>(scores, scale_log2, sums);
      use(scores);
    }
    row_sum_[0] += sums[0];
    row_sum_[1] += sums[1];
    return lost;
  }

  // Keeps the compiler from putting off the row sums, and holding every weight until then.
  FLASH_DEVICE void pin_sums() { ptx::pin(row_sum_); }

  FLASH_DEVICE RowSums sums(int half, float scale) const {
    return {rounded_logit(pivot_[half], scale), quad_sum(row_sum_[half])};
  }

  // Of a lane's weights in a block, and so also of one weight. It leaves room for a pivot that came
  // from the few keys on a causal diagonal.
  static constexpr float kLargestSum = 256.f;

  // Whether weights can be rounded to this type. Half of its range is left for the rounding.
  template <class Element>
  static constexpr bool kFitsIn = 2 * kLargestSum <= ElementTraits<Element>::kLargest;

 private:
  // In base 2. A weight that dwarfs all others still moves the pivot, and so is exactly 1.
  static constexpr float kMargin = 4.f;

  template <int kBegin, int kEnd, int kColumns>
  FLASH_DEVICE void exponentiate(Fragment<kColumns>& scores, auto scale_log2,
                                 float (&sums)[2]) const {
    const float offset[2] = {offset_of(0, scale_log2), offset_of(1, scale_log2)};
    scores.each([&](float& score, Slot at) {
      if (at.index < kBegin || at.index >= kEnd) return;
      score = ptx::exp2(fmaf(score, of_row(scale_log2, at.half), offset[at.half]));
      sums[at.half] += score;
    });
  }

  FLASH_DEVICE bool lane_is_settled() const { return fminf(limit_[0], limit_[1]) > -CUDART_INF_F; }

  template <int kColumns>
  FLASH_DEVICE void move_pivots(Fragment<kColumns>& scores, const float (&lane_max)[2],
                                auto scale_log2, float (&correction)[2]) {
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float pivot = fmaxf(pivot_[half], quad_max(lane_max[half]));
      base[half] = pivot == -CUDART_INF_F ? 0.f : pivot;
      correction[half] = ptx::exp2((pivot_[half] - base[half]) * of_row(scale_log2, half));
      row_sum_[half] *= correction[half];
      pivot_[half] = pivot;
      limit_[half] = fmaf(kMargin, ptx::reciprocal(of_row(scale_log2, half)), pivot);
    }
    const float largest = larger_product(base, scale_log2);
    if (__any_sync(kAllLanes, largest > kLargeLogit * kLog2e)) {
      scores.each([&](float& score, Slot at) { score -= base[at.half]; });
      limit_[0] = limit_[1] = -CUDART_INF_F;
    }
  }

  static FLASH_DEVICE float larger_product(const float (&scores)[2], float scale) {
    return fmaxf(fabsf(scores[0]), fabsf(scores[1])) * scale;
  }
  static FLASH_DEVICE float larger_product(const float (&scores)[2], RowValues<float> scales) {
    return fmaxf(fabsf(scores[0]) * scales.values[0], fabsf(scores[1]) * scales.values[1]);
  }

  FLASH_DEVICE float offset_of(int half, auto scale_log2) const {
    return limit_[half] == -CUDART_INF_F ? 0.f : -pivot_[half] * of_row(scale_log2, half);
  }

  float pivot_[2];
  // A score above this moves the pivot. It is -inf before the first score and for large logits,
  // which brings every block to move_pivots().
  float limit_[2];
  float row_sum_[2];  // of this lane's columns; the quad's are added at the end
};

// Differentiating through an LSE of -inf gives a `dlse` of NaN, which must not reach the keys.
FLASH_DEVICE float delta_of(float out_dot_dout, float lse, float dlse) {
  return lse == -CUDART_INF_F ? 0.f : out_dot_dout - dlse;
}

FLASH_DEVICE bool is_pending(float delta) { return __float_as_uint(delta) == Overlap::kPending; }

FLASH_DEVICE bool is_extreme(float lse) { return fabsf(lse) > kLargeLogit; }

// What the recomputation adds to a scaled score.
FLASH_DEVICE float exponent_offset(float lse) { return lse * -kLog2e; }

// The logarithm of a probability whose LSE may be extreme, times `unit`: kLog2e gives base 2.
// `residue` is what rounding took from that LSE.
FLASH_DEVICE float exact_exponent(float score, float scale, float lse, float residue, float unit) {
  const float excess = rounded_logit(score, scale) - lse - residue;
  return lse == -CUDART_INF_F ? -CUDART_INF_F : (excess > 0.f ? 0.f : excess) * unit;
}

// Turns scores into probabilities in two halves. Only the first branches, so the second can
// interleave with other work.
template <int kColumns>
class SoftmaxRecomputation {
 public:
  template <class Lse, class Residue>
  FLASH_DEVICE void prepare(Fragment<kColumns>& scores, float scale, const Lse& lse,
                            Residue residue, bool extreme) {
    scale_log2_ = scale * kLog2e;
    offsets_.each([&](float& offset, Slot at) { offset = exponent_offset(lse[at]); });
    if (!extreme) return;
    scores.each([&](float& score, Slot at) {
      score = exact_exponent(score, scale, lse[at], residue(at), 1.f);
    });
    scale_log2_ = kLog2e;
    offsets_.clear();
  }

  FLASH_DEVICE float probability(const Fragment<kColumns>& scores, Slot at) const {
    return ptx::exp2(fmaf(scores[at], scale_log2_, offsets_[at]));
  }

 private:
  float scale_log2_;
  Fragment<kColumns> offsets_;  // the compiler keeps one of each set of equal values
};

}  // namespace flash::cuda
