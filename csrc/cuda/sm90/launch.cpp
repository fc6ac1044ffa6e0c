#include "cuda/sm90/launch.h"

#include <stdexcept>
#include <string>

#include "core/planning.h"
#include "cuda/device.h"
#include "cuda/gradient_helpers.h"
#include "cuda/schedule_setup.h"
#include "cuda/sm90/params.h"
#include "cuda/sm90/tensor_maps.h"

namespace flash::sm90 {
namespace {

// Q and K, or dO and V: the two tensors of one side.
struct Operands {
  HeadTensor score, value;
};

// What the passes of one call share.
class Call {
 public:
  Call(const Problem& problem, Operands queries, Operands keys, int device, Workspace& workspace,
       std::optional<Queue> queue)
      : problem_(problem), queries_(queries), keys_(keys), workspace_(workspace), queue_(queue) {
    const cuda::DeviceInfo& info = cuda::device_info(device);
    if (info.architecture != 90) {
      throw std::invalid_argument("the sm90 kernels need a GPU of compute capability 9.0");
    }
    machine_ = {info.multiprocessors, info.l2_bytes};
    if (problem.queries.rows == 0 || problem.keys.rows == 0) {
      problem_.bias = {};
      problem_.queries.segment_ids = problem_.keys.segment_ids = nullptr;
    }
    // The plain kernels take their row maxima before scaling, which needs a positive scale.
    general_ = problem.softcap > 0 || problem.alibi_slopes || problem_.bias.data ||
               problem_.queries.segment_ids || problem.rng_state || !(problem.scale > 0);
  }

  Machine machine() const { return machine_; }

  // The smallest kernel that holds the call's heads.
  const Kernel* find(Pass pass) const {
    for (const Kernel& kernel : kernels()) {
      if (kernel.pass == pass && kernel.dtype == problem_.dtype && kernel.general == general_ &&
          kernel.head_dim >= problem_.head_dim && kernel.value_dim >= problem_.value_dim) {
        return &kernel;
      }
    }
    return nullptr;
  }

  const Kernel& require(Pass pass) const {
    if (const Kernel* kernel = find(pass)) return *kernel;
    throw std::invalid_argument("no sm90 kernel was built for this type with head sizes " +
                                std::to_string(problem_.head_dim) + " and " +
                                std::to_string(problem_.value_dim));
  }

  HeadMap output(const HeadTensor& tensor, const Side& side, int channels, bool by_tma) const {
    constexpr int kWarpRows = 16;
    if (by_tma && queue_ && side.rows > 0) return head_map(tensor, side.rows, channels, kWarpRows);
    return {.tensor = tensor};
  }

  // Completes `params` and runs a pass, or the part of it that `batches` and `heads` select.
  template <class Params>
  void run(const Kernel& kernel, Params& params, Interval batches, Interval heads,
           int heads_per_unit = 1) {
    const bool keys_resident = keeps_keys_resident(kernel.pass);
    if ((keys_resident ? problem_.keys : problem_.queries).rows == 0) return;
    const Tiling tiling = kernel.tiling();
    const int summed_bytes = kernel.pass == Pass::kAllGradients ? 4 * problem_.head_dim : 0;
    const PassShape shape{
        .keys_resident = keys_resident,
        .tile_rows = tiling.tile_rows(),
        .block_columns = tiling.block_columns,
        .streamed_bytes = 2 * (problem_.head_dim + problem_.value_dim) + summed_bytes,
        .heads_per_unit = heads_per_unit,
        // Three consumers leave most lengths a remainder, and only the plain forward has three.
        .skippable_rows = tiling.consumers == 3 ? kWarpgroupRows : 0};
    const Interval units{heads.begin / heads_per_unit, heads.end / heads_per_unit};
    // Passes run one after another, so they can all use the same scratch.
    Workspace scratch = workspace_.borrow();
    params.schedule = plan_pass(problem_, shape, batches, units, machine_, scratch);
    workspace_.make_room_for(scratch);
    if (!queue_) return;

    params.problem = problem_;
    describe_tensors(kernel, params);
    cuda::set_up_schedule(problem_, params.schedule, *queue_);
    const int blocks = lesser<int64_t>(work_bound(params.schedule), machine_.resident_blocks);
    cuda::launch(kernel.function, {dim3(blocks), tiling.threads(), kernel.shared_bytes}, &params,
                 *queue_);
  }

 private:
  void describe_tensors(const Kernel& kernel, PassParams& params) const {
    const Problem& problem = problem_;
    const Tiling tiling = kernel.tiling();
    const bool forward = kernel.pass == Pass::kForward;
    const bool keys_resident = keeps_keys_resident(kernel.pass);
    const int queries = keys_resident ? tiling.block_columns : tiling.tile_rows();
    const int keys = keys_resident ? tiling.tile_rows() : tiling.block_columns;
    HeadMap* query_maps = keys_resident ? params.streamed : params.resident;
    HeadMap* key_maps = keys_resident ? params.resident : params.streamed;

    const auto map = [&](const HeadTensor& tensor, const Side& side, int channels, int box_rows) {
      if (side.rows > 0) return head_map(tensor, side.rows, channels, box_rows);
      // Only zeros are read from an empty side, but its map still needs an address.
      return head_map({(keys_resident ? keys_ : queries_).score.data}, 1, channels, box_rows);
    };
    query_maps[0] =
        map(queries_.score, problem.queries, problem.head_dim, forward ? kWarpgroupRows : queries);
    if (!forward) query_maps[1] = map(queries_.value, problem.queries, problem.value_dim, queries);
    key_maps[0] = map(keys_.score, problem.keys, problem.head_dim, keys);
    key_maps[1] = map(keys_.value, problem.keys, problem.value_dim, keys);
    params.bias_by_tma = tiling.staged_bias && bias_suits_tma(problem);
    if (params.bias_by_tma) params.bias = bias_map(problem, queries);
  }

