// Copies rows from anywhere into a SharedTile, with cp.async.
#pragma once

#include "cuda/common/unaligned.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

inline constexpr int kNoRow = -1;

struct RowSource {
  const void* data;
  int channels, alignment;
  bool is_compact;  // see SplitParams
  uint32_t chunks;  // see chunks_within()
};

// For each panel and each of a lane's eight rows, a bit: whether the lane's chunk holds channels.
template <class Element, int kRows, int kColumns>
FLASH_DEVICE uint32_t chunks_within(const SharedTile<Element, kRows, kColumns>& tile,
                                    int channels) {
  const int chunks = ceil_div<unsigned>(channels, tile.kChunkColumns), whole_panels = chunks / 8;
  uint32_t last_panel = 0;
#pragma unroll
  for (int row = 0; row < 8; ++row) last_panel |= ((lane() % 8 ^ row) < chunks % 8) << row;
  return (uint64_t{last_panel + 1} << 8 * whole_panels) - 1;
}

// Fills up to 32 rows of `tile`, from `first_row`. Eight lanes copy their own eight rows, a line of
// a panel at a time. A lane's `place` is kNoRow for zeros. In a compact source it is else the row's
// offset in chunks, and in any other, offset_of(place) gives that in elements.
template <class Config, class Element, int kRows, int kColumns, class OffsetOf>
FLASH_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                              RowSource source, int place, OffsetOf offset_of) {
  constexpr int kPanels = SharedTile<Element, kRows, kColumns>::kPanels;
  const int chunk = lane() % 8, group = lane() / 8 * 8;
  const bool has_rows = kRows % 32 == 0 || first_row + group < kRows;
  const int bytes = source.channels * sizeof(Element);
  const uint32_t first = tile.address() + (first_row + group) * kSwizzleBytes + chunk * kChunkBytes;
  // A lane keeps to one place in the rows, so the swizzle tells it which chunk to bring.
  const auto destination = [&](int row, int panel) {
    return first + row * kSwizzleBytes + panel * tile.kPanelBytes;
  };
  const auto bytes_left = [&](int row, int panel) {
    return bytes - panel * kSwizzleBytes - (chunk ^ row) * kChunkBytes;
  };
  const auto* const data = static_cast<const char*>(source.data);

  // A copy is slow to let go of its registers, so many addresses are made ready first. The branch
  // keeps ptxas from sinking them.
  constexpr int kTogether = Config::kTiling.producer_registers() >= 56 ? 8 : 4;
  const uint32_t present = __ballot_sync(kAllLanes, place != kNoRow) >> group & 0xFF;
#pragma unroll 1
  for (int first_of_some = 0; first_of_some < 8; first_of_some += kTogether) {
    const uint32_t wanted = ptx::opaque((present * 0x01010101 & source.chunks) >> first_of_some);
    const char* from[kTogether];
#pragma unroll
    for (int i = 0, row = first_of_some; i < kTogether; ++i, ++row) {
      const uint32_t offset = __shfl_sync(kAllLanes, place, row, 8) + (chunk ^ row);
      from[i] = ptx::opaque(ptx::advanced<kChunkBytes>(data, offset));
    }
    if (!source.is_compact) break;
#pragma unroll
    for (int i = 0, row = first_of_some; i < kTogether; ++i, ++row) {
#pragma unroll
      for (int panel = 0; panel < kPanels && has_rows; ++panel) {
        ptx::copy_16_or_zero(destination(row, panel), from[i] + panel * kSwizzleBytes,
                             wanted & 1u << (8 * panel + i));
      }
    }
  }
  if (source.is_compact) return;

  const bool is_aligned = !Config::kUnaligned || source.alignment == kChunkBytes;
  const int64_t own_offset = place == kNoRow ? kNoRow : offset_of(place);
#pragma unroll 1
  for (int row = 0; row < 8; ++row) {
    const int64_t offset = __shfl_sync(kAllLanes, own_offset, row, 8);
#pragma unroll
    for (int panel = 0; panel < kPanels && has_rows; ++panel) {
      const char* const from = data + offset * int{sizeof(Element)} + panel * kSwizzleBytes +
                               (chunk ^ row) * kChunkBytes;
      const int left = offset == kNoRow ? 0 : bytes_left(row, panel);
      if (is_aligned) {
        ptx::copy_16_or_zero(destination(row, panel), from, left > 0);
      } else {
        copy_unaligned_chunk<sizeof(Element)>(destination(row, panel), from, left,
                                              source.alignment);
      }
    }
  }
  if (!is_aligned) ptx::publish_to_async_proxy();
}

// The same in half the instructions, for rows that all exist, begin on a line and fill the tile.
template <class Element, int kRows, int kColumns>
FLASH_DEVICE void gather_lines(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                               const char* own_row) {
  const int chunk = lane() % 8, group = lane() / 8 * 8;
  const uint32_t first = tile.address() + (first_row + group) * kSwizzleBytes + chunk * kChunkBytes;
  const bool has_rows = kRows % 32 == 0 || first_row + group < kRows;
  const uint64_t own = reinterpret_cast<uint64_t>(own_row);
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    const uint64_t from = __shfl_sync(kAllLanes, own, row, 8) | unsigned(chunk ^ row) * kChunkBytes;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels && has_rows; ++panel) {
      ptx::copy_16_or_zero(first + row * kSwizzleBytes + panel * tile.kPanelBytes,
                           reinterpret_cast<const char*>(from) + panel * kSwizzleBytes, 1u);
    }
  }
}

// Completes the barrier's phase once the warp's gathered rows have landed.
FLASH_DEVICE void arrive_after_gathering(ptx::Barrier& landed) {
  landed.expect_copies();
  arrive_as_warp(landed);
}

}  // namespace flash::sm90
