// Which rows a workgroup owns, and which rows of the other side they see.
//
// Every row of the resident side has exactly one owner, padding too.
#pragma once

#include "core/blocks.h"
#include "core/sequence.h"
#include "hip/gemm.h"

namespace flash::hip {

// Decides once per packed call whether `starts` can be searched.
struct CheckStarts {
  using Params = Launch<Problem>;
  using Shared = Vote;
  static constexpr int kWavesPerSimd = 1;

  static FLASH_DEVICE void run(const Params& params, Vote& vote) {
    const Problem& problem = params.args;
    bool bad = false;
    for (int sequence = thread_index(); sequence < problem.batch; sequence += kThreads) {
      bad |= !has_valid_bounds(problem.queries, sequence);
      bad |= !has_valid_bounds(problem.keys, sequence);
    }
    *params.scratch.bad_starts = vote.any(bad);
  }
};

// Where a tile lies. Padding, and what a bad index touches, has no used tokens.
struct TilePosition {
  int sequence;
  bool in_sequence;
  Span tokens;
  int index;  // among the tiles of those tokens
};

// Cuts one side into tiles of `tile_rows` rows, where each token makes `rows_per_token` rows.
//
// A packed tensor is batch + 2 runs of tokens: the padding before the first sequence, the
// sequences, and the padding after the last. Numbering run r's tiles from r plus the whole tiles
// before it leaves room for all of them, so a tile finds its run by bisection, with no table and no
// maximum length. Some tiles are idle: their index lies beyond their tokens.
struct TileFinder {
  const Problem& problem;
  const Side& side;
  int tile_rows, rows_per_token;

  FLASH_DEVICE int tiles_in(int tokens) const {
    return ceil_div(tokens * rows_per_token, tile_rows);
  }

  FLASH_DEVICE TilePosition find(int tile, const Scratch& scratch) const {
    if (!problem.packed()) {
      const int tiles = tiles_in(side.rows);
      return {tile / tiles, true, span_of(side, tile / tiles), tile % tiles};
    }
    if (*scratch.bad_starts) {
      return {0, false, {0, 0, side.rows, false}, lesser(tile, tiles_in(side.rows))};
    }
    const int run = run_of(tile), index = tile - first_tile(run);
    if (run >= 1 && run <= problem.batch) return {run - 1, true, span_of(side, run - 1), index};
    return {0, false, {begin(run), 0, begin(run + 1) - begin(run), true}, index};
  }

  // For queries. Under a causal mask the last take longest, so they start first.
  FLASH_DEVICE int longest_first(const TilePosition& tile) const {
    const int tiles = tiles_in(tile.tokens.capacity);
    return tile.index < tiles ? tiles - 1 - tile.index : tile.index;
  }

 private:
  FLASH_DEVICE int begin(int run) const {
    if (run == 0) return 0;
    const int rows = side.rows;  // or one flat load would serve both cases
    return run > problem.batch + 1 || problem.batch == 0 ? rows : side.starts[run - 1];
  }

  FLASH_DEVICE int first_tile(int run) const {
    return begin(run) * rows_per_token / tile_rows + run;
  }

  FLASH_DEVICE int run_of(int tile) const {
    int low = 0, high = problem.batch + 2;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (first_tile(middle) <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

template <class C>
FLASH_DEVICE const Side& resident_side(const Problem& problem) {
  return C::kKeysResident ? problem.keys : problem.queries;
}

template <class C>
FLASH_DEVICE const Side& streamed_side(const Problem& problem) {
  return C::kKeysResident ? problem.queries : problem.keys;
}

// One workgroup's tile of one head. Rows count from the start of their sequence.
template <class C>
struct Assignment {
  int kv_head;
  int head;  // of the resident side
  int sequence;
  Span resident, streamed = {};
  int tile_first, wave_first;
  Band band;  // with the resident side as rows

  FLASH_DEVICE Assignment(const Problem& problem, const Scratch& scratch, const Grid& grid) {
    const Grid::Place place = grid.place_of(workgroup_index());
    kv_head = place.kv_head;
    head = kv_head * grid.members + place.member;

    const TileFinder finder = {problem, resident_side<C>(problem), C::kResidentRows, 1};
    const TilePosition tile = finder.find(place.tile, scratch);
    sequence = tile.sequence;
    resident = tile.tokens;
    if (tile.in_sequence) {
      streamed = span_of(streamed_side<C>(problem), sequence);
      if (!streamed.valid) resident = {resident.start, 0, resident.capacity, false};
    }
    tile_first = (C::kKeysResident ? tile.index : finder.longest_first(tile)) * C::kResidentRows;
    wave_first = tile_first + wave_index() * C::kWaveRows;
    band = make_band(problem, queries().length, keys().length, /*takes_chunks=*/C::kGeneral);
    if (C::kKeysResident) band = band.transposed();
  }

  FLASH_DEVICE bool idle() const { return tile_first >= resident.capacity; }
  FLASH_DEVICE const Span& queries() const { return C::kKeysResident ? streamed : resident; }
  FLASH_DEVICE const Span& keys() const { return C::kKeysResident ? resident : streamed; }

  // The resident token that this lane works on in a block.
  FLASH_DEVICE int token(int block) const { return wave_first + block * kBlock + lane_in_group(); }
  FLASH_DEVICE bool is_used(int block) const { return token(block) < resident.length; }

  FLASH_DEVICE Interval seen() const {
    return Sight::of(band, tile_first, C::kResidentRows).of_any;
  }
  FLASH_DEVICE Sight wave_sight() const { return Sight::of(band, wave_first, C::kWaveRows); }

  FLASH_DEVICE GlobalRows query_rows(const HeadTensor& tensor, int of_head, int channels) const {
    return rows(tensor, queries().start, queries().length, of_head, channels);
  }
  FLASH_DEVICE GlobalRows key_rows(const HeadTensor& tensor, int channels) const {
    return rows(tensor, keys().start, keys().length, kv_head, channels);
  }

  FLASH_DEVICE ResidentRows<C> load(const HeadTensor& tensor, int channels) const {
    const GlobalRows source = rows(tensor, resident.start, resident.length, head, channels);
    return ResidentRows<C>([&](int block) { return source[token(block)]; });
  }

  FLASH_DEVICE int64_t statistic_index(const Problem& problem, int of_head, int query) const {
    return problem.statistic_index(sequence, of_head, queries().start + query);
  }

  // This lane's row of a result, and what it gets if it is not used: NaN after a bad index.
  FLASH_DEVICE GlobalRow target(const HeadTensor& tensor, int channels, int block) const {
    return rows(tensor, resident.start, resident.capacity, head, channels)[token(block)];
  }
  FLASH_DEVICE float filler(float if_valid) const { return resident.valid ? if_valid : kNaN; }

  FLASH_DEVICE void store(const HeadTensor& tensor, int channels, const Accumulator<C>& sums,
                          int block, float factor) const {
    sums.store(block, target(tensor, channels, block), factor, is_used(block), filler(0.f));
  }

  // One value for each resident query, with `absent` for padding.
  FLASH_DEVICE void store_statistic(float* values, const Problem& problem, int block, float value,
                                    float absent) const {
    if (lane_group() != 0 || token(block) >= resident.capacity) return;
    values[statistic_index(problem, head, token(block))] = is_used(block) ? value : filler(absent);
  }

 private:
  FLASH_DEVICE GlobalRows rows(const HeadTensor& tensor, int start, int count, int of_head,
                               int channels) const {
    return {GlobalRow::at(tensor, sequence, start, of_head, channels).data, tensor.row_stride,
            count, channels};
  }
};

}  // namespace flash::hip
