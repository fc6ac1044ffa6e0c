#include "cuda/host/backward_passes.h"

#include "cuda/helpers/gradient_helpers.h"
#include "cuda/helpers/overlapped_helpers.h"
#include "cuda/helpers/residues.h"
#include "cuda/host/key_parts.h"

namespace flash::cuda {
namespace {

// Of a dense call's queries, roughly.
double mean_keys_seen(const Problem& problem) {
  const Band band = make_band(problem, problem.queries.rows, problem.keys.rows, true);
  const auto seen = [&](int row) { return greater(band.seen_by(row).size(), 0); };
  return (seen(0) + 2.0 * seen(band.rows / 2) + seen(band.rows - 1)) / 4;
}

// Whether a single pass is long enough to hide its helpers, and has tiles for blocks that start
// late.
bool helpers_fit_beside(const Problem& problem, const Kernel& kernel, Machine machine) {
  constexpr int kFewestKeys = 384, kFewestWaves = 2;
  const int64_t tiles = tile_bound(problem, problem.keys, kernel.tile_rows) * problem.heads;
  if (mean_keys_seen(problem) < kFewestKeys || tiles < kFewestWaves * machine.resident_blocks ||
      problem.statistic_count() > kMaxRows) {
    return false;
  }
  // A part takes each of its blocks for all its heads, which may be too coarse to even that out.
  constexpr int kMostHeads = 32;
  const Part part = divide_tiles(problem, kernel, machine, /*may_interleave=*/true);
  return part.ways == 1 || part.heads_per_unit <= kMostHeads;
}

// Whether the pass over keys may start before the kernel that computes delta has ended.
bool may_overlap(const Route& route, const BackwardLauncher& launcher, const Problem& problem,
                 const Call& call) {
  if (!launcher.overlaps || is_ragged(problem)) return false;
  if (problem.queries.rows == 0 || problem.keys.rows == 0) return false;
  const Kernel& first = *route.begin()->kernel;
  if (route.size() == 1) return helpers_fit_beside(problem, first, call.machine(first));
  // The second pass's tables would be made in between.
  return launcher.computes_delta(first) && !problem.mask.cells && !problem.keys.segment_ids;
}

// Whether each pass's list of tiles may be made beside the kernel before it. A Mask's lists need
// its maps, and the widest heads' passes share their scratch, for their partial sums.
bool may_list_ahead(const Route& route, const Problem& problem) {
  return is_ragged(problem) && problem.queries.rows > 0 && !problem.mask.cells && route.size() <= 2;
}

// How many of the pass's thread blocks to give up, so that the rounding keeps pace with it.
int blocks_for_rounding(const Problem& problem, int64_t tiles, int blocks) {
  constexpr int kKeysPerRounding = 32;  // whose GEMMs take as long as rounding their query's sums
  const int wanted = blocks * kKeysPerRounding / mean_keys_seen(problem) + 0.5;
  if (is_triangular(problem)) return wanted;
  // Tiles of equal length must not need another wave.
  return lesser<int64_t>(wanted, blocks - ceil_div(tiles, ceil_div<int64_t>(tiles, blocks)));
}

// The zeros that the call's first kernel leaves for one pass. Either may be null.
struct Counters {
  int* tickets;
  int* finished;  // see Overlap
};

class BackwardPasses {
 public:
  BackwardPasses(const BackwardLauncher& launcher, const BackwardArgs& args, Share share,
                 Counters counters, bool lists_ahead, const Call& call)
      : launcher_(launcher),
        args_(args),
        problem_(args.problem),
        share_(share),
        counters_(counters),
        lists_ahead_(lists_ahead),
        call_(call) {}

  // All three gradients, with delta before them.
  void single(const Kernel& kernel) const {
    QuerySums sums = launcher_.sums_for(kernel);
    sums.panels = ceil_div(problem_.head_dim, sums.panel_channels);
    sums.data = call_.workspace.take<float>(QuerySums::stored_rows(problem_) * sums.channels());
    if (counters_.finished) return single_beside_helpers(kernel, sums);
    if (call_.queue) begin_backward(args_, sums, *call_.queue);
    over_keys(kernel, {}, sums);
    if (call_.queue) finish_query_gradient(args_, sums, *call_.queue);
  }

