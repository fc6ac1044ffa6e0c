// The memory-bound kernels that run before and after the backward passes.
#pragma once

#include "core/api.h"
#include "core/schedule.h"
#include "cuda/common/gradient_outputs.h"

namespace flash::cuda {

// Computes delta, and zeroes the sums if there are any.
void begin_backward(const BackwardArgs& args, QuerySums sums, Queue queue);

// Scales and rounds the sums into dQ.
void finish_query_gradient(const BackwardArgs& args, QuerySums sums, Queue queue);

// Adds up each head's `parts` partial sums, of those resident gradients that have any.
void finish_parts(const Problem& problem, bool keys_resident, const PassOutputs& outputs, int parts,
                  Queue queue);

// Adds up the pieces of long tiles, each with `parts` units for a KV head, into dK and dV. It comes
// after finish_parts(), which has no sums for those rows.
void finish_pieces(const Problem& problem, const PassOutputs& outputs, const LongTiles& tiles,
                   int tile_rows, int parts, Queue queue);

}  // namespace flash::cuda
