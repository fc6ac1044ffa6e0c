// The online softmax for weights that are rounded to e4m3, which has four bits and a short range.
//
// A weight is exp2(gain) at the row's pivot. While a few keys hold most of a row, the pivot is its
// maximum and weighs 256: the heaviest weight is exact, and the lightest have the most room. As the
// row's sum outgrows its pivot the gain falls, which leaves room to bet that later blocks need no
// new pivot. So a weight that exceeds the pivot's is always a small part of its row.
#pragma once

#include "cuda/common/float8.cuh"
#include "cuda/common/softmax.cuh"

namespace flash::sm90 {

using namespace cuda;

template <int kColumns, bool kBets>
class Fp8Softmax {
 public:
  using Scores = Fragment<kColumns>;
  using Weights = PackedFragment<kColumns, Float8>;

  // The scale has the descales in it, and so may have any sign.
  FLASH_DEVICE void reset(float scale_log2) {
    scale_log2_ = scale_log2 == 0.f ? 0x1p-126f : scale_log2;  // which keeps a mask's -inf
    pivot_[0] = pivot_[1] = -CUDART_INF_F;
    gain_[0] = gain_[1] = kMostGain;
    row_sum_[0] = row_sum_[1] = 0.f;
    blocks_ = 0;
    first_bet_ = kFirstBet;
  }

  // Begins a block, before its scores are needed. It brings the gains up to the row sums if those
  // may have doubled, or the pivots may have moved.
  FLASH_DEVICE void open_block() {
    correction_[0] = correction_[1] = 1.f;
    if (kBets && (blocks_ <= first_bet_ || (blocks_ & (blocks_ - 1)) == 0)) renew_gains();
  }

  FLASH_DEVICE bool bets() const { return blocks_ >= first_bet_; }

  // Weighs a block without a mask by the pivots at hand. If it returns false, in all lanes, the
  // block needs follow() instead.
  FLASH_DEVICE bool speculate(const Scores& scores, Weights& weights) {
    return bets() && speculate(scores, weights, [](int, auto) {});
  }

  // The same, but it always takes the exponentials, for the sake of what comes between them.
  template <class Between>
  FLASH_DEVICE bool speculate(const Scores& scores, Weights& weights, Between between) {
    const float offsets[2] = {offset_of(0), offset_of(1)};
    const auto [sums] = weigh(scores, offsets, weights, between);
    const float largest = fmaxf(fmaxf(sums[0][0], sums[0][1]), fmaxf(sums[1][0], sums[1][1]));
    if (__any_sync(kAllLanes, largest > kLargestSum) || !bets()) return false;
    count(sums);
    return true;
  }

  // Brings the pivots up to a block, and weighs it. It first calls mask(), once larger scores mean
  // larger logits.
  template <class Mask>
  FLASH_DEVICE void follow(Scores& scores, Weights& weights, Mask mask) {
    const bool is_reversed = scale_log2_ < 0.f;
    if (uniform(is_reversed)) scores.each([](float& score, Slot) { score = -score; });
    mask();
    const auto [lane_max] = lane_maxima(scores);
    float base[2], offsets[2];
    bool outgrows = false;  // the room that a bet had, or would have had
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float pivot = fmaxf(pivot_[half], quad_max(lane_max[half]));
      base[half] = pivot == -CUDART_INF_F ? 0.f : pivot;
      // Of the new pivot's weight, in the units so far.
      const float exponent = fmaf(base[half] - pivot_[half], scale(), gain_[half]);
      outgrows |= exponent > kMostGain;
      pivot_[half] = pivot;
      gain_[half] = kBets ? fminf(ceilf(exponent), kMostGain) : kMostGain;
      correction_[half] *= ptx::exp2(gain_[half] - exponent);
      offsets[half] = offset_of(half);
    }
    // A row without a key counts as large too.
    const float largest = fmaxf(fabsf(pivot_[0]), fabsf(pivot_[1])) * scale();
    if (__any_sync(kAllLanes, largest > kLargeLogit * kLog2e || is_reversed)) {
      scores.each([&](float& score, Slot at) { score -= base[at.half]; });
      offsets[0] = gain_[0];
      offsets[1] = gain_[1];
      first_bet_ = greater(first_bet_, blocks_ + 2);
    }
    count(weigh(scores, offsets, weights, [](int, auto) {}).values);
    // A row's records come ever more seldom.
    first_bet_ = greater(first_bet_, blocks_ + (__any_sync(kAllLanes, outgrows) ? blocks_ / 2 : 0));
  }

