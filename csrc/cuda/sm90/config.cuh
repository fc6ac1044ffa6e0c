// A kernel's compile-time configuration.
#pragma once

#include "cuda/common/config.cuh"
#include "cuda/common/fragment.cuh"
#include "cuda/host/head_packing.h"
#include "cuda/sm90/params.h"

namespace flash::sm90 {

template <class Row>
struct KernelConfig : RowConfig<Row> {
  static constexpr Tiling kTiling = tiling_of(Row::kRow);
  static constexpr int kRows = kTiling.tile_rows(), kColumns = kTiling.block_columns;
  static constexpr int kStages = kTiling.stages, kResidentStages = kTiling.resident_stages;
  static constexpr int kValueStages = kTiling.value_stages ? kTiling.value_stages : kStages;
  static constexpr bool kSinglePass = Row::kRow.pass == Pass::kAllGradients;
  // Whether runs of full blocks get a loop of their own.
  static constexpr bool kFastLoop = kTiling.speculates && !Row::kRow.is_general();
  // A softcap comes between the GEMM and the LSE.
  static constexpr bool kFoldsDelta = kTiling.folds_statistics,
                        kFoldsLse = kFoldsDelta && !RowConfig<Row>::kSoleSoftcap;
  // Whether several thread blocks may share a tile; see Schedule::ways.
  static constexpr bool kTakesParts = RowConfig<Row>::kKeysResident || kTiling.quartered;
  // And whether it takes Schedule::long_tiles.
  static constexpr bool kTakesPieces = RowConfig<Row>::kKeysResident && RowConfig<Row>::kCells;
  static constexpr bool kPacksHeads = packs_heads(Row::kRow);
  static constexpr int kConsumers = kTiling.consumers, kConsumerWarps = 4 * kConsumers;

  template <class Storage, class Params>
  static Kernel describe(void (*function)(Params)) {
    static_assert(sizeof(Storage) <= 227 * 1024, "the tiling does not fit in shared memory");
    return {Row::kRow,
            {.function = reinterpret_cast<const void*>(function),
             .tile_rows = kRows,
             .block_columns = kColumns,
             .threads = kTiling.threads(),
             .shared_bytes = sizeof(Storage)}};
  }
};

// Stands in for a buffer that a variant does not have. Not an empty [[no_unique_address]] struct:
// nvcc 13.0 gives that a byte in device code, and so overruns the size that the host has reserved.
using Absent = char[0];

template <bool kPresent, class T>
using Optional = std::conditional_t<kPresent, T, Absent>;

}  // namespace flash::sm90
