// Chooses a pass's Schedule on the host, from sizes alone.
#pragma once

#include <stdexcept>

#include "core/schedule.h"
#include "core/workspace.h"

namespace flash {

struct Machine {
  int resident_blocks;  // that run at once
  int l2_bytes;
};

struct PassShape {
  bool keys_resident;
  int tile_rows, block_columns;
  int streamed_bytes;  // that one head reads or accumulates for each column
  int heads_per_unit = 1, ways = 1;
  int skippable_rows = 0;    // the first tile may start a multiple of this before row 0
  bool persistent = true;    // else the hardware hands out the tiles, as blocks
  bool reads_slots = false;  // whether the kernel can find its tile without a list
  LongTiles long_tiles{};
};

// Whether lengths are known only on the device.
inline bool is_ragged(const Problem& problem) {
  return problem.packed() || problem.queries.used || problem.keys.used;
}

// Of a sequence, with its padding. It is rounded down.
inline int64_t mean_rows(const Problem& problem, const Side& side) {
  return side.starts ? side.rows / greater(problem.batch, 1) : side.rows;
}

// Whether the visible diagonals are bounded on either side.
inline bool has_band(const Problem& problem) {
  return problem.lower > -kMaxRows || problem.upper < kMaxRows;
}

// On both sides.
inline bool has_window(const Problem& problem) {
  return problem.lower > -kMaxRows && problem.upper < kMaxRows;
}

// On just one, as under a causal mask, so that tiles grow from one end of a sequence to the other.
inline bool is_triangular(const Problem& problem) {
  return has_band(problem) && !has_window(problem);
}

// An upper bound on the tiles of one unit. Packed rows before the first sequence and after the
// last count as two more sequences.
inline int64_t tile_bound(const Problem& problem, const Side& side, int tile_rows) {
  if (problem.packed()) return side.rows / tile_rows + problem.batch + 2;
  return int64_t{problem.batch} * ceil_div(side.rows, tile_rows);
}

inline int64_t work_bound(const Schedule& schedule) {
  const int64_t tiles = schedule.list_capacity
                            ? schedule.list_capacity
                            : int64_t{schedule.batches.size()} * schedule.tiles_per_sequence;
  return (tiles + schedule.long_tiles.capacity) * schedule.units.size();
}

// Enough tiles to hide the DRAM traffic of the one that streams a block first.
inline int chunk_tiles(const Schedule& schedule) { return ceil_div(16, schedule.units_per_stream); }

// For tiles of unequal cost.
inline void plan_sections(const Problem& problem, const PassShape& shape, Machine machine,
                          Schedule& schedule) {
  const int64_t stream_bytes = int64_t{greater(schedule.columns_of(problem).rows, 1)} *
                               shape.streamed_bytes *
                               (shape.keys_resident ? shape.heads_per_unit : 1) / shape.ways;
  // Each half of L2 keeps its own copy of what it reads.
  const int64_t fit = machine.l2_bytes / 2 / stream_bytes * schedule.units_per_stream;
  // Under a causal mask, the rest of a section outlasts its longest tile from this size on.
  const int64_t balance = ceil_div(2 * machine.resident_blocks, schedule.tiles_per_sequence);
  schedule.section_slices =
      lesser<int64_t>(round_up<int64_t>(greater(fit, balance), schedule.units_per_stream),
                      schedule.batches.size() * schedule.units.size());
  // A stream that L2 cannot hold is shared only by tiles that run in step.
  if (fit == 0) schedule.chunk_tiles = chunk_tiles(schedule);
}

inline void plan_segments(const Problem& problem, int64_t tiles, Schedule& schedule,
                          Workspace& workspace) {
  if (!schedule.rows_of(problem).segment_ids) return;
  schedule.blocks_per_sequence =
      ceil_div(schedule.columns_of(problem).rows, schedule.block_columns);
  schedule.tile_segments = workspace.take<SegmentRange>(tiles);
  schedule.matching_blocks = workspace.take<MatchingBlocks>(tiles);
  schedule.block_segments =
      workspace.take<SegmentRange>(int64_t{problem.batch} * schedule.blocks_per_sequence);
}

inline void plan_maps(const Problem& problem, Schedule& schedule, Workspace& workspace) {
  const CellMask& mask = problem.mask;
  if (!mask.cells) return;
  const int tiles = schedule.tiles_per_sequence;
  const int64_t count = int64_t{mask.batch} * mask.heads * tiles;
  const int words = ceil_div(schedule.columns_of(problem).rows, 32 * schedule.block_columns);
  schedule.maps = {.words = workspace.take<BlockBits>(count * words),
                   .summaries = workspace.take<MapSummary>(count),
                   .words_per_map = words,
                   .batch_stride = mask.batch > 1 ? mask.heads * tiles : 0,
                   .head_stride = mask.heads > 1 ? tiles : 0};
}

// `batches` and `units` select a part of the pass. Device arrays are taken from `workspace`.
inline Schedule plan_pass(const Problem& problem, const PassShape& shape, Interval batches,
                          Interval units, Machine machine, Workspace& workspace) {
  const Side& rows = shape.keys_resident ? problem.keys : problem.queries;
  const int64_t tiles = tile_bound(problem, rows, shape.tile_rows);
  if (tiles * units.size() > kMaxRows) {
    throw std::invalid_argument("the call has over 2^29 tiles; split the batch");
  }

  Schedule schedule{
      .keys_resident = shape.keys_resident,
      .tile_rows = shape.tile_rows,
      .block_columns = shape.block_columns,
      .batches = batches,
      .units = units,
      .heads_per_unit = shape.heads_per_unit,
      .ways = shape.ways,
      .units_per_stream =
          shape.keys_resident ? 1 : lesser(problem.group() / shape.heads_per_unit, units.size()),
      .chunk_tiles = 1,
      .tiles_per_sequence = ceil_div(rows.rows, shape.tile_rows),
      .last_tile_first = shape.keys_resident ? problem.lower > -kMaxRows : problem.upper < kMaxRows,
      .batch_within_head = problem.bias.data && problem.bias.batch_stride == 0,
      .long_tiles = shape.long_tiles};

  schedule.section_slices = schedule.units_per_stream;
  const bool even = !has_band(problem) && !problem.attention_chunk && !rows.segment_ids;
  if (is_ragged(problem) || problem.mask.cells) {
    schedule.list_capacity =
        problem.packed() ? tiles : batches.size() * schedule.tiles_per_sequence;
    // Tiles that all run at once need no order, which spares a launch.
    if (!shape.reads_slots || work_bound(schedule) >= machine.resident_blocks) {
      schedule.list = workspace.take<Tile>(schedule.list_capacity);
      schedule.list_size = workspace.take<int>(2);
    }
    schedule.thread_blocks = machine.resident_blocks;
    schedule.chunk_tiles = chunk_tiles(schedule);
  } else if (!even) {
    plan_sections(problem, shape, machine, schedule);
    if (shape.skippable_rows && schedule.last_tile_first && !rows.segment_ids) {
      const int spare_rows = schedule.tiles_per_sequence * shape.tile_rows - rows.rows;
      schedule.first_row = -(spare_rows / shape.skippable_rows * shape.skippable_rows);
    }
  }
  if (shape.keys_resident && has_window(problem) && !problem.mask.cells) {
    const int reach = greater(problem.upper - problem.lower, 0) + shape.tile_rows;
    schedule.window_blocks = ceil_div(reach, shape.block_columns);
  }
  if (shape.persistent && work_bound(schedule) >= machine.resident_blocks) {
    schedule.ticket_counter = workspace.take<int>(1);
  }
  plan_segments(problem, tiles, schedule, workspace);
  plan_maps(problem, schedule, workspace);
  return schedule;
}

}  // namespace flash
