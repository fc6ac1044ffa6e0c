// The schedule of a forward that splits keys. A piece is some of the blocks of one tile.
//
// A tile's rows are (token, head) pairs: `Schedule::tile_rows` tokens, each with the
// `heads_per_unit` heads of its unit. The pieces of a split tile leave partial results, which one
// more kernel merges.
#pragma once

#include "core/schedule.h"
#include "core/splitting.h"

namespace flash {

inline constexpr int kWholeTile = -1;

struct alignas(16) Piece {
  Tile tile;
  Interval blocks;
  int first_partial;  // its first row of partial results, or kWholeTile
  int unit;
};

// The rows that a tile writes, padding included.
FLASH_INLINE int rows_stored(const Schedule& schedule, const Tile& tile) {
  return lesser(tile.row_capacity - tile.row, schedule.tile_rows) * schedule.heads_per_unit;
}

FLASH_INLINE int rows_in_use(const Schedule& schedule, const Tile& tile) {
  return clamp(tile.row_length - tile.row, 0, schedule.tile_rows) * schedule.heads_per_unit;
}

// Whether no other tile or unit reads its keys, so that it waits for memory.
FLASH_INLINE bool streams_alone(const Schedule& schedule, const Tile& tile) {
  return tile.row_length <= schedule.tile_rows && schedule.units_per_stream == 1;
}

// A tile as it is cut, alike for all units.
struct alignas(16) CutTile {
  Tile tile;
  Interval blocks;
  int first_partial;  // of piece 0. Each next piece's rows follow.
  int pieces;

  // The last pieces, which have the masked blocks, are the shorter ones.
  FLASH_INLINE Piece piece(const Schedule& schedule, int index) const {
    const int size = unsigned(blocks.size()) / pieces, longer = blocks.size() - size * pieces;
    const int begin = blocks.begin + index * size + lesser(index, longer);
    return {tile,
            {begin, begin + size + (index < longer)},
            pieces > 1 ? first_partial + index * rows_in_use(schedule, tile) : kWholeTile};
  }
};

// Pieces that wait for memory have a queue of their own. Some thread blocks begin with it and the
// others with the rest, so that DRAM and the tensor cores are busy at the same time.
enum PieceQueue { kComputeQueue, kStreamQueue, kPieceQueues };

// What planning leaves on the device.
struct alignas(16) PieceCounts {
  int listed[kPieceQueues];  // one queue after the other, each roughly longest first
  int streaming_workers;     // that begin with kStreamQueue
  int split_tiles;
  int most_rows, most_pieces;  // of any split tile
  int tickets[kPieceQueues];
};

// The most pieces that a thread block takes without a list.
inline constexpr int kMostUnlistedPieces = 4;

struct PiecePlan {
  int num_splits;
  int workers;       // thread blocks
  float block_wait;  // the time that a block takes to come from DRAM, in steps, if all workers wait

  // For each unit. Both are 0 if nothing may be split.
  int partial_capacity, extra_piece_capacity;

  // Null if there are fewer tiles than workers: each of those then plans for itself.
  Piece* list;
  PieceCounts* counts;
  CutTile* split_tiles;

  // (partial row, unit). From row `first_carry` on, each worker has a tile for its legs' sums.
  RowSums* sums;
  float* outputs;
  int output_stride;
  int64_t first_carry;
};

}  // namespace flash
