// How a pass is cut into tiles, and the order in which thread blocks take them.
//
// A tile keeps some rows of one side resident and streams the other side past them as columns.
// The order serves two ends: long tiles start first, so that no block is left working alone, and
// tiles that stream the same data run together, so that it comes from L2.
#pragma once

#include "core/block_map.h"

namespace flash {

struct alignas(16) Tile {
  int batch;
  int row;  // the first, counted within the sequence
  int row_start, row_length;
  int row_capacity;  // rows from the length up to here are padding, to be filled with zeros
  int column_start, column_length;
  int poisoned;  // by a bad index: its results are NaN
};

// A unit is a query head, or a run of query heads that share a KV head.
struct Work {
  Tile tile;
  int unit;
};

// The smallest and largest segment ID in a run of positions.
struct alignas(16) SegmentRange {
  int64_t low, high;

  FLASH_INLINE bool may_match(SegmentRange other) const {
    return low <= other.high && other.low <= high;
  }
  FLASH_INLINE bool all_match(SegmentRange other) const {
    return low == other.high && high == other.low;
  }
};

// The blocks whose segment IDs concern a tile.
struct alignas(16) MatchingBlocks {
  Interval in_part;  // none outside it may match
  Interval wholly;   // all within it match every row. It is empty unless such blocks form one run.
};

// The sequences of a call that one kernel takes, if it divides them with another by their lengths.
struct Share {
  Interval queries = {0, kMaxRows + 1}, keys = {0, kMaxRows + 1};
  // It leaves out those with fewer than so many of both, which a kernel for short ones has taken.
  int taken_queries = 0, taken_keys = 0;

  FLASH_INLINE bool is_remainder() const { return taken_keys > 0; }
  FLASH_INLINE bool has(int stored_queries, int used_keys) const {
    return queries.covers(stored_queries, 1) && keys.covers(used_keys, 1) &&
           (stored_queries >= taken_queries || used_keys >= taken_keys);
  }
};

// What a tile costs one head under a Mask: at most, and on average.
struct alignas(8) TileSteps {
  int most;
  float mean;
};

// The tiles of a pass over keys that a Mask leaves so long that they would set its pace. They are
// cut into pieces on the device, for all units alike. Pieces go before the list, which leaves their
// tiles out, and one more kernel adds their sums.
struct LongTiles {
  static constexpr int kFewestSteps = 8;  // that are worth a piece
  struct Piece {
    Tile tile;
    int index, count;  // among its tile's pieces, which lie together
  };
  struct Verdict {
    int limit;  // on TileSteps::most, above which a tile is cut
    int pieces;
  };

  int capacity;      // of `pieces`. With 0 nothing is cut, and the arrays are null.
  TileSteps* steps;  // (batch, tile)
  Verdict* verdict;
  Piece* pieces;
  Interval* blocks;  // (piece, unit). A unit has no work and no sums where this is empty.

  FLASH_INLINE bool has(int slot) const { return capacity && steps[slot].most > verdict->limit; }
};

struct Schedule {
  bool keys_resident;
  int tile_rows, block_columns;
  Interval batches, units;
  int heads_per_unit;
  int ways = 1;  // in a backward pass, so many units in a row take the same heads' blocks in turn
  int units_per_stream;  // that stream the same tensors

  // A chunk is a run of tiles that start together for each unit, and so share what they stream.
  int chunk_tiles;

  // Sequences of one length are ordered by arithmetic. A slice is one (batch, unit), and a section
  // is a run of slices. Within a section, all slices' longest chunks go first.
  int tiles_per_sequence;
  int section_slices;
  int first_row;  // negative to put the partial tile first, where a causal mask makes it cheap
  bool last_tile_first;
  bool batch_within_head;  // slice order, for a bias that the batch shares
  bool counter_is_clear;   // whether an earlier kernel has zeroed `ticket_counter`

  // Other tiles are listed on the device, roughly longest first. If all run at once, there is a
  // capacity but no list, and each block reads its own slot (core/slots.h).
  Tile* list;
  int* list_size;  // under a Mask, followed by the number of leading entries; see masked_work()
  int list_capacity;
  int thread_blocks;  // that run at once

  // Under a window, tiles start at a block that is a multiple of this and wrap round, so that
  // neighbours reach the blocks they share at the same time. 0 if they start at their last.
  int window_blocks;

