// Copies to shared memory from rows that do not lie on multiples of 16 bytes.
#pragma once

#include "core/element.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/memory.cuh"

namespace flash::cuda {

// Fills the chunk at `to` from as many of `bytes` as it holds, and then with zeros. `from` and
// `bytes` are multiples of `alignment`. There is no asynchronous copy of less than four, so those
// wait.
template <int kElementBytes = 2>
FLASH_DEVICE void copy_unaligned_chunk(uint32_t to, const char* from, int bytes, int alignment) {
  if (alignment >= 8) {
#pragma unroll
    for (int i = 0; i < kChunkBytes; i += 8) ptx::copy_or_zero<8>(to + i, from + i, i < bytes);
  } else if (alignment == 4) {
#pragma unroll
    for (int i = 0; i < kChunkBytes; i += 4) ptx::copy_or_zero<4>(to + i, from + i, i < bytes);
  } else {
    const auto read = [&](int i) -> uint32_t {
      if constexpr (kElementBytes == 1) {
        const auto* codes = reinterpret_cast<const uint8_t*>(from);
        return (i < bytes ? codes[i] : 0) | (i + 1 < bytes ? codes[i + 1] << 8 : 0);
      } else {
        return i < bytes ? *reinterpret_cast<const uint16_t*>(from + i) : 0;
      }
    };
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = read(4 * i) | read(4 * i + 2) << 16;
    ptx::store_chunk(to, words);
  }
}

}  // namespace flash::cuda
