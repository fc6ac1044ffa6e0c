// A step's score options and masks, for the kernels that work on whole blocks of scores.
#pragma once

#include "cuda/common/score_block.cuh"
#include "cuda/common/step.cuh"

namespace flash::cuda {

// The small values that a step's options need, worked out once and left in shared memory.
template <int kColumns, bool kKeysAreRows>
struct OptionValues {
  ColumnValues<uint32_t, kColumns> column_keys;
  DropoutStream row_stream;
  float alibi_slope;

  // By one warp.
  FLASH_DEVICE void prepare(const Problem& problem, const Tile& tile, Step step) {
    if (problem.alibi_slopes && lane() == 0) {
      alibi_slope = flash::alibi_slope(problem, tile.batch, step.head);
    }
    if (!problem.rng_state) return;
    // Lane 0 derives the rows' stream while lane 1 derives the columns'.
    const bool of_keys = (lane() == 0) == kKeysAreRows;
    const DropoutStream stream = dropout_stream(
        problem, of_keys ? DropoutAxis::kKeys : DropoutAxis::kQueries, tile.batch, step.head);
    if (lane() == 0) row_stream = stream;
    const DropoutStream column_stream{__shfl_sync(kAllLanes, stream.state, 1)};
    for (int i = lane(); i < kColumns; i += 32) {
      column_keys.values[i] = column_stream.key(step.column + i);
    }
  }
};

// The same as flash::remaining_scale(), less what a kernel's features rule out.
template <class Config>
FLASH_DEVICE float remaining_scale(const Problem& problem) {
  if constexpr (Config::kGeneral) return flash::remaining_scale(problem);
  return Config::kSoleSoftcap ? problem.softcap : problem.scale;
}

// For rows of one head. `distance` is that of the lane's first element.
template <int kColumns>
FLASH_DEVICE void subtract_heads_alibi(Fragment<kColumns>& logits, float slope, float distance) {
  subtract_alibi(
      logits, [&](Slot) { return slope; },
      [&](Slot at) { return distance + (at.column - 8 * at.half); });
}

// Applies what comes before the bias, and returns the scale that adding the bias must apply.
template <int kColumns, bool kKeysAreRows, class Block, class OnTanh>
FLASH_DEVICE float cap_and_add_alibi(Fragment<kColumns>& scores, const Block& block,
                                     const Problem& problem,
                                     const OptionValues<kColumns, kKeysAreRows>& options,
                                     OnTanh on_tanh) {
  const auto add_alibi = [&](float per_logit) {
    if constexpr (Block::kPacksHeads) {
      const RowValues<float> slopes{
          {block.alibi_slope(0) * per_logit, block.alibi_slope(1) * per_logit}};
      const RowValues<float> distances{{block.alibi_distance(0), block.alibi_distance(1)}};
      subtract_alibi(
          scores, [&](Slot at) { return slopes[at]; },
          [&](Slot at) { return distances[at] + at.column; });
    } else {
      subtract_heads_alibi(scores, options.alibi_slope * per_logit, block.alibi_distance(0));
    }
  };
  return apply_leading_options<FastTanh>(scores, problem, on_tanh, add_alibi);
}

template <class Config>
FLASH_DEVICE bool is_masked(Step step) {
  return step.has(kCrossesBand | kMixesSegments | (Config::kCells ? kCrossesCells : 0));
}

template <class Config>
FLASH_DEVICE MaskSources sources_of(const Problem& problem, Step step) {
  return {.chunks = Config::kChunks,
          .segments = Config::kSegments && step.has(kMixesSegments),
          .cells = Config::kCells && step.has(kCrossesCells),
          .tree = Config::kTrees && problem.tree_mask};
}

template <class Config, class Block>
FLASH_DEVICE void mask_scores(typename Block::Scores& scores, const Block& block,
                              const Problem& problem, Step step) {
  if (is_masked<Config>(step)) block.mask(scores, sources_of<Config>(problem, step));
}

// The same in two halves, of which the first can wait for memory while a GEMM makes the scores.
template <class Config>
class EarlyMask {
 public:
  static constexpr bool kExists = Config::kCells && !Config::kGeneral;

  template <class Block>
  FLASH_DEVICE EarlyMask(const Block& block, const Problem& problem, Step step) {
    if (kExists && is_masked<Config>(step))
      visible_ = block.find_visible(sources_of<Config>(problem, step));
  }

  FLASH_DEVICE void apply(Fragment<Config::kColumns>& scores, Step step) const {
    if (!is_masked<Config>(step)) return;
    if constexpr (Config::kCells) visible_.spoil(scores);
    visible_.apply(scores);
  }

 private:
  LaneMask<Config::kColumns> visible_{0};
};

}  // namespace flash::cuda
