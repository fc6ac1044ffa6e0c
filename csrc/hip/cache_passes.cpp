// The launches of calls over a KV cache.
#include <algorithm>

#include "core/splitting.h"
#include "hip/decode_params.h"
#include "hip/passes.h"

namespace flash::hip {
namespace {

// Lengths are on the device, so this goes by the cache's capacity. There a short sequence makes
// fewer pieces, and the workgroups of the others end at once.
Splits choose_splits(const ForwardArgs& args, int64_t tiles, int tile_keys, const Device& device) {
  const Problem& problem = args.problem;
  const int key_tiles = greater(ceil_div(args.cache.capacity(), tile_keys), 1);
  if (args.num_splits > 0) {
    Splits fixed = {.most_pieces = lesser(args.num_splits, key_tiles),
                    .most_results = kMostSplitQueries};
    const bool ragged = problem.packed() || problem.queries.used;
    fixed.most_pieces = fixed.most_pieces_of(ragged ? 1 : problem.queries.rows);
    return fixed;
  }

  const auto cut = [&](int64_t pieces, int least_keys) {
    const int least_tiles = least_keys / tile_keys;
    return Splits{int(lesser<int64_t>(pieces, ceil_div(key_tiles, least_tiles))), least_tiles};
  };
  // Two workgroups run on a compute unit, and twice as many even out their ends.
  const int64_t to_fill = ceil_div<int64_t>(4 * device.compute_units, tiles * problem.kv_heads);
  // A batch that fills the GPU could still wait for one long sequence. Its rows must be few, or
  // the pieces' results would take much memory.
  constexpr int kPiecesOfLongSequence = 8, kLongPiece = 2048;
  const int64_t rows = problem.stored_batch() * problem.queries.rows * problem.group();
  if (problem.keys.used && to_fill == 1 && rows <= int64_t{kBlock} * problem.batch) {
    return cut(kPiecesOfLongSequence, kLongPiece);
  }
  return cut(to_fill, kFewestSplitKeys);
}

}  // namespace

void enqueue_decode(const KernelRow& row, const ForwardArgs& forward, const Scratch& scratch,
                    const Call& call) {
  DecodeArgs args = {forward};
  const Problem& problem = args.problem;
  if (!args.cache.has_table()) {  // each sequence owns one page
    args.cache.pages = problem.batch;
    args.cache.page_size = problem.keys.rows;
  }
  const int64_t rows = int64_t{problem.queries.rows} * problem.group();
  require(rows <= kMaxRows, "take at most 2^29 queries of one KV head over a cache");
  const Interval tiles = tiles_of(problem, int(rows), kDecodeRows);

  const int tile_keys = tiling(call.device.generation, row.pass, row.head_dim, true).streamed_rows;
  Splits& splits = args.splits = choose_splits(args, tiles.size(), tile_keys, call.device);
  if (splits.most_pieces > 1) {
    const int64_t queries = problem.stored_batch() * problem.queries.rows;
    const int64_t places = splits.results_before(problem.batch, queries) * problem.heads;
    splits.pieces = call.workspace.take<RowPieces>(problem.statistic_count());
    splits.totals = call.workspace.take<RowTotal>(places);
    splits.outputs = call.workspace.take<float>(places * problem.value_dim);
  }
  call.launch(row.name, args, scratch, {tiles, {0, problem.kv_heads}, splits.most_pieces, 1});
  if (splits.most_pieces > 1) {
    call.launch(typed("merge_pieces", problem), args, problem.statistic_count());
  }
}

void enqueue(const AppendArgs& args, const Call& call) {
  ForwardArgs attention = args.forward;
  Problem& problem = attention.problem;
  require(problem.types.kv == problem.types.q || problem.types.kv == DType::kFloat8,
          "append only to a cache of the queries' type, or of e4m3");
  require(!problem.keys.starts, "cannot append to packed keys");
  require(!args.rotary.token_positions || problem.packed() || args.new_keys == problem.queries.rows,
          "take rotary positions only with a query for each new key");

  const bool rotates = args.rotary.dim > 0;
  const Side dense_tokens = {.rows =
                                 std::max({1, args.new_keys, rotates ? problem.queries.rows : 0})};
  AppendParams params = {.args = args,
                         .scratch = call.prepare(problem),
                         .tokens = problem.packed() ? problem.queries : dense_tokens,
                         .new_ends = call.workspace.take<int32_t>(problem.batch)};
  problem.keys.used = params.new_ends;
  if (rotates) {
    const int64_t token = int64_t{problem.heads} * problem.head_dim;
    const int64_t entry = token * problem.queries.rows;
    attention.q = params.rotated_q = {call.workspace.take<uint16_t>(problem.stored_batch() * entry),
                                      problem.packed() ? 0 : entry, token, problem.head_dim};
  }
  call.launch(typed("append", problem), params, tiles_of(problem, params.tokens.rows, 1).size());
  enqueue_forward(attention, params.scratch, call);
}

}  // namespace flash::hip
