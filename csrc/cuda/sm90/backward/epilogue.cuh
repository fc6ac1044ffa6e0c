// The backward's epilogue writes a warp's rows of the resident tensors' gradients at the end of a
// tile.
#pragma once

#include "cuda/common/store_gradient.cuh"
#include "cuda/sm90/backward/inputs.cuh"
#include "cuda/sm90/epilogue.cuh"

namespace flash::sm90 {

// By TMA if `staging`, an array of panels or Absent, has room from kFirstPanel on. Only a
// `sum` that is not staged may have a `first_channel`.
template <class Config, int kFirstPanel, int kChannels, class Staging>
FLASH_DEVICE void store_resident_gradient(Fragment<kChannels>& sum, float factor,
                                          const GradientMap& to, int channels,
                                          const BackwardParams& params,
                                          const BackwardInputs<Config>& inputs, int warp_row,
                                          Staging& staging, int first_channel = 0) {
  using Element = typename Config::Operand;
  const Work& work = inputs.work();
  if (work.tile.poisoned) factor = CUDART_NAN_F;
  sum.each([&](float& value, Slot) { value *= factor; });
  const int piece = inputs.piece();
  float* const partial_sums = piece >= 0            ? to.piece_sums
                              : Config::kTakesParts ? to.partial_sums
                                                    : nullptr;
  if constexpr (kFirstPanel + WarpTile<Element, kChannels>::kPanels <= std::extent_v<Staging>) {
    if (!partial_sums) {
      return send_rows(sum, reinterpret_cast<WarpTile<Element, kChannels>&>(staging[kFirstPanel]),
                       to.rounded, stored_rows(work.tile, work.unit, warp_row));
    }
  }
  // The pieces' sums are laid out as the partial sums of one sequence, with a tile for each piece.
  Work place = work;
  if (piece >= 0)
    place.tile.batch = 0, place.tile.row_start = piece * Config::kRows - work.tile.row;
  store_gradient<Element, Config::kKeysResident>(sum, {to.rounded.tensor, partial_sums},
                                                 params.problem, params.schedule, place, warp_row,
                                                 first_channel, channels);
}

// dQ, or dK and dV.
template <class Config, class Staging>
FLASH_DEVICE void store_resident_gradients(Fragment<Config::kHeadDim>& score_sum,
                                           Fragment<Config::kValueDim>& value_sum,
                                           const BackwardParams& params,
                                           const BackwardInputs<Config>& inputs, int warp_row,
                                           Staging& staging) {
  const Problem& problem = params.problem;
  constexpr int kValuePanels =
      Config::kKeysResident ? WarpTile<typename Config::KeyValue, Config::kValueDim>::kPanels : 0;
  store_resident_gradient<Config, kValuePanels>(score_sum, problem.scale,
                                                params.resident_gradient[0], problem.head_dim,
                                                params, inputs, warp_row, staging);
  if constexpr (Config::kKeysResident) {
    store_resident_gradient<Config, 0>(value_sum, problem.keep_scale, params.resident_gradient[1],
                                       problem.value_dim, params, inputs, warp_row, staging);
  }
  __syncwarp();
}

}  // namespace flash::sm90
