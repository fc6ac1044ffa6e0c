// A decode kernel's compile-time configuration.
#pragma once

#include <bit>

#include "cuda/common/config.cuh"
#include "cuda/decode/plan.h"

namespace flash::cuda::decode {

// The loader fills narrower heads with zeros.
template <class Row>
struct KernelConfig : RowConfig<Row> {
  static constexpr int kKeyBytes = Row::kRow.head_dim * bytes_of(Row::kRow.types.kv);
  static constexpr int kValueBytes = Row::kRow.value_dim * bytes_of(Row::kRow.types.kv);
  static_assert((kKeyBytes % kLineBytes == 0 && kValueBytes % kLineBytes == 0) ||
                (2 * kKeyBytes == kLineBytes && 2 * kValueBytes == kLineBytes));

  // Whether it takes a bias, segment IDs and a tree.
  static constexpr bool kMasked = Row::kRow.features.has(Feature::kBias);

  // A stage holds a block's keys, and then its values. A thread looks up at most one key.
  static constexpr int kStageBytes = lesser(kLargestStage, (kKeyBytes + kValueBytes) * kThreads);
  static constexpr int kStages = kSharedBytes / kStageBytes;
  static constexpr int kBlockKeys =
      std::bit_floor<unsigned>(kStageBytes / (kKeyBytes + kValueBytes));
  static constexpr int kValuesOffset = kBlockKeys * kKeyBytes;

  // A warp's step is one chain of dependent instructions, so it takes all of its share at once.
  static constexpr int kStepKeys =
      kMasked ? kMaskedStepKeys : greater(kBlockKeys / kWarps, kMaskedStepKeys);
};

}  // namespace flash::cuda::decode