  void over_queries(const Kernel& kernel) const {
    if (problem_.queries.rows == 0) return;
    if (call_.queue && !launcher_.computes_delta(kernel)) begin_backward(args_, {}, *call_.queue);
    in_parts(kernel, {.resident = {{args_.dq}}});
  }

  // Without `sums`, it leaves dQ out.
  void over_keys(const Kernel& kernel, Overlap overlap, QuerySums sums = {}) const {
    if (problem_.keys.rows == 0) return;
    in_parts(kernel, key_outputs(overlap, sums));
  }

 private:
  PassOutputs key_outputs(Overlap overlap, QuerySums sums) const {
    return {.resident = {{args_.dk}, {args_.dv}}, .query_sums = sums, .overlap = overlap};
  }

  void single_beside_helpers(const Kernel& kernel, QuerySums sums) const {
    constexpr int kBeginningShare = 6;  // one in so many multiprocessors starts with delta
    const int blocks = call_.machine(kernel).resident_blocks;
    // Under a Mask, every head has some of the last tiles.
    int* const finished = problem_.mask.cells ? nullptr : counters_.finished;
    const auto launch = [&](const PassOutputs& outputs, Part part, const Call& call) {
      const Schedule schedule = call.plan(kernel, problem_, part, {.persistent = true});
      if (!call.queue) return;
      set_up_schedule(problem_, schedule, *call.queue);
      begin_beside(args_, sums, schedule, blocks, ceil_div(blocks, kBeginningShare), *call.queue);
      part.is_set_up = true;
      if (finished) part.spare_blocks = blocks_for_rounding(problem_, work_bound(schedule), blocks);
      launcher_.launch(kernel, args_, outputs, part, call);
      if (finished) return finish_beside(args_, sums, schedule, finished, *call.queue);
      finish_query_gradient(args_, sums, *call.queue);
    };
    in_parts(kernel, key_outputs({.awaits_delta = true, .finished = finished}, sums), launch);
  }

  void in_parts(const Kernel& kernel, const PassOutputs& outputs) const {
    in_parts(kernel, outputs, [&](const PassOutputs& with_sums, Part part, const Call& call) {
      launcher_.launch(kernel, args_, with_sums, part, call);
    });
  }

  // Calls launch(outputs, part, call), and adds up what that leaves.
  template <class Launch>
  void in_parts(const Kernel& kernel, PassOutputs outputs, Launch launch) const {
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
    part.clear_counter = counters_.tickets;
    part.lists_ahead = lists_ahead_;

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

    launch(outputs, part, Call{call_.device, scratch, call_.queue});
    call_.workspace.make_room_for(scratch);
    // The next pass's list is written while this one's is read.
    if (lists_ahead_ && !keys_resident) call_.workspace.take<char>(scratch.size());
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
  Counters counters_;
  bool lists_ahead_;
  const Call& call_;
};

}  // namespace

const float* enqueue_backward(const Route& route, const BackwardLauncher& launcher,
                              BackwardArgs args, const Call& call) {
  float* const residues = call.workspace.take<float>(args.problem.statistic_count());
  args.residues = residues;
  const Problem& problem = args.problem;
  const bool is_single = route.size() == 1, overlaps = may_overlap(route, launcher, problem, call);

  const int count = route.size() + (overlaps && is_single ? problem.batch * problem.heads : 0);
  int* const zeros = call.workspace.take<int>(count);
  if (call.queue) {
    BackwardArgs tiled = args;
    tiled.problem = as_tiles_see_it(problem);
    find_residues(tiled, residues, call.device.multiprocessors, *call.queue,
                  {zeros, count, overlaps ? args.delta : nullptr});
  }
  const bool lists_ahead = may_list_ahead(route, problem);
  int* next_zero = zeros;
  for (const auto& [kernel, share] : route) {
    const Counters counters{.tickets = problem.queries.rows > 0 ? next_zero++ : nullptr,
                            .finished = overlaps && is_single ? zeros + 1 : nullptr};
    const BackwardPasses passes(launcher, args, share, counters, lists_ahead, call);
    if (kernel->pass == Pass::kQueryGradient) {
      passes.over_queries(*kernel);
    } else if (is_single) {
      passes.single(*kernel);
    } else {
      passes.over_keys(*kernel, {.awaits_delta = overlaps});
    }
  }
  return residues;
}

}  // namespace flash::cuda
