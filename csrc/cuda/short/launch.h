// The launcher of the short and the medium kernels.
#pragma once

#include "cuda/host/call.h"

namespace flash::short_keys {

void enqueue(const cuda::Kernel& kernel, const ForwardArgs& args, Share share,
             const cuda::Call& call);
void enqueue(const cuda::Kernel& kernel, BackwardArgs args, Share share, const cuda::Call& call);

}  // namespace flash::short_keys
