// Turns a routed call into sm90 launches.
#pragma once

#include "cuda/host/backward_passes.h"

namespace flash::sm90 {

void enqueue_forward(const cuda::Kernel& kernel, const ForwardArgs& args, Share share,
                     const cuda::Call& call);

extern const cuda::BackwardLauncher kBackwardLauncher;

}  // namespace flash::sm90
