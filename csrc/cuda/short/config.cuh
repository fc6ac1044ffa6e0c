// A kernel's compile-time configuration.
#pragma once

#include "cuda/common/config.cuh"
#include "cuda/host/kernel.h"
#include "cuda/short/params.h"
#include "cuda/sm80/gemm.cuh"

namespace flash::short_keys {

using namespace cuda;
using sm80::left_operand, sm80::right_operand, sm80::Over;

inline constexpr int kMostSharedBytes = 227 << 10;  // for a thread block, on any GPU

// A tile of scores is `kSide` square, and has a warp for each 16 of its rows.
template <class Row, int kSide>
struct KernelConfig : RowConfig<Row> {
  using Base = RowConfig<Row>;
  static constexpr int kRows = kSide, kKeys = kSide, kThreads = kRows / 16 * 32;

  // Q, K and V are all padded to this many channels.
  static constexpr int kDim = Base::kHeadDim;
  static_assert(Base::kValueDim == kDim);
  using HeadTile = sm80::SharedTile<typename Base::Operand, kSide, kDim>;

  // Where there is room for only two stages on a multiprocessor, two thread blocks have one each.
  static constexpr int kStages = Base::kBackward && kDim == 128 && kSide == 64 ? 1 : 2;
  static constexpr int kTableSlices = 32;

  // Scores, and in the backward dP, dK and dV. A bias and its gradient take as many as the scores.
  static constexpr int kAccumulators =
      Base::kBackward ? kDim + kKeys * (1 + Base::kGeneral) : kKeys / 2 * (1 + Base::kGeneral);

  // That share a multiprocessor of the largest GPU.
  template <class Storage>
  static constexpr int blocks() {
    constexpr int kOtherRegisters = Base::kGeneral ? 88 : 64;
    const int warps = 4 * greater(512 / (kAccumulators + kOtherRegisters), 2);
    return lesser(warps * 32 / kThreads, blocks_that_fit(sizeof(Storage), kMostSharedBytes));
  }
};

template <class Config, class Storage, class Params>
Kernel describe(void (*function)(Params)) {
  static_assert(Config::template blocks<Storage>() > 0, "the tile is too large");
  return {Config::kRow,
          {.function = reinterpret_cast<const void*>(function),
           .tile_rows = Config::kRows,
           .block_columns = Config::kKeys,
           .threads = Config::kThreads,
           .shared_bytes = sizeof(Storage),
           .blocks_per_multiprocessor = Config::template blocks<Storage>()}};
}

// The first of a warp's 16 rows in a tile.
FLASH_DEVICE int warp_row() { return threadIdx.x / 32 * 16; }

// The vote tells the compiler that the warp stays together.
FLASH_DEVICE bool warp_has_row_before(int end) { return __all_sync(kAllLanes, warp_row() < end); }

}  // namespace flash::short_keys
