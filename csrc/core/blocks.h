// Which blocks of columns some rows visit, and whether each is hidden, masked or full.
#pragma once

#include "core/schedule.h"

namespace flash {

// A block's class is a set of these. With none it is full: every row sees all of it.
enum BlockFlag : uint32_t {
  kHidden = 1,  // no row sees any of it
  kCrossesBand = 2,
  kMixesSegments = 4,
  kCrossesCells = 8,    // of a Mask
  kFirstFreeFlag = 16,  // a kernel may keep its own from here on
};

// What a run of rows sees through a band. Rows that do not exist see nothing, and hide nothing.
struct Sight {
  Interval of_any, of_all;

  static FLASH_INLINE Sight of(const Band& band, int first_row, int rows) {
    const bool exist = first_row < band.rows && first_row + rows > 0;
    return {exist ? band.seen_by_any(first_row, rows) : Interval{0, 0},
            band.seen_by_all(first_row, rows)};
  }

  FLASH_INLINE bool is_hidden(int first_column, int columns) const {
    return of_any.within({first_column, first_column + columns}).empty();
  }
  FLASH_INLINE bool is_full(int first_column, int columns) const {
    return of_all.covers(first_column, columns);
  }
};

// The blocks of one tile of a Schedule. Each source of masks narrows range() and adds its flags to
// classify(). Without `kSegments` and `kCells`, segment IDs and Masks are compiled out. A `kRows`
// of 0 stands for the schedule's.
template <int kRows, int kColumns, bool kSegments, bool kCells = false>
class TileBlocks {
 public:
  TileBlocks() = default;

  // A backward `masks_absent_rows`, since their recomputed weights may overflow.
  FLASH_INLINE TileBlocks(const Schedule& schedule, const Tile& tile, const Band& band,
                          bool masks_absent_rows, int head = 0) {
    const int rows = kRows ? kRows : schedule.tile_rows;
    index_ = tile.batch * schedule.tiles_per_sequence + tile.row / rows;
    const Sight sight = Sight::of(band, tile.row, rows);
    range_ = blocks_of(sight.of_any, kColumns);
    if (has_segments(schedule)) range_ = range_.within(schedule.matching_blocks[index_].in_part);
    if (has_cells(schedule)) {
      map_ = schedule.maps.index(tile.batch, head, tile.row / rows);
      range_ = range_.within(schedule.maps.summaries[map_].hull);
    }
    unmasked_ = masks_absent_rows && tile.row + rows > band.rows ? Interval{0, 0} : sight.of_all;
  }

  // For a mask on the columns from this one on, which is applied with the band.
  FLASH_INLINE void mask_from(int column) { unmasked_.end = lesser(unmasked_.end, column); }

  // Every block outside it is hidden.
  FLASH_INLINE Interval range() const { return range_; }

  // The highest of `blocks` that a Mask does not hide, or else the one below them all.
  FLASH_INLINE int highest_of(const Schedule& schedule, Interval blocks) const {
    return has_cells(schedule) ? map(schedule).highest_seen(blocks) : blocks.end - 1;
  }

  // Of a part of full_run(), from the top: how many that are not hidden come before one that is
  // masked.
  FLASH_INLINE int count_full(const Schedule& schedule, Interval blocks) const {
    return has_cells(schedule) ? map(schedule).count_full_from_top(blocks) : blocks.size();
  }

  // A run of blocks that are full but for a Mask, for a loop that asks about none of them.
  FLASH_INLINE Interval full_run(const Schedule& schedule) const {
    const Interval run = whole_blocks_of(unmasked_, kColumns);
    return has_segments(schedule) ? run.within(schedule.matching_blocks[index_].wholly) : run;
  }

  // A hidden block has the flags of the masks that hide it too, so it may still be visited. Outside
  // range() it may have those alone.
  FLASH_INLINE uint32_t classify(const Schedule& schedule, const Tile& tile, int block) const {
    uint32_t flags = unmasked_.covers(block * kColumns, kColumns) ? 0 : kCrossesBand;
    if (has_segments(schedule)) {
      const SegmentRange rows = schedule.tile_segments[index_];
      const SegmentRange columns =
          schedule.block_segments[int64_t{tile.batch} * schedule.blocks_per_sequence + block];
      if (!rows.may_match(columns)) flags |= kHidden;
      if (!rows.all_match(columns)) flags |= kMixesSegments;
    }
    if (has_cells(schedule)) {
      const auto [seen, partial] = map(schedule).of(block);
      flags |= !seen ? kHidden | kCrossesCells : partial ? kCrossesCells : 0;
    }
    return flags;
  }

 private:
  static FLASH_INLINE bool has_segments(const Schedule& schedule) {
    return kSegments && schedule.tile_segments;
  }

  static FLASH_INLINE bool has_cells(const Schedule& schedule) {
    return kCells && schedule.maps.words;
  }
  FLASH_INLINE BlockMap map(const Schedule& schedule) const {
    return BlockMap(schedule.maps.words_of(map_));
  }

  Interval range_, unmasked_;
  int index_, map_;  // into the schedule's tables
};

}  // namespace flash
