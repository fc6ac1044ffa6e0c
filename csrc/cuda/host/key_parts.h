// Divides the tiles of a backward pass among thread blocks, so that it balances for any group size
// and head count.
#pragma once

#include "cuda/host/call.h"

namespace flash::cuda {

// `may_interleave` says whether the kernel takes `Part::ways`.
Part divide_tiles(const Problem& problem, const Kernel& kernel, Machine machine,
                  bool may_interleave);

}  // namespace flash::cuda
