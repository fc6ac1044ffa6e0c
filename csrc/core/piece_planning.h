// Sizes the schedule of a forward that splits keys. The device cuts the pieces, from true lengths.
#pragma once

#include "core/pieces.h"
#include "core/planning.h"

namespace flash {

struct TileShape {
  int rows, block_columns, value_dim;
};

// How many heads of a group share a tile: the number that makes the fewest tiles.
inline int packed_heads(const Problem& problem, int tile_rows, bool batch_invariant) {
  // The columns' dropout keys differ from head to head, and a Mask's cells are one head's.
  if (problem.rng_state || problem.mask.cells) return 1;
  const int tokens = batch_invariant ? 1 : greater<int64_t>(mean_rows(problem, problem.queries), 1);
  const auto tiles = [&](int heads) {
    return int64_t{ceil_div(tokens, tile_rows / heads)} * (problem.group() / heads);
  };
  int best = 1;
  for (int heads = 2; heads <= lesser(problem.group(), tile_rows); ++heads) {
    // One stream for the whole group is worth a few empty rows.
    if (problem.group() % heads == 0 && 15 * tiles(heads) <= 16 * tiles(best)) best = heads;
  }
  return best;
}

// The most keys that a tile of `tokens` can see.
inline int visible_keys(const Problem& problem, int tokens) {
  int64_t band = int64_t{problem.upper} - problem.lower + tokens;
  if (problem.attention_chunk) band = lesser(band, 2 * int64_t{problem.attention_chunk} + tokens);
  return clamp<int64_t>(band, 0, problem.keys.rows);
}

// How many teams the call should have, or 0 if a list would gain more than it costs.
inline int teams_for(const Problem& problem, const Schedule& schedule, int blocks,
                     Machine machine) {
  constexpr double kListSteps = 3;
  // Shares are fixed, so one multiprocessor is left to other streams.
  const int64_t members = int64_t{schedule.tiles_per_sequence} * schedule.units.size();
  const int64_t line = int64_t{problem.batch} * Teams::length_of({0, blocks});
  const int teams = (machine.resident_blocks - 1) / members;
  if (problem.packed() || problem.mask.cells || line > kMaxRows || teams == 0) return 0;

  // Whole tiles then balance well enough, and spare most of the merge.
  if (2 * members * problem.batch >= 5 * machine.resident_blocks) return 0;

  // Early tiles of a causal sequence have less to do, and so do all if they wait for memory.
  const double hidden =
      has_band(problem)
          ? lesser(0.5 * problem.queries.rows / (greater(blocks, 1) * schedule.block_columns), 0.5)
          : 0;
  const double slack = schedule.tiles_per_sequence == 1 ? 1.4 : 1.05;
  const double busy = double(teams * members) / machine.resident_blocks * (1 - hidden) * slack;
  const bool pays = double(line) / teams * (1 - busy) <= kListSteps;
  return pays ? lesser<int64_t>(
                    teams, ceil_div<int64_t>(line, Teams::for_line(teams, 0).run) + problem.batch)
              : 0;
}

// Whether the sizes alone say that all tiles take about as long.
inline bool has_like_tiles(const Problem& problem, const Schedule& schedule) {
  const bool banded = has_band(problem) || problem.attention_chunk;
  return !is_ragged(problem) && !problem.mask.cells &&
         (!banded || problem.queries.rows <= 2 * schedule.block_columns);
}

// Whether every tile has every block, unless a cache says where its sequences begin.
inline bool has_equal_tiles(const Problem& problem) {
  return !is_ragged(problem) && !has_band(problem) && !problem.attention_chunk &&
         !problem.mask.cells && !problem.keys.segment_ids;
}

// In steps, to begin and end a piece.
inline constexpr double kPieceSteps = 3.5;

struct TimedWave {
  LastWave cut;
  double steps;  // of the whole call
};

// For equal tiles that fill at least one wave.
inline TimedWave plan_last_wave(int64_t slots, int units, int blocks, int workers) {
  constexpr int kFewestBlocks = 3, kMostPieces = 16;
  constexpr double kMergeSteps = 5,
                   kPartialSteps = 3;  // for any merge, and for each wave of pieces
  const int64_t waves = slots * units / workers;
  const int left = slots * units % workers, tiles = ceil_div(left, units);
  const double full_waves = waves * (blocks + kPieceSteps);
  TimedWave best{{}, full_waves + (left ? blocks + kPieceSteps : 0)};
  for (int pieces = 2; pieces <= lesser(blocks / kFewestBlocks, kMostPieces); ++pieces) {
    const double steps =
        full_waves + kMergeSteps +
        ceil_div(left * pieces, workers) * (ceil_div(blocks, pieces) + kPieceSteps) +
        kPartialSteps * tiles * units * pieces / workers;
    if (steps < best.steps) best = {{tiles, pieces}, steps};
  }
  return best;
}

inline PieceSchedule plan_pieces(const ForwardArgs& args, Share share, TileShape shape,
                                 Machine machine, Workspace& workspace) {
  const Problem& problem = args.problem;
  const int num_splits = args.num_splits;
  const int heads = packed_heads(problem, shape.rows, num_splits > 0);
  const int tokens = shape.rows / heads, units = problem.heads / heads;
  const int64_t slots = tile_bound(problem, problem.queries, tokens);
  Schedule schedule{.tile_rows = tokens,
                    .block_columns = shape.block_columns,
                    .batches = {0, problem.batch},
                    .units = {0, units},
                    .heads_per_unit = heads,
                    .units_per_stream = problem.group() / heads,
                    .tiles_per_sequence = ceil_div(problem.queries.rows, tokens),
                    .list_capacity = int(slots),
                    .share = share};
  schedule.chunk_tiles = chunk_tiles(schedule);

  const int keys = visible_keys(problem, problem.queries.rows);
  const int blocks = ceil_div(keys, shape.block_columns) + (keys < problem.keys.rows);
  // An H100 multiplies about 230 rows in the time that their keys and values take to arrive.
  constexpr float kRowsToHideMemory = 230.f;
  // And it writes and merges a row of partial results in the time of this many scores.
  constexpr float kScoresPerPartial = 420.f;
  PiecePlan plan{.num_splits = num_splits,
                 .teams = num_splits ? 0 : teams_for(problem, schedule, blocks, machine),
                 .block_wait = kRowsToHideMemory / shape.rows,
                 .partial_time = kScoresPerPartial / (shape.rows * shape.block_columns),
                 .tile_rows = lesser(tokens, problem.queries.rows) * heads,
                 .output_stride = shape.value_dim};

  const bool cuts_last_wave = !plan.teams && !num_splits && has_equal_tiles(problem) &&
                              !args.cache.first_slots && slots * units > machine.resident_blocks;
  int64_t partial_rows, extra_pieces = 0, split_tiles;
  if (plan.teams) {
    plan.workers = plan.teams * schedule.tiles_per_sequence * units;
    split_tiles =
        plan.teams > 1 && blocks > 2 * Teams::kSlack ? plan.teams * schedule.tiles_per_sequence : 0;
    partial_rows = 2 * split_tiles * plan.tile_rows;
  } else if (num_splits > 0) {
    const auto [pieces, partial_tokens] = FixedSplitBound::of(problem, num_splits, blocks);
    if (pieces > 1) extra_pieces = partial_tokens / tokens + int64_t{problem.batch} * pieces;
    partial_rows = partial_tokens * heads;
  } else if (cuts_last_wave) {
    plan.last_wave = plan_last_wave(slots, units, blocks, machine.resident_blocks).cut;
    const auto [tiles, pieces] = plan.last_wave;
    extra_pieces = tiles * (pieces - 1);
    partial_rows = tiles * pieces * plan.tile_rows;
  } else {
    // A merge takes about as long as two steps, and tiles of a size balance once they are many.
    constexpr int kFewBlocks = 3, kPiecesPerWorker = 4;
    const bool are_many = !is_ragged(problem) && !problem.mask.cells &&
                          slots * units >= 2 * kPiecesPerWorker * machine.resident_blocks;
    if (blocks > kFewBlocks && !are_many)
      extra_pieces = kPiecesPerWorker * machine.resident_blocks / units + 1;
    partial_rows = lesser((extra_pieces + lesser(extra_pieces, slots)) * plan.tile_rows,
                          problem.statistic_count() / units * blocks);
  }
  if (greater(slots + extra_pieces, partial_rows) * units > kMaxRows) {
    throw std::invalid_argument("the call has over 2^29 tiles; split the batch");
  }
  if (!plan.teams) {
    split_tiles = lesser(slots, extra_pieces);
    plan.workers = lesser<int64_t>(machine.resident_blocks, slots * units * greater(blocks, 1));
    plan.list = workspace.take<Piece>(slots + extra_pieces);
    plan.keeps_order = cuts_last_wave || (extra_pieces == 0 && has_like_tiles(problem, schedule));
    plan.counts = workspace.take<PieceCounts>(1);
    plan.uncut_tiles = workspace.take<CutTile>(plan.keeps_order ? 0 : slots);
    plan.split_tiles = workspace.take<CutTile>(split_tiles);
    plan.partial_capacity = partial_rows;
    plan.extra_piece_capacity = extra_pieces;
  }
  plan.may_split = split_tiles > 0;
  plan.merge_shares =
      workspace.take<MergeShare>(split_tiles + (plan.teams ? split_tiles : extra_pieces));
  plan.first_carry = partial_rows * units;
  const bool has_legs = blocks > longest_leg(problem.types.out) / shape.block_columns;
  const int64_t rows = plan.first_carry + (has_legs ? plan.workers * shape.rows : 0);
  plan.sums = workspace.take<RowSums>(rows);
  plan.outputs = workspace.take<float>(rows * shape.value_dim);
  plan_segments(problem, slots, schedule, workspace);
  plan_maps(problem, schedule, workspace);
  return {schedule, plan};
}

}  // namespace flash
