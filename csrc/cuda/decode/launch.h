// Turns a routed call into launches of the decode, merge and append kernels.
#pragma once

#include "core/kvcache.h"
#include "cuda/host/call.h"

namespace flash::cuda::decode {

void enqueue(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call);

// Gives the forward that is to follow. Its new ends and rotated queries lie in the workspace.
ForwardArgs enqueue_append(const AppendArgs& args, const Call& call);

}  // namespace flash::cuda::decode
