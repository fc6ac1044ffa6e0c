// A matrix in shared memory, and how it gets there.
#pragma once

#include "cuda/common/float8.cuh"
#include "cuda/common/fragment.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/memory.cuh"

namespace flash::sm80 {

using namespace cuda;

// Walks down a head's rows in global memory. A row that does not exist reads as zeros, wherever it
// would lie.
class StridedRows {
 public:
  // Rows count from `origin`, and the walk covers `rows`.
  FLASH_DEVICE StridedRows(const char* origin, int64_t row_bytes, Interval rows)
      : at_(origin), row_bytes_(row_bytes), first_(rows.begin), left_(rows.size()) {}

  FLASH_DEVICE void start(unsigned row, unsigned byte) {
    at_ += (first_ + row) * row_bytes_ + byte;
    left_ -= row;
  }
  FLASH_DEVICE void advance(int rows) {
    at_ += rows * row_bytes_;
    left_ -= rows;
  }

  FLASH_DEVICE const char* address() const { return at_; }
  FLASH_DEVICE bool exists() const { return left_ > 0; }

 private:
  const char* at_;
  uint64_t row_bytes_;
  unsigned first_;
  int left_;
};

// The matrix is cut into panels of up to 128 bytes a row. Within one, each row's 16-byte chunks
// are permuted, so that a chunk of eight consecutive rows covers all banks.
template <class Element, int kRows, int kColumns>
class alignas(128) SharedTile {
  static constexpr int kElementBytes = sizeof(Element);
  static constexpr int kChunkColumns = kChunkBytes / kElementBytes;
  // Narrower panels let a width such as 192 be halved between panels.
  static constexpr bool kPowerOfTwo = (kColumns & (kColumns - 1)) == 0;
  static constexpr int kPanelColumns = lesser(kColumns, (kPowerOfTwo ? 128 : 64) / kElementBytes);
  static constexpr int kRowChunks = kPanelColumns / kChunkColumns,
                       kRowBytes = kElementBytes * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static_assert(kRows % 16 == 0 && kColumns % kPanelColumns == 0);

 public:
  // An element's address, from which others are at most one instruction away.
  class Position {
   public:
    FLASH_DEVICE explicit Position(uint32_t address) : address_(address) {}

    // `rows` is a multiple of 8, and adding `columns` must carry no bit within a panel.
    FLASH_DEVICE uint32_t plus(int rows, int columns) const {
      return (address_ ^ columns % kPanelColumns * kElementBytes) + rows * kRowBytes +
             columns / kPanelColumns * kPanelBytes;
    }

   private:
    uint32_t address_;
  };

  FLASH_DEVICE Position at(unsigned row, unsigned column) const {
    const uint32_t linear = row * kRowBytes + column % kPanelColumns * kElementBytes;
    return Position(ptx::shared_address(bytes_) + column / kPanelColumns * kPanelBytes +
                    (linear ^ linear / 128 % kRowChunks * kChunkBytes));
  }

  // Starts a copy, by all of a block's threads. `rows` is like StridedRows. A chunk of e4m3 lands
  // in the first of the two that it will fill.
  template <int kThreads, class Source = Element, class Rows>
  FLASH_DEVICE void load(Rows rows, int channels) {
    const Share<kThreads, Source> share;
    if (share.is_empty()) return;
    const Position own = at(share.row, share.column);
    rows.start(share.row, int{sizeof(Source)} * share.column);
#pragma unroll
    for (int row = 0; row < kRows; row += share.kRoundRows) {
      if (row > 0) rows.advance(share.kRoundRows);
#pragma unroll
      for (int column = 0; column < kColumns; column += kPanelColumns) {
        ptx::copy_16_or_zero(own.plus(row, column), rows.address() + sizeof(Source) * column,
                             rows.exists() && share.column + column < channels);
      }
    }
  }

  // Widens the e4m3 that this thread has loaded, so only its own copies need have landed.
  template <int kThreads>
  FLASH_DEVICE void widen_in_place() {
    const Share<kThreads, Float8> share;
    if (share.is_empty()) return;
    const Position own = at(share.row, share.column);
#pragma unroll
    for (int row = 0; row < kRows; row += share.kRoundRows) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kPanelColumns) {
        const auto store = [&](int offset, uint2 low, uint2 high) {
          ptx::store_chunk(own.plus(row, column + offset), {low.x, low.y, high.x, high.y});
        };
        const uint4 codes = ptx::load_chunk(own.plus(row, column));
        store(0, widen<Element>(codes.x), widen<Element>(codes.y));
        store(kChunkColumns, widen<Element>(codes.z), widen<Element>(codes.w));
      }
    }
  }

  // Stores a warp's fragment, whose first column must be a multiple of its width.
  template <int kWidth>
  FLASH_DEVICE void put(const PackedFragment<kWidth>& fragment, int first_row,
                        int first_column = 0) {
    static_assert(kElementBytes == 2, "a word holds a pair");
    const Position own = at(first_row + lane_row(), first_column + lane_column());
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      ptx::store_word(own.plus(i % 2 * 8, i / 2 * 8), fragment.words[i]);
    }
  }

 private:
  // A thread copies one chunk of `Source` to each panel, in every kRoundRows-th row.
  template <int kThreads, class Source>
  struct Share {
    static constexpr int kSourceColumns = kChunkBytes / sizeof(Source);
    static constexpr int kRowThreads = kPanelColumns / kSourceColumns;
    static constexpr int kRoundRows = kThreads / kRowThreads;

    int row = threadIdx.x / kRowThreads, column = threadIdx.x % kRowThreads * kSourceColumns;

    FLASH_DEVICE bool is_empty() const { return kRoundRows > kRows && row >= kRows; }
  };

  char bytes_[kElementBytes * kRows * kColumns];
};

FLASH_DEVICE void await_own_copies() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// Waits until every thread's copies have landed. It is also a barrier.
FLASH_DEVICE void await_tiles() {
  await_own_copies();
  __syncthreads();
}

}  // namespace flash::sm80
