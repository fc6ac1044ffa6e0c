// The memory-bound kernels that run before and after the backward passes.
#pragma once

#include "core/api.h"
#include "cuda/common/gradient_outputs.h"

namespace flash::cuda {

// Computes delta, and zeroes the sums if there are any.
void begin_backward(const BackwardArgs& args, QuerySums sums, Queue queue);

// Scales and rounds the sums into dQ.
void finish_query_gradient(const BackwardArgs& args, QuerySums sums, Queue queue);

// Adds up each head's `parts` partial sums, of those resident gradients that have any.
void finish_parts(const Problem& problem, bool keys_resident, const PassOutputs& outputs, int parts,
                  Queue queue);

}  // namespace flash::cuda