  // Hands out the tiles, so that a block that another stream delays leaves its share to the rest.
  // Null if there is a block for each tile.
  int* ticket_counter;

  Share share;  // only in a call whose lengths are on the device

  // With segment IDs: (batch, tile), (batch, block) and (batch, tile).
  SegmentRange* tile_segments;
  SegmentRange* block_segments;
  MatchingBlocks* matching_blocks;
  int blocks_per_sequence;

  BlockMaps maps;  // with a Mask
  LongTiles long_tiles;

  FLASH_INLINE bool is_unlisted() const { return list_capacity && !list; }

  FLASH_INLINE const Side& rows_of(const Problem& problem) const {
    return keys_resident ? problem.keys : problem.queries;
  }
  FLASH_INLINE const Side& columns_of(const Problem& problem) const {
    return keys_resident ? problem.queries : problem.keys;
  }
};

FLASH_INLINE Band band_of(const Problem& problem, const Tile& tile, bool keys_resident,
                          bool takes_chunks = false) {
  return keys_resident
             ? make_band(problem, tile.column_length, tile.row_length, takes_chunks).transposed()
             : make_band(problem, tile.row_length, tile.column_length, takes_chunks);
}

FLASH_INLINE Work uniform_work(const Problem& problem, const Schedule& schedule, unsigned index) {
  const unsigned batches = schedule.batches.size(), units = schedule.units.size();
  const unsigned tiles = schedule.tiles_per_sequence, section = schedule.section_slices;

  // A short section goes first: it is the last one's size that evens out the end.
  const unsigned short_section = batches * units % section;
  unsigned slice = 0, slices = short_section;
  if (index >= short_section * tiles) {
    index -= short_section * tiles;
    slice = short_section + index / (section * tiles) * section;
    slices = section;
    index %= section * tiles;
  }

  // For the same reason, the last chunk is taken a tile at a time.
  const unsigned chunked_tiles = (tiles - 1) / schedule.chunk_tiles * schedule.chunk_tiles;
  const unsigned chunk = index < chunked_tiles * slices ? schedule.chunk_tiles : 1;
  const unsigned sharing = schedule.units_per_stream;
  const unsigned rank = index / (chunk * slices) * chunk + index / sharing % chunk;
  slice += index % (chunk * slices) / (chunk * sharing) * sharing + index % sharing;

  const unsigned run = schedule.batch_within_head ? sharing : units;
  const int batch = schedule.batches.begin + slice / run % batches;
  const int unit = schedule.units.begin + slice / (run * batches) * run + slice % run;
  const int row = schedule.first_row +
                  (schedule.last_tile_first ? tiles - 1 - rank : rank) * schedule.tile_rows;
  const int rows = schedule.rows_of(problem).rows;
  return {{batch, row, 0, rows, rows, 0, schedule.columns_of(problem).rows, false}, unit};
}

struct ListPlace {
  int entry, unit;
};

FLASH_INLINE ListPlace list_place(const Schedule& schedule, unsigned chunk, unsigned list_size,
                                  unsigned index) {
  const unsigned units = schedule.units.size(), sharing = schedule.units_per_stream;
  const unsigned first = index / (chunk * units) * chunk;
  const unsigned entries = lesser(chunk, list_size - first);
  index -= first * units;
  return {int(first + index / sharing % entries),
          int(schedule.units.begin + index / (sharing * entries) * sharing + index % sharing)};
}

FLASH_INLINE Work listed_work(const Schedule& schedule, unsigned list_size, unsigned index) {
  const auto [entry, unit] = list_place(schedule, schedule.chunk_tiles, list_size, index);
  return {schedule.list[entry], unit};
}

// Tiles that a Mask thins out share a block only now and then, so a unit's must all run together
// for it to come from L2. The leading entries therefore go unit by unit. The rest are the shortest,
// and just enough to even out the end: they go entry by entry.
FLASH_INLINE Work masked_work(const Schedule& schedule, unsigned list_size, unsigned index) {
  const unsigned leading = schedule.list_size[1];
  const unsigned chunk = index < leading * schedule.units.size() ? leading : 1;
  const auto [entry, unit] = list_place(schedule, chunk, list_size, index);
  return {schedule.list[entry], unit};
}

}  // namespace flash
