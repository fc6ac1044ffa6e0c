#include "cuda/host/backward_passes.h"

#include "cuda/helpers/gradient_helpers.h"
#include "cuda/helpers/residues.h"

namespace flash::cuda {
namespace {

class BackwardPasses {
 public:
  BackwardPasses(const BackwardLauncher& launcher, const BackwardArgs& args, const Call& call)
      : launcher_(launcher), args_(args), problem_(args.problem), call_(call) {}

  // All three gradients, with delta before them.
  void single(const Kernel& kernel) const {
    QuerySums sums = launcher_.sums_for(kernel);
    sums.panels = ceil_div(problem_.head_dim, sums.panel_channels);
    sums.data = call_.workspace.take<float>(QuerySums::stored_rows(problem_) * sums.channels());
    if (call_.queue) begin_backward(args_, sums, *call_.queue);
    over_keys(kernel, sums);
    if (call_.queue) finish_query_gradient(args_, sums, *call_.queue);
  }

  void over_queries(const Kernel& kernel) const {
    if (problem_.queries.rows == 0) return;
    if (call_.queue && !launcher_.computes_delta) begin_backward(args_, {}, *call_.queue);
    run(kernel, {.resident = {{args_.dq}}}, 1, !dbias_goes_by_key());
  }

  // Without `sums`, it leaves dQ out.
  void over_keys(const Kernel& kernel, QuerySums sums = {}) const {
    if (problem_.keys.rows == 0) return;
    const int heads_per_unit =
        heads_summed_on_chip(problem_, kernel.tile_rows, call_.machine(kernel));
    const int parts = problem_.group() / heads_per_unit;
    PassOutputs outputs{.resident = {{args_.dk}, {args_.dv}}, .query_sums = sums};
    auto& [dk, dv] = outputs.resident;
    if (parts > 1) {
      const int64_t rows = problem_.stored_batch() * problem_.keys.rows * problem_.kv_heads * parts;
      dk.partial_sums = call_.workspace.take<float>(rows * problem_.head_dim);
      dv.partial_sums = call_.workspace.take<float>(rows * problem_.value_dim);
    }
    run(kernel, outputs, heads_per_unit, dbias_goes_by_key());
    if (call_.queue && parts > 1) {
      finish_key_value_gradients(args_, dk.partial_sums, dv.partial_sums, parts, *call_.queue);
    }
  }

 private:
  // A bias that all queries share is summed over them on chip.
  bool dbias_goes_by_key() const {
    return args_.dbias.query_stride == 0 && args_.dbias.key_stride != 0;
  }

  void run(const Kernel& kernel, PassOutputs outputs, int heads_per_unit, bool owns_dbias) const {
    const auto launch = [&](Interval batches, Interval heads) {
      launcher_.launch(kernel, args_, outputs, {batches, heads, heads_per_unit}, call_);
    };
    const bool with_dbias = args_.wants_dbias() && owns_dbias;
    // Under a softcap, the bias needs dS before the cap's derivative and the others need it after.
    const bool apart = problem_.softcap > 0;
    if (!with_dbias || apart) launch({0, problem_.batch}, {0, problem_.heads});
    if (!with_dbias) return;
    if (apart) outputs = {};
    outputs.dbias = args_.dbias;

    // Launching the slices that share an element one after another fixes the order of its sum.
    const bool in_order = problem_.deterministic;
    const int batches = in_order && args_.dbias.batch_stride == 0 ? 1 : problem_.batch;
    const int heads = in_order && args_.dbias.head_stride == 0 ? 1 : problem_.heads;
    for (int batch = 0; batch < problem_.batch; batch += batches) {
      for (int head = 0; head < problem_.heads; head += heads) {
        launch({batch, batch + batches}, {head, head + heads});
      }
    }
  }

  const BackwardLauncher& launcher_;
  const BackwardArgs& args_;
  const Problem& problem_;
  const Call& call_;
};

}  // namespace

void enqueue_backward(const Route& route, const BackwardLauncher& launcher, BackwardArgs args,
                      const Call& call) {
  float* const residues = call.workspace.take<float>(args.problem.statistic_count());
  args.residues = residues;
  if (call.queue) {
    BackwardArgs tiled = args;
    tiled.problem = as_tiles_see_it(args.problem);
    find_residues(tiled, residues, call.device.multiprocessors, *call.queue);
  }
  const BackwardPasses passes(launcher, args, call);
  for (const auto& [kernel, _] : route) {
    if (kernel->pass == Pass::kQueryGradient) {
      passes.over_queries(*kernel);
    } else if (route.size() == 1) {
      passes.single(*kernel);
    } else {
      passes.over_keys(*kernel);
    }
  }
}

}  // namespace flash::cuda
