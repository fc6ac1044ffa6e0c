// Plans random batches for the split forward, with its own device code on the emulator. Every
// visible block must be taken once, within the workspace, and the thread blocks must end together.
#include "cuda/common/device.h"

// After the emulator's declarations.
#include <cstdio>
#include <map>
#include <random>
#include <set>
#include <span>
#include <tuple>

#include "core/piece_planning.h"
#include "cuda/sm90/split/list.cu"
#include "cuda/sm90/split/sources.cuh"

using namespace flash;
using namespace flash::sm90;

namespace {

constexpr TileShape kShape{128, 128, 8};
constexpr Machine kMachine{132, 50 << 20};

struct Batch {
  ForwardArgs args;
  std::vector<int32_t> starts{0}, keys;

  int queries(int sequence) const { return starts[sequence + 1] - starts[sequence]; }
};

void draw(std::mt19937& random, bool is_ragged, Batch& batch) {
  const auto choose = [&](std::vector<int> values) { return values[random() % values.size()]; };
  const auto spread = [&](double low, double high) {
    return int(low * std::pow(high / low, std::uniform_real_distribution()(random)));
  };
  Problem& problem = batch.args.problem;
  const bool packed = random() % 2 && is_ragged;
  const int longest = spread(100, is_ragged ? 60000 : 500),
            uniform_queries = choose({1, 3, 12, 40, 300, 1000});
  problem.value_dim = kShape.value_dim;
  problem.batch = spread(is_ragged ? 1 : 30, 100);
  problem.kv_heads = choose({1, 2, 8});
  problem.heads = problem.kv_heads * choose({1, 4, 7, 16});
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    const int queries = packed ? choose({0, 1, 1, 1, 1, 5, spread(1, 2000)}) : uniform_queries;
    batch.starts.push_back(batch.starts.back() + queries);
    batch.keys.push_back(random() % 20 ? spread(longest / 6, longest) : 0);
  }
  problem.queries = {.rows = packed ? greater(batch.starts.back(), 1) : uniform_queries,
                     .starts = packed ? batch.starts.data() : nullptr};
  problem.keys = {.rows = longest, .used = is_ragged ? batch.keys.data() : nullptr};
  problem.upper = choose({0, 0, kMaxRows});
  problem.lower = choose({-kMaxRows, -kMaxRows, -1000});
  batch.args.num_splits = is_ragged ? choose({0, 0, 0, 1, 5, 128}) : 0;
}

// A long call whose tiles are all equal.
void draw_even(std::mt19937& random, Batch& batch) {
  Problem& problem = batch.args.problem;
  problem.value_dim = kShape.value_dim;
  problem.batch = 1 + random() % 3;
  problem.kv_heads = 1 + random() % 5;
  problem.heads = problem.kv_heads * (1 + random() % 3);
  problem.queries.rows = (17000 + random() % 50000) / (problem.batch * problem.heads);
  problem.keys.rows = 2000 + random() % 20000;
}

// Takes up to `most` pieces, as the scheduler warp of thread block `block`.
template <class Source, class Visit>
void as_worker(const PieceParams& params, int block, int most, Visit visit) {
  static Piece piece;
  blockIdx.x = block;
  emulator::run_block(32, [&] {
    Source source(params);
    for (int taken = 0; taken < most && source.next(piece); ++taken) {
      __syncwarp();
      if (cuda::lane() == 0) visit(piece);
      source.file();
      __syncwarp();
    }
    source.file();
  });
}

// Gives the steps of the busiest worker. The one that is free first draws the next ticket.
int take_all(const PieceParams& params, std::vector<Piece>& pieces) {
  std::set<std::pair<int, int>> free_at;
  for (int block = 0; block < params.plan.workers; ++block) free_at.insert({0, block});
  int end = 0;
  while (!free_at.empty()) {
    const auto [start, block] = free_at.extract(free_at.begin()).value();
    int time = start;
    const auto take = [&](const Piece& piece) {
      pieces.push_back(piece);
      time += piece.blocks.size() + 1;
    };
    if (params.plan.teams) {
      as_worker<TeamPieces<kShape.block_columns, false>>(params, block, kMaxRows, take);
    } else {
      as_worker<ListedPieces>(params, block, 1, take);
      if (time > start) free_at.insert({time, block});
    }
    end = greater(end, time);
  }
  return end;
}

using TileKey =
    std::tuple<int, int, int, int>;  // where its sequence starts, its own row, and its unit

TileKey key_of(const Tile& tile, int unit) { return {tile.batch, tile.row_start, tile.row, unit}; }

