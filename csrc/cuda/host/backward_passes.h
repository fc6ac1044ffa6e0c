// Runs a backward's route, with the scratch and the helper kernels that its passes need.
#pragma once

#include "cuda/common/gradient_outputs.h"
#include "cuda/host/call.h"
#include "cuda/host/router.h"

namespace flash::cuda {

// What a family adds to that.
struct BackwardLauncher {
  // Plans one launch and, if the call has a queue, makes it.
  void (*launch)(const Kernel&, const BackwardArgs&, const PassOutputs&, Part, const Call&);
  // The layout and the panels' width of the sums that this kernel adds dQ into.
  QuerySums (*sums_for)(const Kernel&);
  bool (*computes_delta)(const Kernel&);  // in this pass over queries
  bool (*interleaves)(const Kernel&);     // whether it takes `Schedule::ways` and `long_tiles`
  bool overlaps = false;                  // whether its passes over keys take an Overlap
};

// All but a bias's gradient. Returns `BackwardArgs::residues`.
const float* enqueue_backward(const Route& route, const BackwardLauncher& launcher,
                              BackwardArgs args, const Call& call);

}  // namespace flash::cuda
