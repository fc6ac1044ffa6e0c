#include "cuda/host/backward_passes.h"

#include "cuda/helpers/gradient_helpers.h"
#include "cuda/helpers/residues.h"
#include "cuda/host/key_parts.h"

namespace flash::cuda {
namespace {

class BackwardPasses {
 public:
  BackwardPasses(const BackwardLauncher& launcher, const BackwardArgs& args, Share share,
                 const Call& call)
      : launcher_(launcher), args_(args), problem_(args.problem), share_(share), call_(call) {}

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
    if (call_.queue && !launcher_.computes_delta(kernel)) begin_backward(args_, {}, *call_.queue);
    in_parts(kernel, {.resident = {{args_.dq}}});
  }

  // Without `sums`, it leaves dQ out.
  void over_keys(const Kernel& kernel, QuerySums sums = {}) const {
    if (problem_.keys.rows == 0) return;
    in_parts(kernel, {.resident = {{args_.dk}, {args_.dv}}, .query_sums = sums});
  }

 private:
  void in_parts(const Kernel& kernel, PassOutputs outputs) const {
    const bool keys_resident = keeps_keys_resident(kernel.pass);
    const int group = keys_resident ? problem_.group() : 1;
    Workspace scratch = call_.workspace.borrow();  // which the next pass may use again
    Part part{.heads_per_unit = group};
    // Partial sums would be added up over the short sequences' gradients too.
    if (!share_.is_remainder()) {
      const Machine machine = call_.machine(kernel);
      const bool interleaves = launcher_.interleaves(kernel);
      part = divide_tiles(problem_, kernel, machine, interleaves);
      if (interleaves) part.long_tiles = plan_long_tiles(problem_, kernel, machine, part, scratch);
    }
    part.share = share_;

    const int parts = group / part.heads_per_unit * part.ways;
    const int64_t units = problem_.heads / group * parts;
    const auto take_sums = [&](int index, int channels) {
      const int rows = (keys_resident ? problem_.keys : problem_.queries).rows;
      if (parts > 1) {
        outputs.resident[index].partial_sums =
            scratch.take<float>(problem_.stored_batch() * rows * units * channels);
      }
      outputs.piece_sums[index] =
          scratch.take<float>(units * part.long_tiles.capacity * kernel.tile_rows * channels);
    };
    if (kernel.pass != Pass::kValueGradient) take_sums(0, problem_.head_dim);
    if (keys_resident && kernel.pass != Pass::kKeyGradient) take_sums(1, problem_.value_dim);

    launcher_.launch(kernel, args_, outputs, part, {call_.device, scratch, call_.queue});
    call_.workspace.make_room_for(scratch);
    if (!call_.queue) return;
    if (parts > 1) finish_parts(problem_, keys_resident, outputs, parts, *call_.queue);
    if (part.long_tiles.capacity) {
      finish_pieces(problem_, outputs, part.long_tiles, kernel.tile_rows, parts, *call_.queue);
    }
  }

  const BackwardLauncher& launcher_;
  const BackwardArgs& args_;
  const Problem& problem_;
  Share share_;
  const Call& call_;
};

}  // namespace

const float* enqueue_backward(const Route& route, const BackwardLauncher& launcher,
                              BackwardArgs args, const Call& call) {
  float* const residues = call.workspace.take<float>(args.problem.statistic_count());
  args.residues = residues;
  if (call.queue) {
    BackwardArgs tiled = args;
    tiled.problem = as_tiles_see_it(args.problem);
    find_residues(tiled, residues, call.device.multiprocessors, *call.queue);
  }
  for (const auto& [kernel, share] : route) {
    const BackwardPasses passes(launcher, args, share, call);
    if (kernel->pass == Pass::kQueryGradient) {
      passes.over_queries(*kernel);
    } else if (route.size() == 1) {
      passes.single(*kernel);
    } else {
      passes.over_keys(*kernel);
    }
  }
  return residues;
}

}  // namespace flash::cuda
