// The bias, segment IDs and tree of a warp's 16 rows.
#pragma once

#include "cuda/common/score_rules.cuh"
#include "cuda/decode/rows.cuh"

namespace flash::cuda::decode {

// A load waits behind the copies that are under way, so a step's values are fetched a step early.
class StepMasks {
 public:
  using Scores = Fragment<kMaskedStepKeys>;

  // `rows` are the lane's two, and must exist.
  FLASH_DEVICE void begin(const Problem& problem, int sequence, const QueryRow (&rows)[2]) {
    const ScoreTensor& bias = problem.bias;
    sequence_ = sequence;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [token, head] = rows[half];
      tokens_[half] = token;
      bias_rows_[half] =
          sequence * bias.batch_stride + head * bias.head_stride + token * bias.query_stride;
      const int64_t* ids = problem.queries.segment_ids;
      query_ids_[half] = ids ? ids[int64_t{sequence} * problem.queries.rows + token] : 0;
    }
  }

  FLASH_DEVICE void fetch_bias(const Problem& problem, int lane_key) {
    if (!problem.bias.data) return;
    Scores{}.each([&](float, Slot at) {
      const int64_t column = key_at(problem, lane_key, at) * problem.bias.key_stride;
      bias_[at.index] = load_bias_bits(problem.bias, bias_rows_[at.half] + column);
    });
  }

  FLASH_DEVICE void fetch_ids(const Problem& problem, int lane_key) {
    if (!problem.keys.segment_ids) return;
    const int64_t* ids = problem.keys.segment_ids + int64_t{sequence_} * problem.keys.rows;
    Scores{}.each([&](float, Slot at) {
      if (at.half == 0) key_ids_[key_index(at)] = ids[key_at(problem, lane_key, at)];
    });
  }

  // Gives the scale that is still to be applied.
  FLASH_DEVICE float add_bias(const Problem& problem, Scores& scores, float scale) const {
    if (!problem.bias.data) return scale;
    scores.each([&](float& score, Slot at) {
      score = fmaf(score, scale, bias_from_bits(problem.bias.dtype, bias_[at.index]));
    });
    return 1.f;
  }

  FLASH_DEVICE void hide(const Problem& problem, Scores& logits, LaneMask<kMaskedStepKeys>& mask,
                         int key_length) const {
    if (problem.tree_mask) mask.hide_by_tree(problem, sequence_, tokens_, key_length);
    if (!problem.keys.segment_ids) return;
    logits.each([&](float& logit, Slot at) {
      if (key_ids_[key_index(at)] != query_ids_[at.half]) logit = -CUDART_INF_F;
    });
  }

 private:
  // Past the last key, that one's values are read.
  static FLASH_DEVICE int key_at(const Problem& problem, int lane_key, Slot at) {
    return lesser(lane_key + at.column, problem.keys.rows - 1);
  }
  static FLASH_DEVICE int key_index(Slot at) { return at.column / 8 * 2 + at.column % 2; }

  int sequence_, tokens_[2];
  int64_t bias_rows_[2], query_ids_[2];
  uint32_t bias_[Scores::kSize];
  int64_t key_ids_[Scores::kSize / 2];
};

}  // namespace flash::cuda::decode
