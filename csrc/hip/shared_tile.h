// Streamed rows in LDS, and their way there.
#pragma once

#include "hip/global_rows.h"
#include "hip/subnormals.h"

namespace flash::hip {

// Stored as (span, row, 64 channels), with each row's 16-byte chunks XORed with its index. Two rows
// then fill gfx950's 64 banks as one fills the 32 of the others, whatever the head size, and
// neither a column of chunks nor a span of a row meets a bank twice. RDNA has more LDS than
// registers for addresses, so it pads each row by a chunk instead.
template <class C>
class alignas(16) SharedTile {
 public:
  template <class Bits>
  FLASH_DEVICE Bits read(int row, int channel) const {
    return dialect::lds_read<Bits>(elements_ + index(row, channel));
  }

  template <class Bits>
  FLASH_DEVICE void write(int row, int channel, Bits bits) {
    dialect::lds_write(elements_ + index(row, channel), bits);
  }

#if defined(__gfx950__)
  // Lane i gets channel `first_channel + i` of the four rows from its group's `first_row`.
  FLASH_DEVICE HalfFragment read_transposed(int first_row, int first_channel) const {
    const int quad = index(first_row + lane_in_group() / 4, first_channel + lane_index() % 4 * 4);
    const auto address = (FLASH_IN_LDS Vector<short, 4>*)(elements_ + quad);
    return __builtin_bit_cast(HalfFragment, __builtin_amdgcn_ds_read_tr16_b64_v4i16(address));
  }
#endif

  FLASH_DEVICE float unit(int row) const { return units_[row]; }
  FLASH_DEVICE void set_unit(int row, float unit) { units_[row] = unit; }

 private:
  static constexpr int kPitch = kIsRdna ? kSpan + 8 : kSpan;

  // Only the XOR differs between a lane's accesses. The rest folds into the instruction's offset.
  static FLASH_DEVICE int index(unsigned row, unsigned channel) {
    const unsigned swizzle = kIsRdna ? 0 : row % 8 * 8;
    return (channel / kSpan * C::kStreamedRows + row) * kPitch + (channel % kSpan ^ swizzle);
  }

  uint16_t elements_[C::kDim / kSpan * C::kStreamedRows * kPitch];
  float units_[C::kLifts ? C::kStreamedRows : 0];
};

// The next SharedTile, held in the workgroup's registers while the current one is in use.
// Neighbouring lanes load at least 64 contiguous channels.
template <class C, class Chunk = Fragment>
class Prefetch {
 public:
  static constexpr int kRowsAtOnce = lesser(C::kStreamedRows, 32);

  // The first of this thread's rows.
  static FLASH_DEVICE int own_row() { return thread_index() / kSharers; }

  // load(row, channel) gives a chunk of the tile.
  template <class Load>
  FLASH_DEVICE void fetch(Load load) {
    FLASH_UNROLL
    for (int i = 0; i < kCount; ++i) chunks_[i] = load(row(i), channel(i));
  }

  FLASH_DEVICE void commit(SharedTile<C>& tile) {
    Fragment elements[kCount];
    FLASH_UNROLL
    for (int i = 0; i < kCount; ++i) elements[i] = elements_of<C::kType>(chunks_[i]);
    if constexpr (C::kLifts) {
      FLASH_UNROLL
      for (int i = 0; i < kCount; i += kRowChunks) {
        tile.set_unit(row(i), lift_row<kRowChunks, kSharers, 1>(elements + i));
      }
    }
    FLASH_UNROLL
    for (int i = 0; i < kCount; ++i) tile.write(row(i), channel(i), elements[i]);
  }

 private:
  static constexpr int kSharers = kThreads / kRowsAtOnce;  // of a row
  static constexpr int kRowChunks = C::kDim / 8 / kSharers;
  static constexpr int kCount = C::kStreamedRows / kRowsAtOnce * kRowChunks;
  static_assert(kRowChunks * kSharers * 8 == C::kDim);

  static FLASH_DEVICE int row(int i) { return i / kRowChunks * kRowsAtOnce + own_row(); }
  static FLASH_DEVICE int channel(int i) {
    return (i % kRowChunks * kSharers + thread_index() % kSharers) * 8;
  }

  Chunk chunks_[kCount];
};

}  // namespace flash::hip
