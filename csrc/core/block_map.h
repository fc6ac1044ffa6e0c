// What a Mask leaves of one tile's blocks, as two bits for each. A mask's cells suit no kernel's
// tiles, so every pass makes its own maps from them.
#pragma once

#include "core/mask.h"

namespace flash {

// For 32 blocks.
struct alignas(8) BlockBits {
  uint32_t seen;     // by any row
  uint32_t partial;  // seen, but not wholly
};

struct alignas(16) MapSummary {
  Interval hull;  // of the blocks that are seen
  int count, partial_count;
};

class BlockMap {
 public:
  FLASH_INLINE explicit BlockMap(const BlockBits* words) : words_(words) {}

  FLASH_INLINE BlockBits of(int block) const {
    const auto [seen, partial] = words_[unsigned(block) / 32];
    return {seen >> unsigned(block) % 32 & 1, partial >> unsigned(block) % 32 & 1};
  }

  // The highest of `blocks` that is seen, or else the one below them all.
  FLASH_INLINE int highest_seen(Interval blocks) const {
    for (; !blocks.empty(); blocks.end = word_start(blocks)) {
      if (const uint32_t seen = last_word(blocks).seen)
        return word_start(blocks) + highest_bit(seen);
    }
    return blocks.begin - 1;
  }

  // How many of `blocks` are seen above the highest partial one.
  FLASH_INLINE int count_full_from_top(Interval blocks) const {
    int count = 0;
    for (; !blocks.empty(); blocks.end = word_start(blocks)) {
      const auto [seen, partial] = last_word(blocks);
      if (partial) return count + count_bits(seen >> highest_bit(partial)) - 1;
      count += count_bits(seen);
    }
    return count;
  }

  // The `index`th of `shares` runs that hold the seen ones of `blocks` about equally. It begins and
  // ends with a seen block, or is empty.
  FLASH_INLINE Interval share_of(Interval blocks, int index, int shares) const {
    int64_t seen = 0;
    for (Interval left = blocks; !left.empty(); left.end = word_start(left)) {
      seen += count_bits(last_word(left).seen);
    }
    const int first = seen * index / shares, end = seen * (index + 1) / shares;
    if (first == end) return {0, 0};
    return {seen_from_top(blocks, end - 1), seen_from_top(blocks, first) + 1};
  }

 private:
  // The seen block that has `above` others above it. There must be one.
  FLASH_INLINE int seen_from_top(Interval blocks, int above) const {
    uint32_t seen = last_word(blocks).seen;
    for (; above >= count_bits(seen); seen = last_word(blocks).seen) {
      above -= count_bits(seen);
      blocks.end = word_start(blocks);
    }
    for (; above > 0; --above) seen ^= 1u << highest_bit(seen);
    return word_start(blocks) + highest_bit(seen);
  }

  static FLASH_INLINE int word_start(Interval blocks) { return (blocks.end - 1) & ~31; }

  // Without the bits outside `blocks`.
  FLASH_INLINE BlockBits last_word(Interval blocks) const {
    const int start = word_start(blocks);
    const uint32_t within =
        (~0u >> (start + 32 - blocks.end)) & (~0u << greater(blocks.begin - start, 0));
    const auto [seen, partial] = words_[unsigned(start) / 32];
    return {seen & within, partial & within};
  }

  const BlockBits* words_;
};

// One for each (batch entry, head, tile), where the mask broadcasts over neither.
struct BlockMaps {
  BlockBits* words;
  MapSummary* summaries;
  int words_per_map, batch_stride, head_stride;

  FLASH_INLINE int index(int batch, int head, int tile) const {
    return batch * batch_stride + head * head_stride + tile;
  }
  // The heads share one list of tiles, so the longest stands for all.
  FLASH_INLINE MapSummary of_all_heads(int batch, int heads, int tile) const {
    MapSummary all{{INT32_MAX, 0}, 0};
    for (int head = 0; head < heads; ++head) {
      const auto [hull, count, partial_count] = summaries[index(batch, head, tile)];
      if (count == 0) continue;
      all = {{lesser(all.hull.begin, hull.begin), greater(all.hull.end, hull.end)},
             greater(all.count, count),
             greater(all.partial_count, partial_count)};
    }
    return all;
  }
  FLASH_INLINE BlockBits* words_of(int index) const {
    return words + int64_t{index} * words_per_map;
  }
};

}  // namespace flash
