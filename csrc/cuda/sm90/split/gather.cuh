// Copies rows from anywhere into a SharedTile, with cp.async.
#pragma once

#include "cuda/common/unaligned.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

inline constexpr int kNoRow = -1;

struct RowSource {
  const void* data;
  int channels, alignment;
  bool is_compact;  // see SplitParams
};

// Fills up to 32 rows of `tile`, from `first_row`. Eight lanes copy their own eight rows, a line of
// a panel at a time. A lane's `place` is kNoRow for zeros. In a compact source it is else the row's
// offset in chunks, and in any other, offset_of(place) gives that in elements.
template <bool kUnaligned, class Element, int kRows, int kColumns, class OffsetOf>
FLASH_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                              RowSource source, int place, OffsetOf offset_of) {
  constexpr int kPanels = SharedTile<Element, kRows, kColumns>::kPanels;
  const int chunk = lane() % 8, group_row = first_row + lane() / 8 * 8;
  const bool has_rows = kRows % 32 == 0 || group_row < kRows;
  const int bytes = source.channels * sizeof(Element) - chunk * kChunkBytes;
  const char* const base = ptx::opaque(static_cast<const char*>(source.data) + chunk * kChunkBytes);
  const uint32_t first = ptx::opaque(tile.chunk_address(group_row, chunk * tile.kChunkColumns));
  const auto destination = [&](int row, int panel) {
    return (first ^ row * kChunkBytes) + row * kSwizzleBytes + panel * tile.kPanelBytes;
  };

  // Before the branch, or each shuffle would sink behind a copy and wait for it.
  int places[8];
#pragma unroll
  for (int row = 0; row < 8; ++row) places[row] = __shfl_sync(kAllLanes, place, row, 8);
  if (source.is_compact) {
    if (!has_rows) return;
    // A copy holds its address's registers for long. Left to itself, ptxas would use the same for
    // all.
    constexpr int kAddresses = 3;
    const char* from[8];
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const int earlier = row - kAddresses;
      const int step = ptx::opaque(earlier < 0 ? places[row] : places[row] - places[earlier]);
      from[row] = ptx::opaque((earlier < 0 ? base : from[earlier]) + int64_t{step} * kChunkBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_16_or_zero(destination(row, panel), from[row] + panel * kSwizzleBytes,
                             places[row] != kNoRow && bytes > panel * kSwizzleBytes);
      }
    }
    return;
  }

  const bool is_aligned = !kUnaligned || source.alignment == kChunkBytes;
  const int64_t own_offset = place == kNoRow ? kNoRow : offset_of(place);
#pragma unroll 1
  for (int row = 0; row < 8; ++row) {
    const int64_t offset = __shfl_sync(kAllLanes, own_offset, row, 8);
#pragma unroll
    for (int panel = 0; panel < kPanels && has_rows; ++panel) {
      const char* const from = base + offset * int{sizeof(Element)} + panel * kSwizzleBytes;
      const int left = offset == kNoRow ? 0 : bytes - panel * kSwizzleBytes;
      if (is_aligned) {
        ptx::copy_16_or_zero(destination(row, panel), from, left > 0);
      } else {
        copy_unaligned_chunk(destination(row, panel), from, left, source.alignment);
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
