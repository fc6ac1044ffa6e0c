#include "cuda/host/key_parts.h"

#include <cmath>
#include <numeric>

#include "core/blocks.h"

namespace flash::cuda {
namespace {

// The query heads that add to one gradient.
int group_of(const Problem& problem, const Kernel& kernel) {
  return keeps_keys_resident(kernel.pass) ? problem.group() : 1;
}

// Of one head.
int64_t count_tiles(const Problem& problem, const Kernel& kernel) {
  const Side& rows = keeps_keys_resident(kernel.pass) ? problem.keys : problem.queries;
  return tile_bound(problem, rows, kernel.tile_rows);
}

// How many of a KV head's query heads one thread block sums on chip: all of them, unless that
// leaves too few tiles to keep the machine busy.
int heads_summed_on_chip(const Problem& problem, int tile_rows, Machine machine) {
  if (problem.mask.heads > 1) return 1;  // each head has its own blocks
  const int64_t tiles = tile_bound(problem, problem.keys, tile_rows);
  for (int heads = problem.group(); heads > 1; --heads) {
    const bool fills = tiles * (problem.heads / heads) >= 3 * machine.resident_blocks;
    if (problem.group() % heads == 0 && fills) return heads;
  }
  return 1;
}

// In steps, for one query head.
struct TileLengths {
  int shortest, longest;
  double mean;
};

// Under a band they change evenly, so three tiles tell.
TileLengths lengths_of_tiles(const Problem& problem, const Kernel& kernel) {
  Band band = make_band(problem, problem.queries.rows, problem.keys.rows);
  if (keeps_keys_resident(kernel.pass)) band = band.transposed();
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
  const double waves = double(count_tiles(problem, kernel)) * problem.heads / part.heads_per_unit *
                       part.ways / machine.resident_blocks;
  const double share = double(part.heads_per_unit) / part.ways;
  const double even = waves * (lengths.mean * share + kTileSteps) +
                      kIdleShare * (lengths.longest - lengths.shortest) * share;
  const double in_waves = std::ceil(waves) * (lengths.shortest * share + kTileSteps);
  const double longest = ceil_div(lengths.longest, part.ways) * part.heads_per_unit + kTileSteps;
  const bool is_whole = part.heads_per_unit == group_of(problem, kernel) && part.ways == 1;
  const double summing = is_whole ? 0 : kTileSteps + waves * kColumnsPerSum / kernel.block_columns;
  return greater(greater(even, in_waves), longest) + summing;
}

// The widest heads read over twice as fast as DRAM delivers, so tiles must find in L2 what their
// neighbours have just read. Tiles of unequal length drift apart, and the further the more heads
// they walk. In a model of L2, two heads keep them close enough.
int most_heads_per_unit(const Problem& problem, const Kernel& kernel) {
  constexpr int kFewestQueries = 1024;  // from which partial sums cost less than the misses
  const bool is_wide = kernel.pass == Pass::kKeyGradient || kernel.pass == Pass::kValueGradient;
  if (!is_wide || !is_triangular(problem) || mean_rows(problem, problem.queries) < kFewestQueries) {
    return group_of(problem, kernel);
  }
  return std::gcd(problem.group(), 2);
}

}  // namespace

Part divide_tiles(const Problem& problem, const Kernel& kernel, Machine machine,
                  bool may_interleave) {
  const int group = group_of(problem, kernel), most_heads = most_heads_per_unit(problem, kernel);
  const bool is_band = !problem.keys.segment_ids && !problem.mask.cells && !problem.attention_chunk;
  if (!may_interleave || is_ragged(problem) || !is_band) {
    const int heads = heads_summed_on_chip(problem, kernel.tile_rows, machine);
    return {.heads_per_unit = lesser(heads, most_heads)};
  }
  // Unless `most_heads` needs more, this bounds the partial sums by the size of the GPU.
  constexpr int kMostWaves = 12, kMostParts = 64;
  const int64_t tiles = count_tiles(problem, kernel) * (problem.heads / group);
  const int most_parts = lesser<int64_t>(kMostWaves * machine.resident_blocks / tiles, kMostParts);
  const TileLengths lengths = lengths_of_tiles(problem, kernel);

  Part best{.heads_per_unit = most_heads};
  double least = time_of(problem, kernel, machine, lengths, best);
  for (int parts = 2; parts <= most_parts; ++parts) {
    // Heads divide a tile exactly, so they go first.
    const int runs = std::gcd(group, parts);
    const Part part{.heads_per_unit = group / runs, .ways = parts / runs};
    if (part.heads_per_unit > most_heads) continue;
    if (part.ways > (has_window(problem) ? 1 : lengths.longest)) continue;
    const double time = time_of(problem, kernel, machine, lengths, part);
    if (time < least) best = part, least = time;
  }
  return best;
}

LongTiles plan_long_tiles(const Problem& problem, const Kernel& kernel, Machine machine, Part part,
                          Workspace& workspace) {
  if (!problem.mask.cells || !keeps_keys_resident(kernel.pass) || problem.packed()) return {};
  // With a unit for each thread block, no tile that all heads share is longer than one's load.
  const int units = problem.heads / part.heads_per_unit;
  if (units >= machine.resident_blocks) return {};
  const int64_t tiles = count_tiles(problem, kernel);
  const int64_t steps =
      int64_t{ceil_div(problem.queries.rows, kernel.block_columns)} * part.heads_per_unit;
  const int64_t most_pieces = steps / LongTiles::kFewestSteps;
  if (most_pieces < 4) return {};  // of a tile. Two more launches would cost what they save.

  // Pieces as long as a thread block's load always fit, and the sums are bounded by the GPU's size.
  const int capacity = lesser<int64_t>(2 * machine.resident_blocks / units, tiles * most_pieces);
  return {.capacity = capacity,
          .steps = workspace.take<TileSteps>(tiles),
          .verdict = workspace.take<LongTiles::Verdict>(1),
          .pieces = workspace.take<LongTiles::Piece>(capacity),
          .blocks = workspace.take<Interval>(capacity * units)};
}

}  // namespace flash::cuda
