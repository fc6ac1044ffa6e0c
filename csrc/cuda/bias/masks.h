// A bias costs a kernel its fast loop, and lets it skip nothing. So one that is really a mask is
// first turned into a form that does.
#pragma once

#include "cuda/host/call.h"

namespace flash::cuda::bias {

// The same call, with segment IDs for a key padding mask or a Mask for a bool bias, where that
// pays.
Problem with_masks_apart(const Problem& problem, const Call& call);

}  // namespace flash::cuda::bias
