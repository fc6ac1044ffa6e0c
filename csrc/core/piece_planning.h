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
  if (problem.rng_state) return 1;  // the columns' dropout keys differ from head to head
  const int64_t mean = problem.packed() ? problem.queries.rows / greater(problem.batch, 1)
                                        : problem.queries.rows;
  const int tokens = batch_invariant ? 1 : greater<int64_t>(mean, 1);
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
  const int64_t band = int64_t{problem.upper} - problem.lower + tokens;
  return clamp<int64_t>(band, 0, problem.keys.rows);
}

struct PieceSchedule {
  Schedule schedule;
  PiecePlan plan;
};

inline PieceSchedule plan_pieces(const Problem& problem, int num_splits, Share share, TileShape shape,
                                 Machine machine, Workspace& workspace) {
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

  // Without a list each worker's share is fixed, so one multiprocessor is left for other streams.
  const bool listed = num_splits > 0 || slots * units >= machine.resident_blocks;
  const int keys = visible_keys(problem, tokens);
  const int blocks = ceil_div(keys, shape.block_columns) + (keys < problem.keys.rows);
  const int workers = lesser<int64_t>(machine.resident_blocks - !listed,
                                      slots * units * greater(blocks, 1));

  int64_t partial_tokens, extra_pieces;
  if (num_splits > 0) {
    const auto bound = FixedSplitBound::of(problem, num_splits, blocks);
    partial_tokens = bound.partial_tokens;
    extra_pieces = partial_tokens ? partial_tokens / tokens + int64_t{problem.batch} * bound.pieces : 0;
  } else {
    // A merge takes about as long as two steps, and tiles of a size balance once they are many.
    constexpr int kFewBlocks = 3;
    const bool are_many = !is_ragged(problem) && slots * units >= 8 * workers;
    extra_pieces = blocks <= kFewBlocks || are_many ? 0 : kMostUnlistedPieces * workers / units + 1;
    partial_tokens = lesser(lesser(2 * extra_pieces, extra_pieces + slots) * lesser(tokens, problem.queries.rows),
                            problem.stored_batch() * problem.queries.rows * blocks);
  }
  if (extra_pieces == 0) partial_tokens = 0;
  if (greater(slots + extra_pieces, partial_tokens * heads) * units > kMaxRows) {
    throw std::invalid_argument("the call has over 2^29 tiles; split the batch");
  }

  // An H100 multiplies about 230 rows in the time that their keys and values take to arrive.
  constexpr float kRowsToHideMemory = 230.f;
  PiecePlan plan{.num_splits = num_splits,
                 .workers = workers,
                 .block_wait = kRowsToHideMemory / shape.rows,
                 .partial_capacity = int(partial_tokens * heads),
                 .extra_piece_capacity = int(extra_pieces),
                 .output_stride = shape.value_dim,
                 .first_carry = partial_tokens * heads * units};
  if (listed) plan.list = workspace.take<Piece>(slots + extra_pieces);
  if (listed || extra_pieces) plan.counts = workspace.take<PieceCounts>(1);
  plan.split_tiles = workspace.take<CutTile>(lesser(slots, extra_pieces));
  const bool has_legs = blocks > longest_leg(problem.types.out) / shape.block_columns;
  const int64_t rows = plan.first_carry + (has_legs ? workers * shape.rows : 0);
  plan.sums = workspace.take<RowSums>(rows);
  plan.outputs = workspace.take<float>(rows * shape.value_dim);
  plan_segments(problem, slots, schedule, workspace);
  return {schedule, plan};
}

}  // namespace flash
