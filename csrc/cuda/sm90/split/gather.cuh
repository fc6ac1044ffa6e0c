// Copies rows from anywhere into a SharedTile, with cp.async.
#pragma once

#include <bit>

#include "cuda/common/unaligned.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

inline constexpr int64_t kNoRow = -1;

struct RowSource {
  const void* data;
  int channels, alignment;
};

// Fills up to 32 rows of `tile`, from `first_row`. Each lane names one, by its offset in elements
// or as kNoRow for zeros. Eight lanes copy one line of a panel.
template <bool kUnaligned, class Element, int kRows, int kColumns>
FLASH_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                              RowSource source, int64_t own_offset) {
  constexpr int kPanels = SharedTile<Element, kRows, kColumns>::kPanels,
                kElementBytes = sizeof(Element);
  const int chunk = lane() % 8, first_owner = lane() / 8;
  const int bytes = source.channels * kElementBytes - chunk * kChunkBytes;
  const char* const base = static_cast<const char*>(source.data) + chunk * kChunkBytes;
  const uint32_t first = tile.chunk_address(first_row + first_owner, chunk * tile.kChunkColumns);
  const auto destination = [&](int pass, int panel) {
    return (first ^ pass % 2 * 4 * kChunkBytes) + 4 * pass * kSwizzleBytes +
           panel * tile.kPanelBytes;
  };
  const int passes = kRows % 32 && first_row + 32 > kRows ? kRows % 32 / 4 : 8;

  // Within 64 GB, a row's place takes one shuffle, and all of them can be under way at once.
  constexpr uint32_t kNoChunk = ~0u;
  constexpr int kChunkShift = std::countr_zero<unsigned>(kChunkBytes / kElementBytes);
  const int64_t own_chunk = own_offset >> kChunkShift;
  const bool is_aligned = !kUnaligned || source.alignment == kChunkBytes;
  if (is_aligned && __all_sync(kAllLanes, own_chunk < int64_t{kNoChunk})) {
    uint32_t chunks[8];
#pragma unroll
    for (int pass = 0; pass < 8; ++pass)
      chunks[pass] = __shfl_sync(kAllLanes, uint32_t(own_chunk), 4 * pass + first_owner);
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) {
      if (pass == kRows % 32 / 4 && pass == passes) break;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_16_or_zero(destination(pass, panel),
                             base + uint64_t{chunks[pass]} * kChunkBytes + panel * kSwizzleBytes,
                             chunks[pass] != kNoChunk && bytes > panel * kSwizzleBytes);
      }
    }
    return;
  }
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const int64_t offset = __shfl_sync(kAllLanes, own_offset, 4 * pass + first_owner);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const char* const from = base + offset * kElementBytes + panel * kSwizzleBytes;
      const int left = offset == kNoRow ? 0 : bytes - panel * kSwizzleBytes;
      if (is_aligned) {
        ptx::copy_16_or_zero(destination(pass, panel), from, left > 0);
      } else {
        copy_unaligned_chunk(destination(pass, panel), from, left, source.alignment);
      }
    }
  }
  if (!is_aligned) ptx::publish_to_async_proxy();
}

// Completes the barrier's phase once the warp's gathered rows have landed.
FLASH_DEVICE void arrive_after_gathering(ptx::Barrier& landed) {
  landed.expect_copies();
  arrive_as_warp(landed);
}

}  // namespace flash::sm90
