// The softmax of rows that a warp holds whole.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/short/warp_rows.cuh"

namespace flash::short_keys {

// Turns scores into unnormalised weights, and gives the sums of the lane's own row.
template <int kColumns>
FLASH_DEVICE RowSums exponentiate(Fragment<kColumns>& scores, float scale) {
  const float scale_log2 = scale * kLog2e;
  RowValues<float> pivots = row_maxima(scores);
  const float own_max = rounded_logit(own(pivots), scale);
  for (float& pivot : pivots.values) pivot = pivot == -CUDART_INF_F ? 0.f : pivot;
  if (__any_sync(kAllLanes, is_extreme(own(pivots) * scale))) {
    scores.each([&](float& score, Slot at) { score -= pivots[at]; });
    pivots = {};
  }
  float sums[2] = {-0.f, -0.f};  // so that the first additions fold away
  scores.each([&](float& score, Slot at) {
    score = ptx::exp2(fmaf(score, scale_log2, -pivots[at] * scale_log2));
    sums[at.half] += score;
  });
  return {own_max, own_row_sum(sums)};
}

// Stores the LSE of the lane's own row, and gives the factor for its output.
template <class Config>
FLASH_DEVICE float finish_own_row(RowSums sums, const ForwardParams& params,
                                  const Task<Config>& task, const QueryRow& row) {
  FinishedRow finished = finish_row(sums, sink_of(params.problem, row.head));
  if (!row.is_used) finished = {0.f, -CUDART_INF_F};
  if (task.sequence().poisoned) finished = {CUDART_NAN_F, CUDART_NAN_F};
  if (params.lse && row.is_stored && writes_own_row()) params.lse[row.statistic] = finished.lse;
  return finished.normaliser;
}

}  // namespace flash::short_keys
