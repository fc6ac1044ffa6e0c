// Divides a batch among the workers, on the device and from the true lengths.
//
// Every tile of every sequence is laid on one line, taking as many units as it costs, and each
// worker takes an equal run of that line (Stream-K: Osama et al., 2023). With `num_splits`, a
// tile takes that many units and a run is one unit, so its pieces depend on no other sequence.
// Each thread block works this out for itself, which is cheaper than another launch.
#pragma once

#include "core/mask.h"
#include "cuda/decode/plan.h"
#include "cuda/fragment.cuh"

namespace flash::cuda::decode {

FLASH_DEVICE int warp() { return threadIdx.x / 32; }

// The part of one tile's keys that falls to one worker.
struct Piece {
  QueryTile tile;
  Band band;
  Interval keys;
  int first_slot;    // of the sequence in the cache
  bool poisoned;     // the sequence's bounds are out of range
  int partial_slot;  // or -1 if the piece is the whole tile
};

// What is left of a worker's run.
struct Run {
  int64_t position, end;
  int length;    // of every worker's whole run, capped at more than any tile's
  int sequence;  // one that starts at or before the position
  int64_t sequence_start;
};

template <class Config>
class Schedule {
 public:
  // One thread block of each worker files its merge jobs.
  FLASH_DEVICE Schedule(const Params& params, int worker, bool files_jobs)
      : args_(params.args),
        plan_(params.plan),
        worker_(worker),
        files_jobs_(files_jobs && params.plan.job_count > 0) {}

  // The workspace is uninitialised, and a worker may begin no tile.
  FLASH_DEVICE void clear_job() const {
    if (files_jobs_ && !plan_.jobs_by_tile) plan_.jobs[worker_].pieces = 0;
  }

  // Called by a whole warp.
  FLASH_DEVICE Run find_run() const {
    const int batch = args_.forward.problem.batch;
    if (costs_are_equal()) {
      const int64_t cost = describe(0).cost();
      Run run = run_within(cost * batch);
      run.sequence = run.position / cost;
      run.sequence_start = run.sequence * cost;
      return run;
    }
    // A 32-way search over running totals.
    Run run{};
    Interval candidates{0, batch};
    for (bool first = true; first || candidates.end - candidates.begin > 1; first = false) {
      const Share share = survey(candidates);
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

  // Called by one thread. False once the run is used up.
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
    const int turn = (run.position - run.sequence_start) / units;
    const int first_unit = run.position - run.sequence_start - int64_t{turn} * units;
    const int end_unit = lesser<int64_t>(units, first_unit + run.end - run.position);
    run.position += end_unit - first_unit;

    // Causal tiles grow along the sequence, so taking them from both ends evens out the runs.
    const int tile = turn % 2 ? sequence.tiles - 1 - turn / 2 : turn / 2;
    const int group = args_.forward.problem.group();
    const int first_row = tile * kTileRows;
    const int rows = lesser(sequence.band.rows * group - first_row, kTileRows);
    const int first_token = first_row / group;
    const int tokens = (first_row + rows - 1) / group - first_token + 1;
    const Interval seen = sequence.band.seen_by_any(first_token, tokens);
    const auto key_at = [&](int unit) {
      return seen.begin + int(int64_t{blocks_in(seen)} * unit / units) * Config::kBlockKeys;
    };

    const int opening_slot = end_unit < units ? worker_ + plan_.opening_slot_offset : -1;
    piece = Piece{.tile = {run.sequence, sequence.query_start, first_row, rows},
                  .band = sequence.band,
                  .keys = {key_at(first_unit), lesser(key_at(end_unit), seen.end)},
                  .first_slot = sequence.first_slot,
                  .poisoned = sequence.poisoned,
                  .partial_slot = first_unit == 0 ? opening_slot : worker_};
    if (files_jobs_ && first_unit == 0) {
      const int job = plan_.jobs_by_tile ? run.sequence * sequence.tiles + tile : worker_;
      plan_.jobs[job] = {piece.tile, worker_, 1 + ceil_div(units - end_unit, run.length)};
    }
    return true;
  }

 private:
  struct Sequence {
    Band band;
    int query_start, first_slot;
    bool poisoned;
    int tiles, tile_units;

    FLASH_DEVICE int64_t cost() const { return int64_t{tiles} * tile_units; }
  };

  // A stretch of the line, counted from the start of the surveyed sequences.
  struct Share {
    int64_t begin, end;
  };

  static FLASH_DEVICE int blocks_in(Interval keys) {
    return ceil_div(greater(keys.end - keys.begin, 0), Config::kBlockKeys);
  }

  static FLASH_DEVICE Interval part_of(Interval sequences, int owner) {
    const int size = ceil_div(sequences.end - sequences.begin, 32);
    const int begin = sequences.begin + owner * size;
    return {begin, lesser(begin + size, sequences.end)};
  }

  FLASH_DEVICE bool costs_are_equal() const {
    const Problem& problem = args_.forward.problem;
    const bool equal_keys = problem.batch == 1 || !(problem.keys.used || args_.cache.first_slots);
    return !problem.packed() && (args_.num_splits > 0 || equal_keys);
  }

  // Query offsets have been checked by now.
  FLASH_DEVICE Sequence describe(int index) const {
    const Problem& problem = args_.forward.problem;
    const CacheLayout& cache = args_.cache;
    const int query_start = problem.packed() ? problem.queries.starts[index] : 0;
    const int query_end =
        problem.packed() ? problem.queries.starts[index + 1] : problem.queries.rows;
    const int first_slot = cache.first_slots ? cache.first_slots[index] : 0;
    const int end_slot = problem.keys.used ? problem.keys.used[index] : cache.capacity();
    const bool poisoned = first_slot < 0 || end_slot < first_slot || end_slot > cache.capacity();
    const Band band =
        make_band(problem, query_end - query_start, poisoned ? 0 : end_slot - first_slot);
    const int balanced_units = blocks_in(band.seen_by_any(0, band.rows)) + kTileOverheadUnits;
    return {.band = band,
            .query_start = query_start,
            .first_slot = poisoned ? 0 : first_slot,
            .poisoned = poisoned,
            .tiles = ceil_div(band.rows * problem.group(), kTileRows),
            .tile_units = args_.num_splits > 0 ? args_.num_splits : balanced_units};
  }

  // Where this lane's part of the sequences lies.
  FLASH_DEVICE Share survey(Interval sequences) const {
    const Interval own = part_of(sequences, lane());
    int64_t cost = 0;
#pragma unroll 2
    for (int index = own.begin; index < own.end; ++index) cost += describe(index).cost();
    int64_t end = cost;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane() >= distance) end += earlier;
    }
    return {end - cost, end};
  }

  FLASH_DEVICE Run run_within(int64_t total) const {
    const int64_t balanced =
        greater<int64_t>(ceil_div<int64_t>(total, plan_.workers), kShortestRun);
    const int64_t length = args_.num_splits > 0 ? 1 : balanced;
    return {.position = worker_ * length,
            .end = lesser((worker_ + 1) * length, total),
            .length = int(lesser<int64_t>(length, kMaxRows))};
  }

  const DecodeArgs& args_;
  const Plan& plan_;
  int worker_;
  bool files_jobs_;
};

}  // namespace flash::cuda::decode
