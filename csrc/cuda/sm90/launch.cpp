#include "cuda/sm90/launch.h"

#include "core/scaling.h"
#include "cuda/host/head_packing.h"
#include "cuda/sm90/fp8/prepass.h"
#include "cuda/sm90/params.h"
#include "cuda/sm90/tensor_maps.h"

namespace flash::sm90 {
namespace {

// Q and K, or dO and V: the two tensors of one side.
struct Operands {
  HeadTensor score, value;
};

TileOrder order_of(const Kernel& kernel) {
  // Three consumers leave most lengths a remainder, and only the plain forward has three.
  return {.persistent = true,
          .skippable_rows = tiling_of(kernel).consumers == 3 ? kWarpgroupRows : 0};
}

HeadMap output_map(const Kernel& kernel, const HeadTensor& tensor, DType dtype, const Side& side,
                   int channels) {
  const bool by_tma = tiling_of(kernel).staged_output || kernel.pass == Pass::kAllGradients;
  return by_tma ? head_map(tensor, dtype, side.rows, channels, kWarpRows)
                : HeadMap{.tensor = tensor};
}

// A box holds one head's tokens, for one consumer.
int query_box_rows(const Schedule& schedule) {
  return std::gcd(schedule.tile_rows, kWarpgroupRows);
}

void describe_inputs(const Kernel& kernel, Operands query_side, Operands key_side,
                     PassParams& params) {
  const Problem& problem = params.problem;
  const ElementTypes types = problem.types;
  const bool forward = kernel.pass == Pass::kForward;
  const bool keys_resident = keeps_keys_resident(kernel.pass);
  const int queries = keys_resident ? kernel.block_columns : kernel.tile_rows;
  const int keys = keys_resident ? kernel.tile_rows : kernel.block_columns;
  HeadMap* query_maps = keys_resident ? params.streamed : params.resident;
  HeadMap* key_maps = keys_resident ? params.resident : params.streamed;

  const auto map = [&](const HeadTensor& tensor, DType dtype, int rows, int channels,
                       int box_rows) {
    if (rows > 0) return head_map(tensor, dtype, rows, channels, box_rows);
    // Only zeros are read from an empty side, but its map still needs an address.
    return head_map({(keys_resident ? key_side : query_side).score.data}, dtype, 1, channels,
                    box_rows);
  };
  const int query_rows = problem.queries.rows;
  query_maps[0] = map(query_side.score, types.q, query_rows, problem.head_dim,
                      forward ? query_box_rows(params.schedule) : queries);
  if (!forward)
    query_maps[1] = map(query_side.value, types.out, query_rows, problem.value_dim, queries);
  key_maps[0] = map(key_side.score, types.kv, problem.keys.rows, problem.head_dim, keys);
  key_maps[1] = map(key_side.value, types.kv, problem.keys.rows, problem.value_dim, keys);
  params.scale_log2 = remaining_scale(problem) * kLog2e;
  params.bias_by_tma = tiling_of(kernel).staged_bias && bias_suits_tma(problem);
  if (params.bias_by_tma) params.bias = bias_map(problem, queries);
}

bool computes_delta(const Kernel& kernel) { return !tiling_of(kernel).quartered; }

void launch_backward(const Kernel& kernel, const BackwardArgs& args, const PassOutputs& outputs,
                     Part part, const Call& call) {
  const Problem problem = as_tiles_see_it(args.problem);
  const Schedule schedule = call.plan(kernel, problem, part, order_of(kernel));
  if (!call.queue) return;
  BackwardParams params{};
  params.problem = problem;
  params.schedule = schedule;
  describe_inputs(kernel, {args.q, args.dout}, {args.k, args.v}, params);
  params.lse = args.lse;
  params.residues = args.residues;
  params.dlse = args.dlse;
  params.delta = args.delta;
  params.query_sums = outputs.query_sums;
  params.overlap = outputs.overlap;

  const auto describe_output = [&](int index, const Side& side, int channels) {
    const auto& [rounded, partial_sums] = outputs.resident[index];
    const DType dtype = schedule.keys_resident ? problem.types.kv : problem.types.q;
    params.resident_gradient[index] = {output_map(kernel, rounded, dtype, side, channels),
                                       partial_sums, outputs.piece_sums[index]};
  };
  describe_output(0, schedule.rows_of(problem), problem.head_dim);
  if (schedule.keys_resident) {
    describe_output(1, problem.keys, problem.value_dim);
  } else if (computes_delta(kernel)) {
    params.out = head_map(args.out, problem.types.out, problem.queries.rows, problem.value_dim,
                          kernel.tile_rows);
  }
  call.launch(kernel, params, order_of(kernel), part);
}

QuerySums sums_for(const Kernel& kernel) {
  return {.layout = QuerySums::Layout::kRows,
          .panel_channels = tiling_of(kernel).dq_piece_channels(kernel.head_dim)};
}

bool interleaves(const Kernel& kernel) {
  return keeps_keys_resident(kernel.pass) || tiling_of(kernel).quartered;
}

}  // namespace

void enqueue_forward(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call) {
  const Problem problem = as_tiles_see_it(args.problem);
  const std::optional<HeadMap> transposed = transpose_values_first(kernel, args, call);
  const int heads = heads_in_tile(problem, kernel);
  Kernel by_tokens = kernel;
  by_tokens.tile_rows = tokens_in_tile(kernel.tile_rows, heads);
  TileOrder order = order_of(kernel);
  if (heads > 1) order.skippable_rows = 0;
  const Schedule schedule =
      call.plan(by_tokens, problem, {.heads_per_unit = heads, .share = share}, order);
  if (!call.queue) return;
  ForwardParams params;
  params.problem = problem;
  params.schedule = schedule;
  describe_inputs(kernel, {args.q}, {args.k, args.v}, params);
  params.out = output_map(kernel, args.out, problem.types.out, problem.queries, problem.value_dim);
  params.tile_tokens = Divisor(schedule.tile_rows);
  params.query_box_rows = query_box_rows(schedule);
  params.lse = args.lse;
  params.q_descale = args.q_descale;
  params.k_descale = args.k_descale;
  params.v_descale = args.v_descale;
  params.values_are_transposed = transposed.has_value();
  if (transposed) params.streamed[1] = *transposed;
  call.launch(kernel, params, order);
}

const BackwardLauncher kBackwardLauncher{launch_backward, sums_for, computes_delta, interleaves,
                                         /*overlaps=*/true};

}  // namespace flash::sm90