  Problem problem_;
  Operands queries_, keys_;
  Workspace& workspace_;
  std::optional<Queue> queue_;
  Machine machine_;
  bool general_;
};

bool is_empty(const Problem& problem) { return problem.stored_batch() == 0 || problem.heads == 0; }

// Runs a backward pass, and with it, if asked, the sums of the bias's gradient.
void run_backward_pass(Call& call, const Kernel& kernel, const BackwardArgs& args,
                       const BackwardParams& given, int heads_per_unit, bool with_dbias) {
  BackwardParams params = given;
  const Problem& problem = args.problem;
  const Interval all_batches{0, problem.batch}, all_heads{0, problem.heads};
  // Under a softcap, the bias needs dS before the cap's derivative and the others need it after.
  const bool apart = problem.softcap > 0;
  if (!with_dbias || apart) call.run(kernel, params, all_batches, all_heads, heads_per_unit);
  if (!with_dbias) return;
  if (apart) params.resident_gradient[0] = params.resident_gradient[1] = {};
  params.dbias = args.dbias;

  // Launching the slices that share an element one after another fixes the order of its sum.
  const int batches = problem.deterministic && args.dbias.batch_stride == 0 ? 1 : problem.batch;
  const int heads = problem.deterministic && args.dbias.head_stride == 0 ? 1 : problem.heads;
  for (int batch = 0; batch < problem.batch; batch += batches) {
    for (int head = 0; head < problem.heads; head += heads) {
      call.run(kernel, params, {batch, batch + batches}, {head, head + heads}, heads_per_unit);
    }
  }
}

}  // namespace

void enqueue(const ForwardArgs& args, int device, Workspace& workspace,
             std::optional<Queue> queue) {
  const Problem& problem = args.problem;
  if (is_empty(problem)) return;
  Call call(problem, {args.q}, {args.k, args.v}, device, workspace, queue);
  ForwardParams params;
  const Kernel& kernel = call.require(Pass::kForward);
  params.out =
      call.output(args.out, problem.queries, problem.value_dim, kernel.tiling().staged_output);
  params.lse = args.lse;
  call.run(kernel, params, {0, problem.batch}, {0, problem.heads});
}

void enqueue(const BackwardArgs& args, int device, Workspace& workspace,
             std::optional<Queue> queue) {
  const Problem& problem = args.problem;
  if (is_empty(problem)) return;
  Call call(problem, {args.q, args.dout}, {args.k, args.v}, device, workspace, queue);
  const bool has_queries = problem.queries.rows > 0, has_keys = problem.keys.rows > 0;

  // As few passes as the head size allows. The single pass sums dQ in no fixed order.
  const bool wants_dbias = args.dbias.data && has_queries && has_keys;
  const Kernel* const single = problem.deterministic || wants_dbias || !has_queries
                                   ? nullptr
                                   : call.find(Pass::kAllGradients);
  const Kernel* const paired = single ? single : call.find(Pass::kKeyValueGradients);
  const Kernel& key_kernel = paired ? *paired : call.require(Pass::kKeyGradient);

  const int heads_per_unit =
      heads_summed_on_chip(problem, key_kernel.tiling().tile_rows(), call.machine());
  const int parts = problem.group() / heads_per_unit;
  BackwardParams params{};
  params.lse = args.lse;
  params.delta = args.delta;
  if (single) {
    cuda::QuerySums& sums = params.query_sums;
    sums.panel_channels = single->tiling().dq_piece_channels(single->head_dim);
    sums.panels = ceil_div(problem.head_dim, sums.panel_channels);
    sums.data = workspace.take<float>(problem.statistic_count() * sums.channels());
  }
  auto& [dk, dv] = params.resident_gradient;
  dk.rounded = call.output(args.dk, problem.keys, problem.head_dim, single);
  dv.rounded = call.output(args.dv, problem.keys, problem.value_dim, single);
  if (parts > 1) {
    const int64_t rows = problem.stored_batch() * problem.keys.rows * problem.kv_heads * parts;
    dk.partial_sums = workspace.take<float>(rows * problem.head_dim);
    dv.partial_sums = workspace.take<float>(rows * problem.value_dim);
  }

  if (queue && has_queries) cuda::begin_backward(args, params.query_sums, *queue);
  // A bias that all queries share is summed over them on chip, in the pass over keys.
  const bool dbias_by_key = args.dbias.query_stride == 0 && args.dbias.key_stride != 0;
  run_backward_pass(call, key_kernel, args, params, heads_per_unit, wants_dbias && dbias_by_key);
  if (!paired) {
    run_backward_pass(call, call.require(Pass::kValueGradient), args, params, heads_per_unit,
                      false);
  }
  if (queue && parts > 1 && has_keys) {
    cuda::finish_key_value_gradients(args, dk.partial_sums, dv.partial_sums, parts, *queue);
  }

  if (!single) {
    params.resident_gradient[0] = {{.tensor = args.dq}};
    run_backward_pass(call, call.require(Pass::kQueryGradient), args, params, 1,
                      wants_dbias && !dbias_by_key);
  } else if (queue) {
    cuda::finish_query_gradient(args, params.query_sums, *queue);
  }
}

}  // namespace flash::sm90
