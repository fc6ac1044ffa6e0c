// The arithmetic between a backward step's GEMMs: from S and dP to P and dS.
#pragma once

#include "cuda/sm90/backward/inputs.cuh"

namespace flash::sm90 {

// The queries' statistics in a pass over queries, under the names that ColumnStatistics has.
struct RowStatistics {
  RowValues<float> offset, delta, row_lse, residue;

  FLASH_DEVICE const RowValues<float>& lse() const { return row_lse; }

  // For a pass that finds delta ready.
  FLASH_DEVICE void load(const BackwardParams& params, const Tile& tile, int head, int warp_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + warp_row + lane_row() + 8 * half;
      const bool exists = row < tile.row_length;
      const int64_t index = params.problem.statistic_index(tile.batch, head, tile.row_start + row);
      row_lse.values[half] = exists ? params.lse[index] : 0.f;
      residue.values[half] = exists ? params.residues[index] : 0.f;
      delta.values[half] = exists ? params.delta[index] : 0.f;
      offset.values[half] = exponent_offset(row_lse.values[half]);
    }
  }

  // Of the warp's LSEs.
  FLASH_DEVICE bool any_extreme() const {
    return __any_sync(kAllLanes, is_extreme(row_lse.values[0]) || is_extreme(row_lse.values[1]));
  }
};

template <class Config>
class Differentiation {
  using Scores = Fragment<Config::kColumns>;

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
    // multiplications and roundings that follow. One with a softcap waits, so that it can fold the
    // cap's derivative into dP rather than hold it in registers.
    constexpr bool kWaits = Config::kGeneral || Config::kSoleSoftcap;
    constexpr int kEarly = kWaits ? Scores::kSize : Scores::kSize / 2;
    const auto on_cap = [&](Slot at, float slope) { gradients[at] *= slope; };
    const SoleOption<Config> option(params_.problem, block_);
    finish_gemms<1>(weights);
    option.apply(weights);
    if constexpr (kWaits) finish_gradients();
    if constexpr (Config::kSoleSoftcap) {
      weights.each([&](float t, Slot at) { on_cap(at, cap_derivative(t)); });
    }
    weigh<kEarly>(weights, statistics, on_cap);
    if constexpr (!kWaits) finish_gradients();
    exponentiate<kEarly, Scores::kSize>(weights);
    multiply(gradients, weights);
    if constexpr (Config::kKeysResident) drop(weights);
  }

  // Turns S into P, but leaves the exponents from the lane's kCount-th on. With a softcap, it calls
  // on_cap(slot, derivative).
  template <int kCount, class Statistics, class OnCap>
  FLASH_DEVICE void weigh(Scores& scores, const Statistics& statistics, OnCap on_cap) const {
    prepare_scores<Config>(scores, block_, params_, shared_, stage_, step_, warp_row_,
                           [&](Slot at, float t) { on_cap(at, cap_derivative(t)); });
    // Each branch has its own exponentials, so that they interleave with what precedes them.
    if (step_.has(Step::kExtreme)) {
      const float scale = remaining_scale<Config>(params_.problem);
      scores.each([&](float& x, Slot at) {
        x = exact_exponent(x, scale, statistics.lse()[at], statistics.residue[at], kLog2e);
      });
      exponentiate<0, kCount>(scores);
    } else {
      scores.each([&](float& x, Slot at) {
        if constexpr (Config::kFoldsLse) {
          x *= params_.scale_log2;
        } else {
          x = fmaf(x, params_.scale_log2, statistics.offset[at]);
        }
      });
      exponentiate<0, kCount>(scores);
    }
  }

  template <class Statistics>
  FLASH_DEVICE void subtract_delta(Scores& gradients, const Statistics& statistics) const {
    if constexpr (!Config::kFoldsDelta) {
      drop(gradients);
      const float keep_scale = Config::kGeneral ? params_.problem.keep_scale : 1.f;
      gradients.each([&](float& dp, Slot at) { dp = fmaf(dp, keep_scale, -statistics.delta[at]); });
    }
  }

  // The last step to dS.
  FLASH_DEVICE void multiply(Scores& gradients, const Scores& weights) const {
    gradients.each([&](float& gradient, Slot at) { gradient *= weights[at]; });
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

  const BackwardParams& params_;
  const BackwardStorage<Config>& shared_;
  const BlockOf<Config> block_;
  const Step step_;
  const int stage_, warp_row_;
};

}  // namespace flash::sm90
