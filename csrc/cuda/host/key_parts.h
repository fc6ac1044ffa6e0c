// Divides the tiles of a backward pass among thread blocks, so that it balances for any group size
// and head count.
#pragma once

#include "cuda/host/call.h"

namespace flash::cuda {

// `may_interleave` says whether the kernel takes `Part::ways`.
Part divide_tiles(const Problem& problem, const Kernel& kernel, Machine machine,
                  bool may_interleave);

// The tables for cutting the long tiles of a Mask, in a kernel that takes `Part::ways`. Their
// capacity is 0 if no mask could make that worth while.
LongTiles plan_long_tiles(const Problem& problem, const Kernel& kernel, Machine machine, Part part,
                          Workspace& workspace);

}  // namespace flash::cuda
