// The score options and masks of a warp's patch of a block.
#pragma once

#include "cuda/common/score_options.cuh"
#include "cuda/sm80/config.cuh"

namespace flash::sm80 {

template <class Config>
class PatchOptions {
  using Patches = ScorePatches<Config>;
  using Scores = Fragment<Patches::kWidth>;

 public:
  using Block = ScoreBlock<Patches::kWidth, Config::kKeysResident>;

  // In shared memory: one step's values, for each group of columns.
  struct Values {
    OptionValues<Patches::kWidth, Config::kKeysResident> groups[Patches::kAcross];

    // By the whole block. A barrier must follow.
    FLASH_DEVICE void prepare(const Problem& problem, const Tile& tile, Step step) {
      if (!Config::kGeneral || warp_index() >= Patches::kAcross) return;
      step.column += warp_index() * Patches::kWidth;
      groups[warp_index()].prepare(problem, tile, step);
    }
  };

  FLASH_DEVICE PatchOptions(const PassParams& params, const Tile& tile, Step step,
                            const Values& values)
      : params_(params),
        problem_(params.problem),
        tile_(tile),
        step_(step),
        values_(values.groups[Patches::group(warp_index())]) {}

  FLASH_DEVICE Block block(int fragment) const {
    const int warp = ptx::opaque(warp_index());
    return {problem_, tile_, step_.head, Patches::first_row(warp) + 16 * fragment,
            step_.column + Patches::first_column(warp)};
  }

  // Applies everything that comes before the softmax.
  template <class OnTanh>
  FLASH_DEVICE void apply(Scores& scores, int fragment, OnTanh on_tanh) const {
    if constexpr (Config::kGeneral) {
      const float scale = cap_and_add_alibi(scores, block(fragment), problem_, values_, on_tanh);
      if (problem_.bias.data) block(fragment).add_bias(scores, scale);
    }
    mask_scores<Config>(scores, block(fragment), problem_, step_);
  }

  FLASH_DEVICE void drop(Scores& values, int fragment) const {
    if (Config::kGeneral && problem_.rng_state) {
      block(fragment).drop(values, values_.row_stream, values_.column_keys);
    }
  }

  FLASH_DEVICE float scale() const {
    return Config::kGeneral ? params_.remaining_scale : problem_.scale;
  }

 private:
  const PassParams& params_;
  const Problem& problem_;
  const Tile& tile_;
  Step step_;
  const OptionValues<Patches::kWidth, Config::kKeysResident>& values_;
};

}  // namespace flash::sm80
