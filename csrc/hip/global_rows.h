// Rows in global memory, and two ways to load them. Both give zeros outside the sequence, whose
// neighbours may hold NaN.
#pragma once

#include "hip/e4m3.h"

namespace flash::hip {

// One head of one token. It has no channels if it does not exist.
template <class Element, class EightOfThem>
struct StoredRow {
  using Chunk = EightOfThem;

  Element* data;
  int channels;

  static FLASH_DEVICE StoredRow at(const HeadTensor& tensor, int batch, int row, int head,
                                   int channels) {
    return {static_cast<Element*>(tensor.data) + tensor.offset(batch, row, head), channels};
  }

  FLASH_DEVICE Chunk load(int channel, Chunk absent = {}) const {
    return channel < channels ? *reinterpret_cast<const Chunk*>(data + channel) : absent;
  }

  // Four or eight channels. Asking about their chunk lets the compiler join neighbouring stores.
  template <class Bits>
  FLASH_DEVICE void store(int channel, Bits bits) const {
    if ((channel & -8) < channels) *reinterpret_cast<Bits*>(data + channel) = bits;
  }
};

using GlobalRow = StoredRow<uint16_t, Fragment>;
using CodeRow = StoredRow<uint8_t, Codes>;

// One head of one sequence, with any stride.
struct GlobalRows {
  uint16_t* data;
  int64_t stride;
  int count, channels;

  FLASH_DEVICE GlobalRow operator[](int row) const {
    return {data + row * stride, row < count ? channels : 0};
  }

  FLASH_DEVICE GlobalRows from(int first, int end) const {
    return {data + first * stride, stride, end - first, channels};
  }
};

// A tile's rows as a buffer, whose loads check their own bounds. A lane's offsets are the same for
// every tile and the descriptor is scalar, so a load costs no vector instruction. The rows must not
// overlap, and their stride is below kMaxBufferStride.
class BufferRows {
 public:
  FLASH_DEVICE explicit BufferRows(const GlobalRows& rows)
      : stride_(rows.stride * sizeof(uint16_t)), channels_(rows.channels) {
    const auto address = reinterpret_cast<uint64_t>(rows.data);
    descriptor_ = {uint32_t(address), uint32_t(address >> 32) & 0xFFFF,
                   greater(rows.count, 0) * stride_, kRawWords};
  }

  FLASH_DEVICE Fragment load(int row, int channel) const {
    const uint32_t offset = channel < channels_ ? row * stride_ + 2 * channel : kOutOfBounds;
    return __builtin_bit_cast(Fragment, dialect::buffer_load(descriptor_, offset, 0, 0));
  }

 private:
  static constexpr uint32_t kRawWords =
      kIsRdna ? 0x31004000 : 0x00020000;  // the descriptor's format
  static constexpr uint32_t kOutOfBounds = 1u << 31;

  uint32_t stride_;
  int channels_;
  dialect::Words descriptor_;
};

}  // namespace flash::hip
