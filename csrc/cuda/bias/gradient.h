// The gradient of a bias, for both NVIDIA families.
#pragma once

#include "cuda/host/call.h"

namespace flash::cuda::bias {

// After the backward's passes, whose delta and residues it reads. It writes all of `args.dbias`.
void enqueue_gradient(const BackwardArgs& args, bool has_wgmma, const Call& call);

}  // namespace flash::cuda::bias
