// Plans many passes with core/planning.h, and prints the first that misses or repeats a tile.
#include <cstdio>
#include <set>
#include <tuple>
#include <vector>

#include "core/planning.h"

using namespace flash;

namespace {

// Every (batch, unit) must see each of its rows in exactly one tile.
bool covers_once(const Schedule& schedule, int rows, const std::vector<Work>& works) {
  std::set<std::tuple<int, int, int>> seen;
  int64_t covered = 0;
  for (const auto& [tile, unit] : works) {
    const bool in_range = schedule.batches.covers(tile.batch, 1) && schedule.units.covers(unit, 1);
    const int own = Interval{tile.row, tile.row + schedule.tile_rows}.within({0, rows}).size();
    if (!in_range || own <= 0 || !seen.insert({tile.batch, unit, tile.row}).second) return false;
    covered += own;
  }
  return covered == int64_t{rows} * schedule.batches.size() * schedule.units.size();
}

bool plans_well(const Problem& problem, const PassShape& shape, Machine machine) {
  Workspace workspace(nullptr);
  const Interval units{0, problem.heads / shape.heads_per_unit};
  Schedule schedule = plan_pass(problem, shape, {0, problem.batch}, units, machine, workspace);
  const int rows = schedule.rows_of(problem).rows;

  // The device lists the tiles of a ragged call. Any order will do here.
  std::vector<Tile> list;
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int row = 0; row < rows; row += shape.tile_rows) list.push_back({batch, row});
  }
  schedule.list = list.data();

  std::vector<Work> works;
  for (int index = 0; index < work_bound(schedule); ++index) {
    works.push_back(is_ragged(problem) ? listed_work(schedule, list.size(), index)
                                       : uniform_work(problem, schedule, index));
  }
  if (!covers_once(schedule, rows, works)) return false;

  // So must a Mask's order, wherever the device ends its leading entries.
  const int size = list.size();
  for (int leading : {0, size / 3, size - 1, size}) {
    int sizes[] = {size, leading};
    schedule.list_size = sizes;
    for (size_t index = 0; index < works.size() && is_ragged(problem); ++index) {
      works[index] = masked_work(schedule, size, index);
    }
    if (is_ragged(problem) && !covers_once(schedule, rows, works)) return false;
  }
  return true;
}

}  // namespace

int main() {
  static int32_t placeholder;
  int plans = 0;
  for (int rows : {1, 129, 1000, 2200, 4500}) {
    for (int batch : {1, 3, 7}) {
      for (int group : {1, 3, 4}) {
        for (int flags = 0; flags < 64; ++flags) {
          const bool causal = flags & 1, ragged = flags & 2, shared_bias = flags & 4;
          const bool keys_resident = flags & 8, wide = flags & 16, small_l2 = flags & 32;
          Problem problem{.batch = batch, .heads = 5 * group, .kv_heads = 5};
          problem.queries.rows = problem.keys.rows = rows;
          if (causal) problem.upper = 0;
          if (ragged) problem.keys.used = &placeholder;
          if (shared_bias) problem.bias.data = &placeholder;
          const PassShape shape{.keys_resident = keys_resident,
                                .tile_rows = wide ? 192 : 128,
                                .block_columns = 128,
                                .streamed_bytes = 512,
                                .heads_per_unit = keys_resident ? group : 1,
                                .skippable_rows = wide ? 64 : 0};
          if (!plans_well(problem, shape, {132, small_l2 ? 1 << 20 : 50 << 20})) {
            std::printf("wrong: rows %d, batch %d, group %d, flags %d\n", rows, batch, group,
                        flags);
            return 1;
          }
          ++plans;
        }
      }
    }
  }
  std::printf("%d plans\n", plans);
}
