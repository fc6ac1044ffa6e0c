#include "cuda/sm90/launch.h"

#include <numeric>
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
       std::optional<Queue> queue, const CacheLayout& cache = {})
      : problem_(problem),
        cache_(cache),
        queries_(queries),
        keys_(keys),
        workspace_(workspace),
        queue_(queue) {
    const cuda::DeviceInfo& info = cuda::device_info(device);
    if (info.architecture != 90) {
      throw std::invalid_argument("the sm90 kernels need a GPU of compute capability 9.0");
    }
    if (cache.table) problem_.keys.rows = cache.capacity();
    machine_ = {info.multiprocessors, info.l2_bytes};
    if (problem.queries.rows == 0 || problem.keys.rows == 0) {
      problem_.bias = {};
      problem_.queries.segment_ids = problem_.keys.segment_ids = nullptr;
    }
    // The plain kernels take their row maxima before scaling, which needs a positive scale.
    general_ = problem.softcap > 0 || problem.alibi_slopes || problem_.bias.data ||
               problem.rng_state || cache.table || !(problem.scale > 0);
  }

  Machine machine() const { return machine_; }

  // The smallest kernel that holds the call's heads.
  const Kernel* find(Pass pass) const {
    for (const Kernel& kernel : kernels()) {
      const bool has_options =
          kernel.general || (!general_ && (!problem_.queries.segment_ids ||
                                           takes_segments(pass, kernel.head_dim, false)));
      if (kernel.pass == pass && kernel.dtype == problem_.dtype && has_options &&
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

  HeadMap output(const Kernel& kernel, const HeadTensor& tensor, const Side& side,
                 int channels) const {
    constexpr int kWarpRows = 16;
    const bool by_tma = kernel.tiling().staged_output || kernel.pass == Pass::kAllGradients;
    if (by_tma && queue_) return head_map(tensor, side.rows, channels, kWarpRows);
    return {.tensor = tensor};
  }

  // Completes `params` and runs a pass, or the part of it that `batches` and `heads` select.
  template <class Params>
  void run(const Kernel& kernel, Params& params, Interval batches, Interval heads,
           int heads_per_unit = 1) {
    const bool keys_resident = keeps_keys_resident(kernel.pass);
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
    // A box lies within one page, and is bounded by itself.
    const int box_keys =
        cache_.table && cache_.table_width > 1 ? std::gcd(keys, cache_.page_size) : keys;
    const Side key_side = cache_.table ? Side{.rows = box_keys} : problem.keys;
    key_maps[0] = map(keys_.score, key_side, problem.head_dim, box_keys);
    key_maps[1] = map(keys_.value, key_side, problem.value_dim, box_keys);
    params.bias_by_tma = tiling.staged_bias && bias_suits_tma(problem);
    if (params.bias_by_tma) params.bias = bias_map(problem, queries);
  }

  Problem problem_;
  CacheLayout cache_;
  Operands queries_, keys_;
  Workspace& workspace_;
  std::optional<Queue> queue_;
  Machine machine_;
  bool general_;
};

bool is_empty(const Problem& problem) { return problem.stored_batch() == 0 || problem.heads == 0; }

// The single pass needs five products where two passes need seven, but its sums of dQ must be
// zeroed first and rounded afterwards. Up to about 8 keys a query for each channel, that costs
// more.
bool few_keys_per_query(const Problem& problem, int head_dim) {
  int64_t keys =
      problem.packed() ? problem.keys.rows / greater(problem.batch, 1) : problem.keys.rows;
  if (!problem.packed() && problem.upper <= 0)
    keys -= lesser(problem.queries.rows, problem.keys.rows) / 2;
  return lesser<int64_t>(keys, problem.upper - problem.lower + 1) <= 8 * head_dim;
}

class Backward {
 public:
  Backward(const BackwardArgs& args, int device, Workspace& workspace, std::optional<Queue> queue)
      : args_(args),
        problem_(args.problem),
        workspace_(workspace),
        queue_(queue),
        call_(problem_, {args.q, args.dout}, {args.k, args.v}, device, workspace, queue),
        wants_dbias_(args.dbias.data && problem_.queries.rows > 0 && problem_.keys.rows > 0) {
    common_.lse = args.lse;
    common_.dlse = args.dlse;
    common_.delta = args.delta;
  }

  void run() {
    if (const Kernel* kernel = single_pass()) return run_single_pass(*kernel);
    run_over_queries();
    const Kernel* paired = call_.find(Pass::kKeyValueGradients);
    if (paired) return run_over_keys({paired});
    run_over_keys({&call_.require(Pass::kKeyGradient), &call_.require(Pass::kValueGradient)});
  }

 private:
  const Kernel* single_pass() const {
    // It sums dQ in no fixed order, and has no registers left for the bias's gradient.
    if (problem_.deterministic || wants_dbias_ || problem_.queries.rows == 0) return nullptr;
    const Kernel* kernel = call_.find(Pass::kAllGradients);
    // Two passes would also apply the score options twice.
    if (!kernel || kernel->general) return kernel;
    return few_keys_per_query(problem_, kernel->head_dim) ? nullptr : kernel;
  }

  void run_single_pass(const Kernel& kernel) {
    cuda::QuerySums& sums = common_.query_sums;
    sums.panel_channels = kernel.tiling().dq_piece_channels(kernel.head_dim);
    sums.panels = ceil_div(problem_.head_dim, sums.panel_channels);
    sums.data = workspace_.take<float>(problem_.statistic_count() * sums.channels());
    if (queue_) cuda::begin_backward(args_, sums, *queue_);
    run_over_keys({&kernel});
    if (queue_) cuda::finish_query_gradient(args_, sums, *queue_);
  }

  void run_over_queries() {
    if (problem_.queries.rows == 0) return;
    const Kernel& kernel = call_.require(Pass::kQueryGradient);
    BackwardParams params = common_;
    if (queue_) {
      params.out = head_map(args_.out, problem_.queries.rows, problem_.value_dim,
                            kernel.tiling().tile_rows());
    }
    params.resident_gradient[0].rounded =
        call_.output(kernel, args_.dq, problem_.queries, problem_.head_dim);
    run_pass(kernel, params, 1, !dbias_goes_by_key());
  }

  void run_over_keys(std::initializer_list<const Kernel*> kernels) {
    if (problem_.keys.rows == 0) return;
    const Kernel& first = **kernels.begin();
    const int heads_per_unit =
        heads_summed_on_chip(problem_, first.tiling().tile_rows(), call_.machine());
    const int parts = problem_.group() / heads_per_unit;
    BackwardParams params = common_;
    auto& [dk, dv] = params.resident_gradient;
    dk.rounded = call_.output(first, args_.dk, problem_.keys, problem_.head_dim);
    dv.rounded = call_.output(first, args_.dv, problem_.keys, problem_.value_dim);
    if (parts > 1) {
      const int64_t rows = problem_.stored_batch() * problem_.keys.rows * problem_.kv_heads * parts;
      dk.partial_sums = workspace_.take<float>(rows * problem_.head_dim);
      dv.partial_sums = workspace_.take<float>(rows * problem_.value_dim);
    }
    for (const Kernel* kernel : kernels) {
      run_pass(*kernel, params, heads_per_unit, kernel == &first && dbias_goes_by_key());
    }
    if (queue_ && parts > 1) {
      cuda::finish_key_value_gradients(args_, dk.partial_sums, dv.partial_sums, parts, *queue_);
    }
  }

  // A bias that all queries share is summed over them on chip.
  bool dbias_goes_by_key() const {
    return args_.dbias.query_stride == 0 && args_.dbias.key_stride != 0;
  }

  void run_pass(const Kernel& kernel, const BackwardParams& given, int heads_per_unit,
                bool owns_dbias) {
    BackwardParams params = given;
    const bool with_dbias = wants_dbias_ && owns_dbias;
    // Under a softcap, the bias needs dS before the cap's derivative and the others need it after.
    const bool apart = problem_.softcap > 0;
    if (!with_dbias || apart) {
      call_.run(kernel, params, {0, problem_.batch}, {0, problem_.heads}, heads_per_unit);
    }
    if (!with_dbias) return;
    if (apart) params.resident_gradient[0] = params.resident_gradient[1] = {};
    params.dbias = args_.dbias;

    // Launching the slices that share an element one after another fixes the order of its sum.
    const int batches =
        problem_.deterministic && args_.dbias.batch_stride == 0 ? 1 : problem_.batch;
    const int heads = problem_.deterministic && args_.dbias.head_stride == 0 ? 1 : problem_.heads;
    for (int batch = 0; batch < problem_.batch; batch += batches) {
      for (int head = 0; head < problem_.heads; head += heads) {
        call_.run(kernel, params, {batch, batch + batches}, {head, head + heads}, heads_per_unit);
      }
    }
  }

  const BackwardArgs& args_;
  const Problem& problem_;
  Workspace& workspace_;
  std::optional<Queue> queue_;
  Call call_;
  bool wants_dbias_;
  BackwardParams common_{};
};

}  // namespace

void enqueue(const ForwardArgs& args, int device, Workspace& workspace,
             std::optional<Queue> queue) {
  const Problem& problem = args.problem;
  if (is_empty(problem) || problem.queries.rows == 0) return;
  if (args.cache.table && args.cache.table_width > 1 && args.cache.page_size % 16 != 0) {
    throw std::invalid_argument("the sm90 forward needs pages of a multiple of 16 slots");
  }
  Call call(problem, {args.q}, {args.k, args.v}, device, workspace, queue, args.cache);
  ForwardParams params;
  params.cache = args.cache;
  const Kernel& kernel = call.require(Pass::kForward);
  params.out = call.output(kernel, args.out, problem.queries, problem.value_dim);
  params.lse = args.lse;
  call.run(kernel, params, {0, problem.batch}, {0, problem.heads});
}

void enqueue(const BackwardArgs& args, int device, Workspace& workspace,
             std::optional<Queue> queue) {
  if (!is_empty(args.problem)) Backward(args, device, workspace, queue).run();
}

}  // namespace flash::sm90
