// A kernel's compile-time configuration.
//
// Beyond 64 keys, mma.sync would take longer than memory. These kernels multiply by wgmma, and
// otherwise divide, load and store their work as those of csrc/cuda/short/ do.
#pragma once

#include "cuda/short/config.cuh"
#include "cuda/sm90/gemm.cuh"

namespace flash::medium_keys {

using namespace short_keys;

template <class Row, int kKeys_>
struct KernelConfig : RowConfig<Row> {
  using Base = RowConfig<Row>;
  static_assert(!Base::kRow.features.has_any(kScoreOptions) && Base::kValueDim == Base::kHeadDim);
  static constexpr int kKeys = kKeys_, kDim = Base::kHeadDim, kStages = 2;

  static constexpr int kRows = 64, kWarpgroups = Base::kBackward ? 2 : 1;
  static constexpr int kThreads = 128 * kWarpgroups;
  static constexpr int kTableSlices = Base::kBackward && kDim > 64 ? 8 : 32;

  using QueryTile = sm90::SharedTile<typename Base::Operand, kRows, kDim>;
  using KeyTile = sm90::SharedTile<typename Base::Operand, kKeys, kDim>;

  // That share a multiprocessor.
  template <class Storage>
  static constexpr int blocks() {
    constexpr int kRegisters = Base::kBackward ? 255 : kKeys / 2 + 64;
    return lesser(512 / kRegisters / kWarpgroups,
                  blocks_that_fit(sizeof(Storage), kMostSharedBytes));
  }
};

// The first of a warpgroup's 64 rows.
FLASH_DEVICE int warpgroup_row() { return uniform(threadIdx.x / 128 * 64); }

// Lets wgmma read all but this thread's latest `kPending` groups of copies, once a barrier follows.
template <int kPending>
FLASH_DEVICE void publish_copies() {
  ptx::commit_copies();
  ptx::wait_for_copies<kPending>();
  ptx::publish_to_async_proxy();
}

}  // namespace flash::medium_keys
