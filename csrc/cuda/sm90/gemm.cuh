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
// `right`. No one wgmma is wider than kWidest.
template <int kWidest = 256, int kDepth, int kColumns, class Right>
FLASH_DEVICE void start_accumulating(Fragment<kColumns>& sum, PackedFragment<kDepth>& left,
                                     Right right, bool fresh) {
  constexpr int kWidth = lesser(kColumns, kWidest);
  static_assert(kColumns % kWidth == 0);
  ptx::pin(sum.values);
  ptx::pin(left.words);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kWidth) {
      ptx::Wgmma<typename Right::Element, kWidth>::template add_from_registers<Right::kTransposed>(
          reinterpret_cast<float (&)[kWidth / 2]>(sum.values[first / 2]), left.words + 4 * step,
          right.from(first).descriptor(step), step > 0 || !fresh);
    }
  }
  ptx::wgmma_commit();
}

// The same in FP8, with `left` in registers or in shared memory.
template <int kDepth, int kColumns, class Left, class Right>
FLASH_DEVICE void start_fp8_gemm(Fragment<kColumns>& sum, const Left& left, Right right,
                                 bool fresh) {
  static_assert(!Right::kTransposed);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 32; ++step) {
    const auto add = [&](auto operand) {
      ptx::Wgmma<Float8, kColumns>::add(sum.values, operand, right.descriptor(step),
                                        step > 0 || !fresh);
    };
    if constexpr (std::is_same_v<Left, PackedFragment<kDepth, Float8>>) {
      add(left.words + 4 * step);
    } else {
      add(left.descriptor(step));
    }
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