  // What turns sums over the earlier blocks into the units of the last one's weights.
  FLASH_DEVICE float correction(int half) const { return correction_[half]; }

  // What turns sums in those units into the units of sums().
  FLASH_DEVICE float unit(int half) const { return ptx::exp2(-gain_[half]); }

  // As OnlineSoftmax's, but this one knows its scale.
  FLASH_DEVICE RowSums sums(int half, float) const {
    return {rounded_logit(pivot_[half], scale() * kLn2), quad_sum(row_sum_[half]) * unit(half)};
  }

 private:
  // In base 2. The gain falls by one each time that the row's sum doubles beyond kLeastMass pivots.
  static constexpr float kMostGain = 8.f, kLeastGain = 4.f, kLeastMass = 2.f;
  // Of a part of a lane's row, and so also of one weight. A part of equal scores stays below it.
  static constexpr float kLargestSum = 272.f;
  static constexpr int kPartColumns = 64, kWords = kColumns / 8;
  static_assert(kColumns == 2 * kPartColumns);
  static constexpr int kFirstBet = 2;  // before which the sums are too small for a bet to be won

  struct PartSums {
    float values[2][2];  // (half, part)
  };

  FLASH_DEVICE float scale() const { return fabsf(scale_log2_); }
  FLASH_DEVICE float offset_of(int half) const { return fmaf(-pivot_[half], scale(), gain_[half]); }

  FLASH_DEVICE void renew_gains() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mass = ptx::log2(quad_sum(row_sum_[half])) - gain_[half];
      const float gain = fmaxf(fminf(ceilf(kMostGain + kLeastMass - mass), kMostGain), kLeastGain);
      correction_[half] = ptx::exp2(gain - gain_[half]);
      gain_[half] = gain;
    }
  }

  // Of each 16 keys a lane holds 2t, 2t + 1, 2t + 8 and 2t + 9, where wgmma expects 4t to 4t + 3.
  // They stay where they are, since transpose.cuh puts V's keys in the same order.
  //
  // A word of weights is scaled, raised and rounded in three turns. between(word, pin) follows its
  // raising, and calls pin() if what it does must stay there.
  template <class Between>
  FLASH_DEVICE PartSums weigh(const Scores& scores, const float (&offsets)[2], Weights& weights,
                              Between between) const {
    PartSums sums{{{-0.f, -0.f}, {-0.f, -0.f}}};  // so that the first additions fold away
    float fours[kWords][4];
    const auto scale_word = [&](int word) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float score = scores.values[word / 2 * 8 + word % 2 * 2 + i / 2 * 4 + i % 2];
        fours[word][i] = fmaf(score, scale(), offsets[word % 2]);
      }
    };
    const auto round_word = [&](int word) {
      const auto& four = fours[word];
#pragma unroll
      for (const float weight : four) sums.values[word % 2][word * 8 / kPartColumns] += weight;
      weights.words[word] = narrow_pair(four[0], four[1]) | narrow_pair(four[2], four[3]) << 16;
    };
    scale_word(0);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (float& value : fours[word]) value = ptx::exp2(value);
      if (word + 1 < kWords) scale_word(word + 1);
      if (word > 0) round_word(word - 1);
      between(word, [&] {
        ptx::pin(fours[word]);
        ptx::pin(fours[word + 1]);
        ptx::pin(sums.values[0]);
        ptx::pin(sums.values[1]);
        ptx::pin(reinterpret_cast<uint32_t (&)[1]>(weights.words[word - 1]));
      });
    }
    round_word(kWords - 1);
    ptx::pin(weights.words);  // so that the rounding interleaves with the exponentials
    return sums;
  }

  FLASH_DEVICE void count(const float (&sums)[2][2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_sum_[half] = fmaf(row_sum_[half], correction_[half], sums[half][0] + sums[half][1]);
    }
    ++blocks_;
  }

  float scale_log2_;
  float pivot_[2], gain_[2], correction_[2];
  float row_sum_[2];  // of this lane's weights, before they are rounded
  int blocks_, first_bet_;
};

}  // namespace flash::sm90
