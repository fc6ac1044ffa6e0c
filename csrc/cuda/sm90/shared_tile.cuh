// Matrices in shared memory.
#pragma once

#include "cuda/ptx/matrix_copy.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/sm90/config.cuh"

namespace flash::sm90 {

// A wgmma operand in shared memory. The GEMM sums over its columns or, if transposed, its rows.
template <class Element_, int kPanelBytes, bool kTransposed_>
struct SharedOperand {
  using Element = Element_;
  static constexpr bool kTransposed = kTransposed_;
  static_assert(sizeof(Element) == 2 || !kTransposed, "wgmma transposes only 16-bit elements");
  uint32_t address;

  // For the result's columns from this one on. If transposed, it must begin a panel.
  FLASH_DEVICE SharedOperand from(int column) const {
    return {address + (kTransposed ? column / 64 * kPanelBytes : column * kSwizzleBytes)};
  }

  // The descriptor of the `step`th 32 bytes of the summed dimension. Its fields count 16 bytes.
  FLASH_DEVICE uint64_t descriptor(int step) const {
    constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32, kSwizzle128 = uint64_t{1} << 62;
    constexpr uint32_t kNextPanel = kPanelBytes / 16 << 16;
    const int offset = kTransposed ? step * 16 * 128 : step / 4 * kPanelBytes + step % 4 * 32;
    return kSwizzle128 | kEightRows | (address / 16 + (kNextPanel + offset / 16));
  }
};

// One head's rows from somewhere in a sequence to its end.
struct HeadRows {
  int batch, head;
  int end, count;

  template <class Element>
  FLASH_DEVICE ptx::Corner corner_in(const HeadMap& source) const {
    const uint64_t offset =
        int{sizeof(Element)} * source.tensor.offset(batch, end - source.rows, head);
    return {0, source.rows - count,
            int(offset % (uint64_t{1} << kCoarseOffsetShift) >> kFineOffsetShift),
            int(offset >> kCoarseOffsetShift)};
  }
};

// Stored as panels 128 bytes wide. Within a panel, a row's eight 16-byte chunks are permuted by the
// row's low three bits: TMA's and wgmma's 128-byte swizzle.
template <class Element, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every eight rows");
  static constexpr int kElementBytes = sizeof(Element);
  static constexpr int kPanelColumns = kSwizzleBytes / kElementBytes;
  static constexpr int kChunkColumns = kChunkBytes / kElementBytes;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kSwizzleBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  char bytes[kBytes];

  FLASH_DEVICE uint32_t address(int panel = 0) const {
    return ptx::shared_address(bytes) + panel * kPanelBytes;
  }

  // Of the chunk that begins at this column.
  static FLASH_DEVICE uint32_t chunk_offset(unsigned row, unsigned column) {
    return column / kPanelColumns * kPanelBytes + row * kSwizzleBytes +
           (column / kChunkColumns % 8 ^ row % 8) * kChunkBytes;
  }
  FLASH_DEVICE uint32_t chunk_address(unsigned row, unsigned column) const {
    return address() + chunk_offset(row, column);
  }
  FLASH_DEVICE uint4 chunk(unsigned row, unsigned column) const {
    return *reinterpret_cast<const uint4*>(bytes + chunk_offset(row, column));
  }

  FLASH_DEVICE SharedOperand<Element, kPanelBytes, false> rows(int first = 0) const {
    return {address() + first * kSwizzleBytes};
  }
  FLASH_DEVICE SharedOperand<Element, kPanelBytes, true> columns(int first = 0) const {
    return {address(first / kPanelColumns) + first % kPanelColumns * kElementBytes};
  }

  // A warp writes its 16 rows.
  FLASH_DEVICE void put(const PackedFragment<kColumns>& fragment, int first_row = 0) {
    static_assert(kElementBytes == 2, "stmatrix moves 16-bit elements");
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      ptx::store_matrices(chunk_address(first_row + lane() % 16, column + lane() / 16 * 8),
                          fragment.words + column / 4);
    }
  }

  // One thread calls this. Whatever lies outside the tensor map arrives as zeros.
  FLASH_DEVICE void load(const CUtensorMap& map, ptx::Corner at, ptx::Barrier& landed,
                         int first_row = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, at.x0 += kPanelColumns) {
      ptx::load_box(address(panel) + first_row * kSwizzleBytes, map, at, landed);
    }
  }

  FLASH_DEVICE void load(const HeadMap& source, HeadRows rows, ptx::Barrier& landed) {
    load(source.map, rows.corner_in<Element>(source), landed);
  }

  static FLASH_DEVICE void prefetch(const HeadMap& source, HeadRows rows, int first_column = 0) {
    ptx::Corner at = rows.corner_in<Element>(source);
    at.x0 = first_column;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, at.x0 += kPanelColumns) {
      ptx::prefetch_box_to_l2(source.map, at);
    }
  }
};

FLASH_DEVICE HeadRows resident_rows(const Tile& tile, int head) {
  return {tile.batch, head, tile.row_start + tile.row_length, tile.row_length - tile.row};
}

}  // namespace flash::sm90
