// Transposes a block of V where it lies, since wgmma cannot transpose one-byte operands.
//
// A panel of 128 keys by 128 channels is 8 x 8 squares of 16 x 16 bytes. One ldmatrix and one
// stmatrix exchange two squares that mirror each other, so no warp waits for another. Within a
// square the keys come out as 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, which is how lanes hold P.
#pragma once

#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

class Transposer {
 public:
  // A panel's exchanges fall into classes, by the XOR of a square's row and column.
  static constexpr int kClasses = 8;

  // For one of the panels that follow each other from an address.
  FLASH_DEVICE Transposer(uint32_t panels, int panel) : panels_(panels) {
    const unsigned lane = ptx::opaque(threadIdx.x) % 32;
    // ldmatrix gives a lane two neighbouring channels. The later lanes store the odd one first, so
    // that the eight rows of a matrix lie in different banks.
    const unsigned channel = lane % 8 * 2 + (lane / 8 + lane / 4) % 2;
    from_ = ptx::opaque(panel * kPanelBytes + row_offset(lane % 16));
    to_ = ptx::opaque(panel * kPanelBytes + row_offset(channel));
    is_second_ = lane < 16 ? 0 : ~0u;
    first_bytes_ = lane < 16 ? 0x6420 : 0x7531;
  }

  // A warp takes kCount classes, with kAhead loads in flight.
  template <int kCount, int kAhead>
  FLASH_DEVICE void run(int first_class) const {
    constexpr int kAll = kCount * kExchanges;
    const auto nth = [&](int n) { return exchange(first_class + n / kExchanges, n % kExchanges); };
    uint32_t words[kAhead][4];
#pragma unroll
    for (int next = 0, last = -kAhead; last < kAll; ++next, ++last) {
      if (last >= 0) store(panels_ + nth(last).to, words[next % kAhead]);
      if (next < kAll)
        ptx::load_matrices_transposed(words[next % kAhead], panels_ + nth(next).from);
    }
  }

 private:
  static constexpr int kPanelBytes = kSwizzleBytes * kSwizzleBytes;
  static constexpr int kExchanges = 4;  // in a class

  // This lane's offsets from the first panel.
  struct Exchange {
    uint32_t from, to;
  };

  // The swizzle is an XOR too, so these combine by XOR.
  static FLASH_DEVICE uint32_t row_offset(unsigned row) {
    return row * kSwizzleBytes + row % 8 * kChunkBytes;
  }
  static FLASH_DEVICE uint32_t square_offset(int row, int column) {
    return row * 16 * kSwizzleBytes + column * kChunkBytes;
  }

  // Squares on the diagonal mirror themselves, and go with a neighbour.
  FLASH_DEVICE Exchange exchange(int of_class, int index) const {
    const int apart = greater(of_class, 1);
    const int row = index + (index & -(apart & -apart));  // the indexth without apart's lowest bit
    const uint32_t second = is_second_ & square_offset(apart, apart);
    return {from_ ^ second ^ square_offset(row, row ^ of_class),
            to_ ^ second ^ square_offset(row ^ of_class, row)};
  }

  FLASH_DEVICE void store(uint32_t address, const uint32_t (&keys)[4]) const {
    uint32_t channels[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      channels[i] = __byte_perm(keys[i & 2], keys[i | 1], first_bytes_ ^ (i % 2 * 0x1111));
    }
    ptx::store_matrices(address, channels);
  }

  uint32_t panels_, from_, to_, is_second_, first_bytes_;
};

}  // namespace flash::sm90
