// The arithmetic between a backward step's GEMMs: from S and dP to P and dS.
#pragma once

#include "cuda/sm90/backward/inputs.cuh"

namespace flash::sm90 {

// The queries' statistics in a pass over queries, under the names that ColumnStatistics has.
struct RowStatistics {
  RowValues<float> offset, delta, row_lse, residue;

  FLASH_DEVICE const RowValues<float>& lse() const { return row_lse; }
};

template <class Config>
class Differentiation {
  using Scores = Fragment<Config::kColumns>;
  static constexpr bool kFolded = Config::kTiling.folds_statistics;

 public:
  // `warp_row` counts within the tile.
  FLASH_DEVICE Differentiation(const BackwardParams& params, const BackwardStorage<Config>& shared,
                               const BackwardInputs<Config>& inputs, Step step, int warp_row)
      : params_(params),
        shared_(shared),
        block_(params.problem, inputs.work().tile, step.head, warp_row, step.column),
        step_(step),
        stage_(inputs.stage()),
        warp_row_(warp_row) {}

  // Awaits the last two GEMMs started, S and then dP, and turns them into P and dS. Calls
  // on_gemms_done() as soon as they have ended.
  template <class Statistics, class OnGemmsDone>
  FLASH_DEVICE void run(Scores& weights, Scores& gradients, const Statistics& statistics,
                        OnGemmsDone on_gemms_done) const {
    const auto finish_gradients = [&] {
      finish_gemms<0>(gradients);
      on_gemms_done();
      subtract_delta(gradients, statistics);
    };

    // The plain variant takes half its exponentials under dP, and the others between the
    // multiplications and roundings that follow. The general one waits, so that it can fold the
    // cap's derivative into dP rather than hold it in registers.
    constexpr int kEarly = Config::kGeneral ? Scores::kSize : Scores::kSize / 2;
    finish_gemms<1>(weights);
    if constexpr (Config::kGeneral) finish_gradients();
    weigh<kEarly>(weights, statistics, [&](Slot at, float slope) { gradients[at] *= slope; });
    if constexpr (!Config::kGeneral) finish_gradients();
    exponentiate<kEarly, Scores::kSize>(weights);
    multiply(gradients, weights);
    if constexpr (Config::kKeysResident) drop(weights);
  }

  // Turns S into P, but leaves the exponents from the lane's kCount-th on. With a softcap, it calls
  // on_cap(slot, derivative) unless dS is wanted for the bias.
  template <int kCount, class Statistics, class OnCap>
  FLASH_DEVICE void weigh(Scores& scores, const Statistics& statistics, OnCap on_cap) const {
    prepare_scores<Config>(scores, block_, params_, shared_, stage_, step_, warp_row_,
                           [&](Slot at, float t) {
                             if (!wants_logit_gradient()) on_cap(at, fmaf(-t, t, 1.f));
                           });
    // Each branch has its own exponentials, so that they interleave with what precedes them.
    if (step_.has(Step::kExtreme)) {
      const float scale = remaining_scale<Config>(params_.problem);
      scores.each([&](float& x, Slot at) {
        x = exact_exponent(x, scale, statistics.lse()[at], statistics.residue[at], kLog2e);
      });
      exponentiate<0, kCount>(scores);
    } else {
      scores.each([&](float& x, Slot at) {
        if constexpr (kFolded) {
          x *= scale_log2<Config>(params_);
        } else {
          x = fmaf(x, scale_log2<Config>(params_), statistics.offset[at]);
        }
      });
      exponentiate<0, kCount>(scores);
    }
  }

  template <class Statistics>
  FLASH_DEVICE void subtract_delta(Scores& gradients, const Statistics& statistics) const {
    if constexpr (!kFolded) {
      drop(gradients);
      const float keep_scale = Config::kGeneral ? params_.problem.keep_scale : 1.f;
      gradients.each([&](float& dp, Slot at) { dp = fmaf(dp, keep_scale, -statistics.delta[at]); });
    }
  }

  // The last step to dS.
  FLASH_DEVICE void multiply(Scores& gradients, const Scores& weights) const {
    gradients.each([&](float& gradient, Slot at) { gradient *= weights[at]; });
    if (wants_logit_gradient()) block_.add_to_bias_gradient(params_.dbias, gradients);
  }

  FLASH_DEVICE void drop(Scores& values) const {
    apply_dropout<Config>(values, block_, params_, shared_, stage_);
  }

 private:
  template <int kBegin, int kEnd>
  static FLASH_DEVICE void exponentiate(Scores& exponents) {
    exponents.each([](float& x, Slot at) {
      if (kBegin <= at.index && at.index < kEnd) x = ptx::exp2(x);
    });
    if constexpr (kBegin == 0) ptx::pin(exponents.values);
  }

  FLASH_DEVICE bool wants_logit_gradient() const {
    return Computes<Config>::kBiasGradient && params_.dbias.data;
  }

  const BackwardParams& params_;
  const BackwardStorage<Config>& shared_;
  const BlockOf<Config> block_;
  const Step step_;
  const int stage_, warp_row_;
};

}  // namespace flash::sm90
