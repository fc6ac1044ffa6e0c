// The launches of the wide forward: list, attention and merge.
#pragma once

#include "cuda/host/call.h"

namespace flash::sm90 {

void enqueue_wide(const cuda::Kernel& kernel, const ForwardArgs& args, Share share,
                  const cuda::Call& call);

}  // namespace flash::sm90
