// A matrix in shared memory, and how it gets there.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/matrix_copy.cuh"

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

  // Starts a copy, by all of a block's threads. `rows` is like StridedRows.
  template <int kThreads, class Rows>
  FLASH_DEVICE void load(Rows rows, int channels) {
    constexpr int kRoundRows = kThreads / kRowChunks;
    const unsigned thread = threadIdx.x;
    const int own_row = thread / kRowChunks, own_column = thread % kRowChunks * kChunkColumns;
    if (kRoundRows > kRows && own_row >= kRows) return;
    const Position own = at(own_row, own_column);
    rows.start(own_row, kElementBytes * own_column);
#pragma unroll
    for (int row = 0; row < kRows; row += kRoundRows) {
      if (row > 0) rows.advance(kRoundRows);
#pragma unroll
      for (int column = 0; column < kColumns; column += kPanelColumns) {
        ptx::copy_16_or_zero(own.plus(row, column), rows.address() + kElementBytes * column,
                             rows.exists() && own_column + column < channels);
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
  char bytes_[kElementBytes * kRows * kColumns];
};

// Waits until every thread's copies have landed. It is also a barrier.
FLASH_DEVICE void await_tiles() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

}  // namespace flash::sm80
