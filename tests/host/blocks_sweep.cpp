// Holds core/blocks.h against the mask's definition, and prints the first block that differs.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "core/blocks.h"

using namespace flash;

namespace {

constexpr int kRows = 8, kColumns = 6;

struct Call {
  Problem problem;
  bool keys_resident, backward;
  int rows, columns;
  std::vector<int64_t> row_ids, column_ids;  // empty without segments

  bool in_band(int row, int column) const {
    const int i = keys_resident ? column : row, j = keys_resident ? row : column;
    const int extra_keys = keys_resident ? rows - columns : columns - rows;
    const int distance = j - i - (problem.bottom_right ? extra_keys : 0);
    const auto chunk_of = [&](int position) {
      return std::floor(double(position) / problem.attention_chunk);
    };
    return column < columns && problem.lower <= distance && distance <= problem.upper &&
           (!problem.attention_chunk || chunk_of(j) == chunk_of(j - distance));
  }
  bool in_segment(int row, int column) const {
    return row_ids.empty() || column >= columns || row_ids[row] == column_ids[column];
  }
};

SegmentRange range_of(const std::vector<int64_t>& ids, int first, int count) {
  const auto end = ids.begin() + lesser<int>(first + count, ids.size());
  return {*std::min_element(ids.begin() + first, end), *std::max_element(ids.begin() + first, end)};
}

int counts[3];  // hidden, masked, full

void check_tile(const Call& call, int first_row, int seed) {
  const int blocks = ceil_div(call.columns, kColumns), index = greater(first_row, 0) / kRows;
  Schedule schedule{.tiles_per_sequence = ceil_div(call.rows, kRows),
                    .blocks_per_sequence = blocks};
  std::vector<SegmentRange> tile_ranges(index + 1), block_ranges;
  std::vector<MatchingBlocks> matching(index + 1, {{blocks, 0}, {0, 0}});
  if (!call.row_ids.empty()) {
    tile_ranges[index] = range_of(call.row_ids, first_row, kRows);
    for (int block = 0; block < blocks; ++block) {
      block_ranges.push_back(range_of(call.column_ids, block * kColumns, kColumns));
      if (!tile_ranges[index].may_match(block_ranges.back())) continue;
      auto& [in_part, wholly] = matching[index];
      in_part = {lesser(in_part.begin, block), block + 1};
      if (!tile_ranges[index].all_match(block_ranges.back())) continue;
      wholly = {wholly.end == block ? wholly.begin : block, block + 1};
    }
    schedule.tile_segments = tile_ranges.data();
    schedule.block_segments = block_ranges.data();
    schedule.matching_blocks = matching.data();
  }
  const Tile tile{0, first_row, 0, call.rows, call.rows, 0, call.columns, false};
  const Band band = band_of(call.problem, tile, call.keys_resident, /*takes_chunks=*/true);
  const TileBlocks<kRows, kColumns, true> classifier(schedule, tile, band, call.backward);
  const Sight sight = Sight::of(band, first_row, kRows);

  for (int block = 0; block < blocks; ++block) {
    bool any_in_band = false, any = false, all_in_band = true, all_in_segment = true;
    for (int row = greater(first_row, 0); row < lesser(first_row + kRows, call.rows); ++row) {
      for (int column = block * kColumns; column < (block + 1) * kColumns; ++column) {
        any_in_band |= call.in_band(row, column);
        any |= call.in_band(row, column) && call.in_segment(row, column);
        all_in_band &= call.in_band(row, column);
        all_in_segment &= call.in_segment(row, column);
      }
    }
    const uint32_t flags = classifier.classify(schedule, tile, block);
    const bool hidden = !classifier.range().covers(block, 1) || flags & kHidden;
    const bool needs_mask = !all_in_band || (call.backward && first_row + kRows > call.rows);
    const bool full = !needs_mask && all_in_segment;

    // Segment ranges may keep a block that no row sees, and rows before 0 may mask a full one.
    const bool exact = first_row >= 0, by_band = call.row_ids.empty();
    // A band within chunks is no longer one stretch of columns.
    const bool is_tight = exact && !call.problem.attention_chunk;
    const bool right =
        !(hidden && any) && !(is_tight && by_band && !hidden && !any) &&
        (flags & kCrossesBand ? needs_mask || !exact : !needs_mask) &&
        bool(flags & kMixesSegments) == !all_in_segment &&
        (classifier.full_run(schedule).covers(block, 1) ? full : !(exact && by_band && full)) &&
        (!is_tight || sight.is_hidden(block * kColumns, kColumns) == !any_in_band) &&
        (!exact || sight.is_full(block * kColumns, kColumns) == all_in_band);
    if (!right) {
      std::printf("wrong: seed %d, row %d, block %d, flags %u\n", seed, first_row, block, flags);
      std::exit(1);
    }
    ++counts[hidden ? 0 : flags ? 1 : 2];
  }
}

void check_map(std::mt19937& random, int seed) {
  const auto rare = [&](int odds) {
    uint32_t word = ~0u;
    while (odds--) word &= random();
    return word;
  };
  BlockBits words[4];
  const int odds = random() % 7;
  for (auto& [seen, partial] : words) seen = rare(odds), partial = seen & rare(4);
  const BlockMap map(words);
  const Interval blocks{int(random() % 64), int(random() % 129)};
  int highest = blocks.end - 1, count = 0;
  while (highest >= blocks.begin && !map.of(highest).seen) --highest;
  for (int block = highest; block >= blocks.begin && !map.of(block).partial; --block) {
    count += map.of(block).seen;
  }
  if (map.highest_seen(blocks) != greater(highest, blocks.begin - 1) ||
      map.count_full_from_top(blocks) != count) {
    std::printf("wrong: seed %d, the map\n", seed);
    std::exit(1);
  }
}

}  // namespace

int main() {
  for (int seed = 0; seed < 20000; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int end) { return int(random() % end); };
    Call call{.keys_resident = below(2) == 0, .rows = 1 + below(40), .columns = 1 + below(40)};
    call.backward = call.keys_resident || below(2);
    call.problem.bottom_right = below(2);
    if (below(2)) call.problem.lower = below(50) - 35;
    if (below(2)) call.problem.upper = below(50) - 15;
    if (below(4) == 0) call.problem.attention_chunk = 1 + below(25);
    if (below(2)) {
      for (int row = 0; row < call.rows; ++row) call.row_ids.push_back(below(3));
      for (int column = 0; column < call.columns; ++column) call.column_ids.push_back(below(3));
      if (below(4)) std::ranges::sort(call.row_ids), std::ranges::sort(call.column_ids);
    }
    const int first = call.row_ids.empty() && !call.backward && below(2) ? -kRows / 2 : 0;
    for (int row = first; row < call.rows; row += kRows) check_tile(call, row, seed);
    check_map(random, seed);
  }
  std::printf("right: %d hidden, %d masked, %d full\n", counts[0], counts[1], counts[2]);
}
