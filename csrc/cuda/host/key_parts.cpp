#include "cuda/host/key_parts.h"

#include <cmath>
#include <numeric>

#include "core/blocks.h"

namespace flash::cuda {
namespace {

// In steps, for one query head.
struct TileLengths {
  int shortest, longest;
  double mean;
};

// Under a band they change evenly, so three tiles tell.
TileLengths lengths_of_tiles(const Problem& problem, const Kernel& kernel) {
  const Band band = make_band(problem, problem.queries.rows, problem.keys.rows).transposed();
  const auto steps = [&](int row) {
    const Interval seen = Sight::of(band, row, kernel.tile_rows).of_any;
    return greater(blocks_of(seen, kernel.block_columns).size(), 1);
  };
  const int first = steps(0), middle = steps(band.rows / 2), last = steps(band.rows - 1);
  return {lesser(first, last), greater(greater(first, last), middle),
          (first + 2.0 * middle + last) / 4};
}

// An estimate in steps, fitted to an H100.
double time_of(const Problem& problem, const Kernel& kernel, Machine machine, TileLengths lengths,
               Part part) {
  constexpr double kTileSteps = 1.5;      // to begin and end one
  constexpr double kIdleShare = 0.27;     // of the tiles' spread in length, at the end of the pass
  constexpr double kColumnsPerSum = 220;  // whose GEMMs take as long as a tile's partial sums
  const double waves = double(tile_bound(problem, problem.keys, kernel.tile_rows)) * problem.heads /
                       part.heads_per_unit * part.ways / machine.resident_blocks;
  const double share = double(part.heads_per_unit) / part.ways;
  const double even = waves * (lengths.mean * share + kTileSteps) +
                      kIdleShare * (lengths.longest - lengths.shortest) * share;
  const double in_waves = std::ceil(waves) * (lengths.shortest * share + kTileSteps);
  const double longest = ceil_div(lengths.longest, part.ways) * part.heads_per_unit + kTileSteps;
  const bool is_whole = part.heads_per_unit == problem.group() && part.ways == 1;
  const double summing = is_whole ? 0 : kTileSteps + waves * kColumnsPerSum / kernel.block_columns;
  return greater(greater(even, in_waves), longest) + summing;
}

}  // namespace

Part divide_key_tiles(const Problem& problem, const Kernel& kernel, Machine machine,
                      bool may_interleave) {
  const int group = problem.group();
  const bool is_band = !problem.keys.segment_ids && !problem.mask.cells && !problem.attention_chunk;
  if (!may_interleave || is_ragged(problem) || !is_band) {
    return {.heads_per_unit = heads_summed_on_chip(problem, kernel.tile_rows, machine)};
  }
  // This bounds the partial sums by the size of the GPU.
  constexpr int kMostWaves = 12, kMostParts = 64;
  const int64_t tiles = tile_bound(problem, problem.keys, kernel.tile_rows) * problem.kv_heads;
  const int most_parts = lesser<int64_t>(kMostWaves * machine.resident_blocks / tiles, kMostParts);
  const TileLengths lengths = lengths_of_tiles(problem, kernel);

  Part best{.heads_per_unit = group};
  double least = time_of(problem, kernel, machine, lengths, best);
  for (int parts = 2; parts <= most_parts; ++parts) {
    // Heads divide a tile exactly, so they go first.
    const int runs = std::gcd(group, parts);
    const Part part{.heads_per_unit = group / runs, .ways = parts / runs};
    if (part.ways > (has_window(problem) ? 1 : lengths.longest)) continue;
    const double time = time_of(problem, kernel, machine, lengths, part);
    if (time < least) best = part, least = time;
  }
  return best;
}

}  // namespace flash::cuda
