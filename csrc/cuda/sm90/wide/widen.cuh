// Turns a block of an e4m3 cache into 16-bit keys, in place.
//
// A line of codes lands in the first of the two panels that it becomes. A warp takes whole rows, so
// it overwrites only what it has read.
#pragma once

#include "cuda/common/float8.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

// A warp widens its 16 rows.
template <class Element, int kRows, int kChannels>
FLASH_DEVICE void widen_rows(SharedTile<Element, kRows, kChannels>& tile, int first_row) {
  constexpr int kRowsAtOnce = 4, kInFlight = 2;
  // The halves of a quarter-warp take neighbouring rows, or their stores would share banks.
  const unsigned own = ptx::opaque(threadIdx.x) % 32, chunk = own % 8, row = own / 8 ^ chunk / 4;
  const uint32_t from = tile.chunk_address(first_row + row, chunk * tile.kChunkColumns);
  const uint32_t to = tile.chunk_address(first_row + row, 2 * chunk * tile.kChunkColumns);
  const bool has_codes = 2 * chunk * tile.kChunkColumns < kChannels;
#pragma unroll 1
  for (int first = 0; first < 16 * ceil_div(tile.kPanels, 2); first += kInFlight * kRowsAtOnce) {
    const uint32_t offset = first / 16 * 2 * tile.kPanelBytes + first % 16 * kSwizzleBytes;
    // Four rows on, the swizzle has swapped the halves of a line.
    const auto in_round = [&](uint32_t address, int round) {
      return (address ^ round * kSwizzleBytes / 2) + round * kRowsAtOnce * kSwizzleBytes + offset;
    };
    uint4 codes[kInFlight];
#pragma unroll
    for (int round = 0; round < kInFlight; ++round)
      codes[round] = ptx::load_chunk(in_round(from, round));
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kInFlight; ++round) {
      const auto store = [&](uint32_t address, uint32_t early, uint32_t late) {
        const uint2 low = widen<Element>(early), high = widen<Element>(late);
        if (has_codes) ptx::store_chunk(in_round(address, round), {low.x, low.y, high.x, high.y});
      };
      store(to, codes[round].x, codes[round].y);
      store(to ^ kChunkBytes, codes[round].z, codes[round].w);
    }
  }
}

}  // namespace flash::sm90
