// What a kernel's row of the table says, as compile-time facts. Each family adds its tiling.
#pragma once

#include "core/kernel_row.h"
#include "cuda/common/element.cuh"

namespace flash::cuda {

// `Row` is generated, and bears the kernel's name so that a profiler shows it.
template <class Row>
struct RowConfig {
  static constexpr KernelRow kRow = Row::kRow;

  static constexpr Pass kPass = kRow.pass;
  static constexpr bool kBackward = is_backward(kPass);
  static constexpr bool kKeysResident = keeps_keys_resident(kPass);
  static constexpr int kHeadDim = kRow.head_dim, kValueDim = kRow.value_dim;
  static constexpr bool kGeneral = kRow.is_general();
  static constexpr bool kSoleSoftcap = kRow.has_sole(Feature::kSoftcap);
  static constexpr bool kSoleAlibi = kRow.has_sole(Feature::kAlibiSlopes);
  static constexpr bool kSegments = kRow.features.has(Feature::kSegmentIds);
  static constexpr bool kChunks = kRow.features.has(Feature::kAttentionChunk);
  static constexpr bool kCells = kRow.features.has(Feature::kMask);
  static constexpr bool kPaged = kRow.features.has(Feature::kBlockTable);
  static constexpr bool kTrees = kRow.features.has(Feature::kTreeMask);
  static constexpr bool kPacksHeads = false;  // into whole tiles, unless a family says otherwise
  static constexpr bool kUnaligned = kRow.unaligned;

  using Query = ElementOf<kRow.types.q>;
  using KeyValue = ElementOf<kRow.types.kv>;
  using Output = ElementOf<kRow.types.out>;

  // Of every GEMM, so P and dS are rounded to it.
  using Operand = Query;
  // Whether K and V are e4m3 codes that the kernel widens to it.
  static constexpr bool kWidens = kRow.types.kv == DType::kFloat8 && kRow.types.q != kRow.types.kv;
  static_assert(kWidens || std::is_same_v<KeyValue, Operand>, "no loader converts K and V");
  static_assert(!kBackward || std::is_same_v<Output, Operand>, "no loader converts dO");
};

}  // namespace flash::cuda
