#include "cuda/sm80/launch.h"

#include "core/scaling.h"
#include "cuda/sm80/params.h"

namespace flash::sm80 {
namespace {

constexpr TileOrder kOrder{.persistent = false};

void launch_backward(const Kernel& kernel, const BackwardArgs& args, const PassOutputs& outputs,
                     Part part, const Call& call) {
  const Problem problem = as_tiles_see_it(args.problem);
  PassParams pass{problem,
                  call.plan(kernel, problem, part, kOrder),
                  {args.q, args.dout},
                  {args.k, args.v},
                  remaining_scale(problem)};
  if (pass.schedule.keys_resident) std::swap(pass.resident, pass.streamed);
  if (call.queue)
    call.launch(kernel, BackwardParams{pass, args.lse, args.residues, args.delta, outputs}, kOrder);
}

QuerySums sums_for(const Kernel&) {
  return {.layout = QuerySums::Layout::kOctets, .panel_channels = kQueryPanelChannels};
}

bool never(const Kernel&) { return false; }

}  // namespace

void enqueue_forward(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call) {
  const Problem problem = as_tiles_see_it(args.problem, args.cache);
  const Schedule schedule = call.plan(kernel, problem, {.share = share}, kOrder);
  if (!call.queue) return;
  const PassParams pass{problem, schedule, {args.q}, {args.k, args.v}, remaining_scale(problem)};
  const Divisor page_size(greater(args.cache.page_size, 1));
  const ForwardParams params{pass,      args.out,       args.lse,      args.cache,
                             page_size, args.k_descale, args.v_descale};
  call.launch(kernel, params, kOrder);
}

const BackwardLauncher kBackwardLauncher{launch_backward, sums_for, /*computes_delta=*/never,
                                         /*interleaves=*/never};

}  // namespace flash::sm80
