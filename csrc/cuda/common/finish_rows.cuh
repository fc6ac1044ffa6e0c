// The end of a forward tile's softmax.
#pragma once

#include "cuda/common/score_options.cuh"
#include "cuda/common/softmax.cuh"

namespace flash::cuda {

// Stores the LSE of the 16 rows from `warp_row` of a tile, and gives the factors that turn their
// accumulated output into the result.
template <class Config, class Softmax, class Params>
FLASH_DEVICE void finish_rows(const Softmax& softmax, const Params& params, const Work& work,
                              const int& warp_row, float (&normalisers)[2]) {
  const Problem& problem = params.problem;
  const auto [tile, head] = work;
  const float sink = sink_of(problem, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.row + warp_row + lane_row() + 8 * half;
    FinishedRow finished = finish_row(softmax.sums(half, remaining_scale<Config>(problem)), sink);
    if (row >= tile.row_length) finished = {0.f, -CUDART_INF_F};
    if (tile.poisoned) finished = {CUDART_NAN_F, CUDART_NAN_F};
    normalisers[half] = finished.normaliser * (Config::kGeneral ? problem.keep_scale : 1.f);
    if (params.lse && lane_column() == 0 && 0 <= row && row < tile.row_capacity) {
      params.lse[problem.statistic_index(tile.batch, head, tile.row_start + row)] = finished.lse;
    }
  }
}

}  // namespace flash::cuda
