// What rounding took from an LSE that is too large to hold the logarithm of its sum.
#pragma once

#include "cuda/common/softmax.cuh"

namespace flash::cuda {

FLASH_DEVICE bool is_coarse(float lse) { return is_extreme(lse) && fabsf(lse) < CUDART_INF_F; }

// The rounded LSE is some logit plus log(sum), rounded. That gives the logit back without a search
// for the very bits that the forward had, and leaves an LSE that was merged over more keys as good
// as it was.
FLASH_DEVICE float residue_of(float lse, RowSums sums) {
  if (!is_coarse(lse) || !(sums.sum > 0.f)) return 0.f;
  const float log_sum = ptx::log2(sums.sum) * kLn2;
  return (lse - log_sum) - lse + log_sum;
}

}  // namespace flash::cuda