// Why one tile's pieces are wrong, if they are. `partials` gains the rows that they write.
const char* check_tile(const PieceParams& params, std::vector<Piece> pieces,
                       const std::vector<MergeShare>& shares, std::set<int64_t>& partials) {
  const Schedule& schedule = params.schedule;
  const Tile& tile = pieces[0].tile;
  std::ranges::sort(pieces, {}, [](const Piece& piece) { return piece.blocks.begin; });
  const Band band = band_of(params.problem, tile, false);
  const Interval needed =
      blocks_of(Sight::of(band, tile.row, schedule.tile_rows).of_any, kShape.block_columns);
  const Interval taken{pieces.front().blocks.begin, pieces.back().blocks.end};
  if (!needed.empty() && !taken.covers(needed.begin, needed.size())) return "a block is left out";
  const MergeShare* filed = shares.empty() ? nullptr : &shares[0];
  std::set<int> merged;
  for (const MergeShare& share : shares) {
    if (share.pieces != int(pieces.size()) || share.first_partial != filed->first_partial)
      return "the merge counts other pieces";
    if (share.index < 0 || share.index >= share.pieces || !merged.insert(share.index).second)
      return "shares overlap";
  }
  if (merged.size() != (pieces.size() > 1 ? pieces.size() : 0)) return "a share is left out";

  const int rows = rows_in_use(schedule, tile);
  for (int i = 0; i < int(pieces.size()); ++i) {
    const Piece& piece = pieces[i];
    if (piece.blocks.empty()) return "a piece is empty";
    if (i > 0 && piece.blocks.begin != pieces[i - 1].blocks.end) return "pieces do not meet";
    if (piece.first_partial != (filed ? filed->first_partial + i * rows : kWholeTile))
      return "the merge looks elsewhere";
    for (int row = 0; filed && row < rows; ++row) {
      const int64_t index = int64_t{piece.first_partial + row} * schedule.units.size() + piece.unit;
      if (index >= params.plan.first_carry) return "a partial result is out of bounds";
      if (!partials.insert(index).second) return "partial results overlap";
    }
  }
  return nullptr;
}

const char* check(const Batch& batch, const PieceParams& params, const std::vector<Piece>& pieces) {
  const PiecePlan& plan = params.plan;
  const Schedule& schedule = params.schedule;
  std::map<TileKey, std::vector<Piece>> by_tile;
  for (const Piece& piece : pieces) by_tile[key_of(piece.tile, piece.unit)].push_back(piece);
  std::map<TileKey, std::vector<MergeShare>> filed;
  const int shares = !plan.may_split ? 0
                     : plan.teams    ? 2 * plan.teams * schedule.tiles_per_sequence
                                     : plan.counts->merge_shares;
  for (const MergeShare& share : std::span(plan.merge_shares, shares)) {
    if (share.pieces != 0) filed[key_of(share.tile, 0)].push_back(share);
  }

  int64_t rows = 0;
  std::set<int64_t> partials;
  for (const auto& [key, own] : by_tile) {
    const Tile& tile = own[0].tile;
    rows += rows_stored(schedule, tile);
    if (const char* fault = check_tile(params, own, filed[key_of(tile, 0)], partials)) return fault;
    if (plan.num_splits &&
        int(own.size()) > fixed_pieces(plan.num_splits, batch.queries(tile.batch)))
      return "num_splits is exceeded";
  }
  return rows == params.problem.statistic_count() ? nullptr : "rows are left out";
}

}  // namespace

// Prints the busiest worker's steps and an even share, for each call that is free to balance.
int main() {
  emulator::gpu = {kMachine.resident_blocks, 0};
  std::mt19937 random;
  for (int call = 0; call < 190; ++call) {
    Batch batch;
    if (call < 170) {
      draw(random, /*is_ragged=*/call < 150, batch);
    } else {
      draw_even(random, batch);
    }
    const auto plan_in = [&](Workspace& workspace) {
      return plan_pieces(batch.args, {}, kShape, kMachine, workspace);
    };
    Workspace sizing = Workspace::imaginary();
    plan_in(sizing);
    std::vector<uint4> memory(sizing.size() / sizeof(uint4) + 1, {~0u, ~0u, ~0u, ~0u});
    Workspace workspace(memory.data());
    const PieceParams params = PieceParams::of(batch.args, plan_in(workspace));
    if (params.plan.list) list_pieces(params, {});

    std::vector<Piece> pieces;
    const int busiest = take_all(params, pieces);
    if (const char* fault = check(batch, params, pieces)) {
      std::printf("wrong: call %d: %s\n", call, fault);
      return 1;
    }
    std::set<TileKey> tiles;
    double steps = 0;
    for (const Piece& piece : pieces)
      steps += piece.blocks.size() + tiles.insert(key_of(piece.tile, piece.unit)).second;
    if (!params.plan.num_splits) {
      std::printf("%s %d %.1f\n",
                  params.plan.teams             ? "teams"
                  : params.plan.last_wave.tiles ? "last-wave"
                  : params.plan.keeps_order     ? "in-order"
                                                : "list",
                  busiest, steps / kMachine.resident_blocks);
    }
  }
}
