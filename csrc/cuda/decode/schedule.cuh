// Divides a batch among the workers, on the device and from the true lengths.
//
// Every tile of every sequence is laid on one line, taking as many units as it costs, and each
// worker takes an equal run of that line (Stream-K: Osama et al., 2023). With `num_splits`, a
// tile takes fixed_pieces() units and a run is one unit, so its pieces depend on no other sequence.
// Each thread block works this out for itself, which is cheaper than another launch.
#pragma once

#include "core/sequence.h"
#include "cuda/common/fragment.cuh"
#include "cuda/decode/plan.h"

namespace flash::cuda::decode {

FLASH_DEVICE int warp() { return threadIdx.x / 32; }

// The part of one tile's keys that falls to one worker, or a leg of that.
struct Piece {
  QueryTile tile;
  Band band;
  Interval keys;
  int last_end;       // of the last leg's keys
  int first_slot;     // of the sequence in the cache
  bool poisoned;      // the sequence's bounds are out of range
  bool read_once;     // its keys will not be wanted again while they could still be in L2
  bool is_whole;      // no other worker has a part of the tile
  bool resumes;       // an earlier leg has left its partial results
  int first_partial;  // the row of those, and of the piece's own unless it is whole
  int job;            // the merge job that it files, or -1
  int later_units;    // of the tile, left to the next workers

  FLASH_DEVICE bool pauses() const { return keys.end < last_end; }
};

// What is left of a worker's run.
struct Run {
  int position, end;
  int length;    // of every worker's whole run
  int sequence;  // one that starts at or before the position
  int sequence_start;
};

template <class Config>
class Schedule {
 public:
  // `lengths` is a copy of the keys' used lengths, or null. One thread block of each worker files
  // its merge jobs.
  FLASH_DEVICE Schedule(const Params& params, const int32_t* lengths, int worker, bool files_jobs)
      : args_(params.args),
        plan_(params.plan),
        lengths_(lengths),
        worker_(worker),
        files_jobs_(files_jobs && params.plan.job_count > 0) {}

  // Called by a whole warp.
  FLASH_DEVICE Run find_run() const {
    const Problem& problem = args_.problem;
    if (args_.num_splits == 1 && !problem.packed() && !problem.queries.used) {
      const int tiles = ceil_div<unsigned>(problem.queries.rows * plan_.group.value(), kTileRows);
      return {worker_, worker_ + 1, 1, worker_ / tiles, worker_ / tiles * tiles};
    }
    // A 32-way search over running totals.
    Run run{};
    Interval candidates{0, problem.batch};
    for (bool first = true; first || candidates.end - candidates.begin > 1; first = false) {
      const Interval share = survey(candidates);
      if (first) run = run_within(__shfl_sync(kAllLanes, share.end, 31));
      if (run.position >= run.end) break;
      const bool reaches = run.sequence_start + share.end > run.position;
      const int owner = __ffs(__ballot_sync(kAllLanes, reaches)) - 1;
      run.sequence_start += __shfl_sync(kAllLanes, share.begin, owner);
      candidates = part_of(candidates, owner);
    }
    run.sequence = candidates.begin;
    return run;
  }

  // The rest is called by one thread. This and the next are false once the run is used up.
  FLASH_DEVICE bool take_piece_after(const Piece& piece, Run& run, Piece& next) const {
    if (!piece.pauses()) return take_piece(run, next);
    next = piece;
    next.keys = {piece.keys.end, lesser(piece.keys.end + kLegKeys, piece.last_end)};
    next.resumes = true;
    return true;
  }

  FLASH_DEVICE bool take_piece(Run& run, Piece& piece) const {
    if (run.position >= run.end) return false;
    Sequence sequence;
    while (true) {
      sequence = describe(run.sequence);
      if (run.sequence_start + sequence.cost() > run.position) break;
      run.sequence_start += sequence.cost();
      ++run.sequence;
    }
    const int units = sequence.tile_units;
    const int offset = run.position - run.sequence_start;
    const int turn = offset < units ? 0 : offset / units;
    const int first_unit = offset - turn * units;
    const int end_unit = lesser(units, first_unit + run.end - run.position);
    run.position += end_unit - first_unit;

    // Causal tiles grow along the sequence, so taking them from both ends evens out the runs.
    const int tile = turn & 1 ? sequence.tiles - 1 - (turn >> 1) : turn >> 1;
    const int first_row = tile * kTileRows;
    const int rows = lesser(sequence.band.rows * plan_.group.value() - first_row, kTileRows);
    const int first_token = plan_.group.divide(first_row).quotient;
    const int last_token = plan_.group.divide(first_row + rows - 1).quotient;
    const Interval seen = sequence.band.seen_by_any(first_token, last_token - first_token + 1);
    const int blocks = blocks_in(seen);
    const int unit_keys = (blocks <= units ? 1 : ceil_div(blocks, units)) * Config::kBlockKeys;

    piece.tile = {run.sequence, sequence.query_start, first_row, rows};
    piece.band = sequence.band;
    piece.last_end = lesser(seen.begin + end_unit * unit_keys, seen.end);
    piece.keys.begin = lesser(seen.begin + first_unit * unit_keys, seen.end);
    piece.keys.end = lesser(piece.keys.begin + kLegKeys, piece.last_end);
    piece.first_slot = sequence.first_slot;
    piece.poisoned = sequence.poisoned;
    piece.read_once = plan_.outgrows_l2 && sequence.tiles == 1;
    piece.later_units = units - end_unit;
    piece.is_whole = first_unit == 0 && end_unit == units;
    piece.resumes = false;
    piece.job = -1;
    if (args_.num_splits > 0) {
      const MergeJob job = fixed_job(run.sequence, sequence);
      piece.first_partial = job.first + first_unit * job.stride + first_row;
    } else if (first_unit > 0) {
      piece.first_partial = worker_ * plan_.tile_rows.value();
    } else {
      // A worker may finish one shared tile and begin another, so it has room for two.
      piece.first_partial = (plan_.workers.value() + worker_) * plan_.tile_rows.value();
      piece.job = plan_.jobs_by == JobsBy::kTile ? run.sequence * sequence.tiles + tile : worker_;
    }
    return true;
  }

