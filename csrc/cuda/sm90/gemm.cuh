// A warpgroup's GEMMs, which run asynchronously: each is started, and later finished.
#pragma once

#include "cuda/sm90/shared_tile.cuh"
#include "wgmma.cuh"

namespace flash::sm90 {

// Begins a wgmma group with result = left * right', summed over kDepth.
template <int kDepth, int kColumns, class Left, class Right>
FLASH_DEVICE void open_gemm(Fragment<kColumns>& result, Left left, Right right) {
  static_assert(std::is_same_v<typename Left::Element, typename Right::Element>);
  using Wgmma = ptx::Wgmma<typename Left::Element, kColumns>;
  // So many descriptors, once hoisted, would use up the uniform registers.
  if constexpr (kDepth > 128) left.address = ptx::opaque(left.address);
  ptx::wgmma_fence();
  Wgmma::template assign<Left::kTransposed, Right::kTransposed>(result.values, left.descriptor(0),
                                                                right.descriptor(0));
#pragma unroll
  for (int step = 1; step < kDepth / 16; ++step) {
    Wgmma::template add<Left::kTransposed, Right::kTransposed>(result.values, left.descriptor(step),
                                                               right.descriptor(step));
  }
}

// Starts that GEMM as a group of its own.
template <int kDepth, int kColumns, class Left, class Right>
FLASH_DEVICE void start_gemm(Fragment<kColumns>& result, Left left, Right right) {
  open_gemm<kDepth>(result, left, right);
  ptx::wgmma_commit();
}

// Starts result += left * right', as one wgmma group. The last one on `result` need not have ended.
template <int kDepth, int kColumns, class Left, class Right>
FLASH_DEVICE void continue_gemm(Fragment<kColumns>& result, Left left, Right right) {
  using Wgmma = ptx::Wgmma<typename Left::Element, kColumns>;
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma::template add<Left::kTransposed, Right::kTransposed>(result.values, left.descriptor(step),
                                                               right.descriptor(step));
  }
  ptx::wgmma_commit();
}

// Starts sum = (fresh ? 0 : sum) + left * right', as one wgmma group. `left` has the type of
// `right`.
template <int kDepth, int kColumns, class Right>
FLASH_DEVICE void start_accumulating(Fragment<kColumns>& sum, PackedFragment<kDepth>& left,
                                     Right right, bool fresh) {
  ptx::pin(sum.values);
  ptx::pin(left.words);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::Wgmma<typename Right::Element, kColumns>::template add_from_registers<Right::kTransposed>(
        sum.values, left.words + 4 * step, right.descriptor(step), step > 0 || !fresh);
  }
  ptx::wgmma_commit();
}

// Waits for all but the latest kStillRunning groups, after which `results` may be used.
template <int kStillRunning, class... Fragments>
FLASH_DEVICE void finish_gemms(Fragments&... results) {
  ptx::wgmma_wait<kStillRunning>();
  (ptx::pin(results.values), ...);
}

}  // namespace flash::sm90
