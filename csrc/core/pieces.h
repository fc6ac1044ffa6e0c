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
  int steps;  // the blocks that a Mask leaves

  // The last pieces, which have the masked blocks, are the shorter ones.
  FLASH_INLINE Piece piece(const Schedule& schedule, int index) const {
    const int size = unsigned(blocks.size()) / pieces, longer = blocks.size() - size * pieces;
    const int begin = blocks.begin + index * size + lesser(index, longer);
    return {tile,
            {begin, begin + size + (index < longer)},
            pieces > 1 ? first_partial + index * rows_in_use(schedule, tile) : kWholeTile};
  }
};

// Each piece of a split tile has an equal share of its merge, so all shares take as long.
struct alignas(16) MergeShare {
  Tile tile;
  int first_partial;  // of piece 0
  int pieces;         // or 0 if there is no such share
  int index;
};

// Pieces that wait for memory have a queue of their own. Some thread blocks begin with it and the
// others with the rest, so that DRAM and the tensor cores are busy at the same time.
enum PieceQueue { kComputeQueue, kStreamQueue, kPieceQueues };

// What planning leaves on the device.
struct alignas(16) PieceCounts {
  int listed[kPieceQueues];  // one queue after the other, each roughly longest first
  int streaming_workers;     // that begin with kStreamQueue
  int merge_shares;
  int tickets[kPieceQueues];
};

// A call whose sequences all have the same few tiles needs no list. Its thread blocks form teams,
// with a member for each tile and unit, which walk the same keys together. All sequences are laid
// on a line, and each team takes an equal run of it (Stream-K: Osama et al., 2023).
struct Teams {
  // A sequence takes a step more than its blocks. A cut this close to its end moves there.
  static constexpr int kSlack = 1;

  int count, run;

  static FLASH_INLINE Teams for_line(int count, int length) {
    constexpr int kShortestRun = 2 * kSlack + 1;
    return {count, greater<int>(ceil_div<unsigned>(length, count), kShortestRun)};
  }
  static FLASH_INLINE int length_of(Interval blocks) { return blocks.size() + kSlack; }

  // Those that share the sequence at this stretch of the line.
  FLASH_INLINE Interval sharing(Interval stretch) const {
    const int first = lesser<unsigned>(unsigned(stretch.begin + kSlack) / run, count - 1);
    return {first, greater<int>(ceil_div<unsigned>(stretch.end - kSlack, run), first + 1)};
  }

  // One of those teams' part of the sequence's `blocks`.
  FLASH_INLINE Interval part(int team, Interval sharing, Interval stretch, Interval blocks) const {
    const auto cut = [&](int team) { return blocks.begin + team * run - stretch.begin; };
    return {team == sharing.begin ? blocks.begin : cut(team),
            team + 1 == sharing.end ? blocks.end : cut(team + 1)};
  }

  // A team begins at most one shared sequence, so two places for each keep all their pieces apart.
  FLASH_INLINE int first_place(int tile, Interval sharing) const {
    return 2 * (tile * count + sharing.begin);
  }
};

// Where equal tiles leave their last wave partly empty, only that wave's are cut.
struct LastWave {
  int tiles = 0;  // of each unit
  int pieces = 1;
};

struct PiecePlan {
  int num_splits;
  int workers;       // thread blocks
  int teams;         // or 0 if the pieces are listed
  float block_wait;  // the time that a block takes to come from DRAM, in steps, if all workers wait
  float partial_time;  // in steps, for all workers to write a row of partial results and merge it
  bool may_split;
  int tile_rows;  // the most that a tile stores

  // With a list. The capacities are for each unit.
  Piece* list;
  bool keeps_order;    // as every slot has a tile, and all are alike
  LastWave last_wave;  // those of them that are cut
  PieceCounts* counts;
  CutTile *uncut_tiles, *split_tiles;  // while it is made
  int partial_capacity, extra_piece_capacity;

  // Alike for all units. With teams, (whether it begins the tile, team, tile).
  MergeShare* merge_shares;

  // (partial row, unit). From row `first_carry` on, each worker has a tile for its legs' sums.
  RowSums* sums;
  float* outputs;
  int output_stride;
  int64_t first_carry;
};

struct PieceSchedule {
  Schedule schedule;
  PiecePlan plan;
};

}  // namespace flash
