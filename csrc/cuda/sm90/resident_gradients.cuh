// Writes a warp's rows of the resident tensors' gradients at the end of a tile.
#pragma once

#include "cuda/sm90/shared_tile.cuh"
#include "cuda/store_gradient.cuh"

namespace flash::sm90 {

// By TMA if `staging`, an array of panels or Absent, has room from kFirstPanel on.
template <class V, int kFirstPanel, int kChannels, class Staging>
FLASH_DEVICE void store_resident_gradient(Fragment<kChannels>& sum, float factor,
                                          const GradientMap& to, int channels,
                                          const BackwardParams& params, const Work& work,
                                          int warp_row, Staging& staging) {
  using Element = typename V::Element;
  if (work.tile.poisoned) factor = CUDART_NAN_F;
  sum.each([&](float& value, Slot) { value *= factor; });
  float* const partial_sums = V::kKeysResident ? to.partial_sums : nullptr;
  if constexpr (kFirstPanel + WarpTile<kChannels>::kPanels <= std::extent_v<Staging>) {
    if (!partial_sums) {
      return send_rows<Element>(sum, reinterpret_cast<WarpTile<kChannels>&>(staging[kFirstPanel]),
                                to.rounded, stored_rows(work.tile, work.unit, warp_row));
    }
  }
  store_gradient<Element>(sum, {to.rounded.tensor, partial_sums}, params.problem, params.schedule,
                          work, warp_row, 0, channels);
}

// dQ, or dK and dV.
template <class V, class Staging>
FLASH_DEVICE void store_resident_gradients(Fragment<V::kHeadDim>& score_sum,
                                           Fragment<V::kValueDim>& value_sum,
                                           const BackwardParams& params, const Work& work,
                                           int warp_row, Staging& staging) {
  const Problem& problem = params.problem;
  constexpr int kValuePanels = V::kKeysResident ? WarpTile<V::kValueDim>::kPanels : 0;
  store_resident_gradient<V, kValuePanels>(score_sum, problem.scale, params.resident_gradient[0],
                                           problem.head_dim, params, work, warp_row, staging);
  if constexpr (V::kKeysResident) {
    store_resident_gradient<V, 0>(value_sum, problem.keep_scale, params.resident_gradient[1],
                                  problem.value_dim, params, work, warp_row, staging);
  }
  __syncwarp();
}

}  // namespace flash::sm90