  // The workspace is uninitialised, and a worker may begin no tile.
  FLASH_DEVICE void prepare_job() const {
    if (!files_jobs_ || worker_ >= plan_.job_count) return;
    if (plan_.jobs_by == JobsBy::kWorker) plan_.jobs[worker_].pieces = 0;
    if (plan_.jobs_by == JobsBy::kSequence)
      plan_.jobs[worker_] = fixed_job(worker_, describe(worker_));
  }

  // For a call that has NaN for all its results.
  FLASH_DEVICE void cancel_job() const {
    if (files_jobs_ && worker_ < plan_.job_count) plan_.jobs[worker_].pieces = 0;
  }

  FLASH_DEVICE void file_job(const Run& run, const Piece& piece) const {
    if (!files_jobs_ || piece.job < 0) return;
    const int rows = plan_.tile_rows.value();
    plan_.jobs[piece.job] = {piece.tile, 1 + ceil_div(piece.later_units, run.length),
                             piece.first_partial, worker_ * rows, rows};
  }

 private:
  static constexpr int kLegKeys = longest_leg(Config::kRow.types.out);

  struct Sequence {
    Band band;
    int query_start, first_slot;
    bool poisoned;
    int tiles, tile_units;

    FLASH_DEVICE int cost() const { return tiles * tile_units; }
  };

  static FLASH_DEVICE int blocks_in(Interval keys) {
    return ceil_div<unsigned>(greater(keys.end - keys.begin, 0), Config::kBlockKeys);
  }

  static FLASH_DEVICE Interval part_of(Interval sequences, int owner) {
    const int size = ceil_div<unsigned>(sequences.end - sequences.begin, 32);
    const int begin = sequences.begin + owner * size;
    return {begin, lesser(begin + size, sequences.end)};
  }

  FLASH_DEVICE Sequence describe(int index) const {
    const Problem& problem = args_.problem;
    const Span queries = span_of(problem.queries, index);
    Side all_keys = problem.keys;
    if (lengths_ && all_keys.used) all_keys.used = lengths_;
    const Span keys = span_of(all_keys, index, args_.cache.first_slots);
    const bool is_taken = plan_.share.has(queries.capacity, keys.length);
    const Band band =
        make_band(problem, is_taken ? queries.length : 0, keys.length, Config::kChunks);
    const int blocks = blocks_in(band.seen_by_any(0, band.rows));
    return {.band = band,
            .query_start = queries.start,
            .first_slot = keys.start,
            .poisoned = !keys.valid,
            .tiles = int(ceil_div<unsigned>(band.rows * plan_.group.value(), kTileRows)),
            .tile_units = args_.num_splits > 0
                              ? clamp(blocks, 1, fixed_pieces(args_.num_splits, band.rows))
                              : lesser(blocks + kTileOverheadUnits, plan_.most_units)};
  }

  // Each bound of FixedSplitBound leaves a sequence enough room, and so does the lesser.
  FLASH_DEVICE MergeJob fixed_job(int index, const Sequence& sequence) const {
    const Problem& problem = args_.problem;
    const int64_t earlier =
        problem.packed() ? sequence.query_start : int64_t{index} * problem.queries.rows;
    const int64_t split = lesser(earlier * plan_.fixed_pieces, int64_t{index} * kMostSplitQueries);
    const int first = (split + (plan_.has_legs ? earlier : 0)) * plan_.group.value();
    const int rows = sequence.band.rows * plan_.group.value();
    return {{index, sequence.query_start, 0, rows}, sequence.tile_units, first, first, rows};
  }

  // The stretch of the line that this lane's part of the sequences takes, from their start.
  FLASH_DEVICE Interval survey(Interval sequences) const {
    const Interval own = part_of(sequences, lane());
    int cost = 0;
#pragma unroll 1
    for (int index = own.begin; index < own.end; ++index) cost += describe(index).cost();
    const int end = running_sum(cost);
    return {end - cost, end};
  }

  FLASH_DEVICE Run run_within(int total) const {
    const int balanced = plan_.workers.divide(total + plan_.workers.value() - 1).quotient;
    const int length = args_.num_splits > 0 ? 1 : balanced;
    return {worker_ * length, lesser((worker_ + 1) * length, total), length, 0, 0};
  }

  const ForwardArgs& args_;
  const Plan& plan_;
  const int32_t* lengths_;
  int worker_;
  bool files_jobs_;
};

}  // namespace flash::cuda::decode
