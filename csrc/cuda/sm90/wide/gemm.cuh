// The wide forward's GEMMs. Each adds to what it finds, since a head comes in parts.
#pragma once

#include "cuda/sm90/gemm.cuh"

namespace flash::sm90 {

// The address of a cluster's second member has its rank in bits that a descriptor uses otherwise.
template <class Operand>
FLASH_DEVICE Operand without_rank(Operand operand) {
  return {operand.address & 0xFFFFFF};
}

// Starts sum += left * right', both from shared memory, as one wgmma group.
template <int kDepth, int kColumns, class Left, class Right>
FLASH_DEVICE void start_adding(Fragment<kColumns>& sum, Left left, Right right) {
  continue_gemm<kDepth>(sum, without_rank(left), without_rank(right));
}

// start_accumulating() for a sum that earlier groups may still be adding to, and so is not pinned.
template <int kDepth, int kColumns, class Right>
FLASH_DEVICE void start_adding(Fragment<kColumns>& sum, const PackedFragment<kDepth>& left,
                               Right right, bool fresh) {
  using Wgmma = ptx::Wgmma<typename Right::Element, kColumns>;
  right = without_rank(right);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma::template add_from_registers<Right::kTransposed>(
        sum.values, left.words + 4 * step, right.descriptor(step), step > 0 || !fresh);
  }
  ptx::wgmma_commit();
}

}  // namespace flash::sm90
