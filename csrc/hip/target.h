// The GPU that is being compiled for.
#pragma once

#include "hip/config.h"

namespace flash::hip {

#if defined(__gfx90a__)
inline constexpr Generation kGeneration = Generation::kCdna2;
#elif defined(__gfx942__)
inline constexpr Generation kGeneration = Generation::kCdna3;
#elif defined(__gfx950__)
inline constexpr Generation kGeneration = Generation::kCdna4;
#elif defined(__gfx1100__)
inline constexpr Generation kGeneration = Generation::kRdna3;
#elif defined(__gfx1201__)
inline constexpr Generation kGeneration = Generation::kRdna4;
#else
#error "there are no HIP kernels for this GPU"
#endif

inline constexpr bool kIsRdna = kGeneration >= Generation::kRdna3;

inline constexpr int kLanes = kIsRdna ? 32 : 64;
inline constexpr int kWaves = kThreads / kLanes;
inline constexpr int kLdsBytes = (kGeneration == Generation::kCdna4 ? 160 : 64) << 10;

inline constexpr bool kFlushesSubnormals = kGeneration == Generation::kCdna2;
inline constexpr bool kConvertsToBFloat16 = kGeneration == Generation::kCdna4;
inline constexpr bool kReadsTransposed = kGeneration == Generation::kCdna4;

// The sizes of a product between a tile in LDS and kItsBlocks blocks of rows in a wave.
template <DType kElement, int kWidth, int kItsBlocks, int kTileRows>
struct Shape {
  static constexpr DType kType = kElement;
  static constexpr int kDim = kWidth, kBlocks = kItsBlocks, kStreamedRows = kTileRows;
  static constexpr int kWaveRows = kBlocks * kBlock;
  // Whether rows are held in units of their own. bf16's subnormals are too small to matter.
  static constexpr bool kLifts = kFlushesSubnormals && kType == DType::kFloat16;
  static constexpr bool kShortOfRegisters = false;

  static_assert(bytes_of(kType) == sizeof(uint16_t), "tiles hold an element's bits as uint16_t");
  static_assert(kDim % kSpan == 0, "rows are stored a span at a time");
  static_assert(kStreamedRows % (kLanes / 2) == 0, "a product sums over that many rows");
};

// A kernel is plain or general. A plain one has a positive scale, and no score options, segments,
// chunks or Mask.
template <Pass kItsPass, DType kType, int kDim, bool kIsGeneral>
struct Config : Shape<kType, kDim, ceil_div(resident_rows(kItsPass, kDim), kWaves* kBlock),
                      tiling(kGeneration, kItsPass, kDim, kIsGeneral).streamed_rows> {
  static constexpr Pass kPass = kItsPass;
  static constexpr bool kGeneral = kIsGeneral;
  // The decode kernel is general, but for bias, dropout, segments and Masks. It alone has trees.
  static constexpr bool kHasEveryOption = kGeneral && kPass != Pass::kDecode;
  static constexpr bool kSinglePass = kPass == Pass::kAllGradients;
  static constexpr bool kKeysResident = keeps_keys_resident(kPass);
  static constexpr bool kShortOfRegisters =
      is_short_of_registers(kGeneration, kPass, kDim, kGeneral);
  static constexpr int kResidentRows = resident_rows(kPass, kDim);
  static constexpr int kWavesPerSimd = tiling(kGeneration, kPass, kDim, kGeneral).waves_per_simd;
};

}  // namespace flash::hip
