// The single pass's two helpers, in a form that runs beside it on a few multiprocessors.
//
// Alone they wait for DRAM while every tensor core idles. One multiprocessor can move four times
// its share of DRAM's bandwidth, so beside the pass they take a quarter of the machine's time.
#pragma once

#include "core/api.h"
#include "core/schedule.h"
#include "cuda/common/gradient_outputs.h"

namespace flash::cuda {

// begin_backward() in so many thread blocks, in the order in which `schedule` needs the rows. The
// pass must follow at once, with Overlap::awaits_delta.
void begin_beside(const BackwardArgs& args, QuerySums sums, const Schedule& schedule,
                  int pass_blocks, int own_blocks, Queue queue);

// finish_query_gradient() for each run of heads as soon as its Overlap::finished count is full. It
// must follow the pass at once.
void finish_beside(const BackwardArgs& args, QuerySums sums, const Schedule& schedule,
                   const int* finished, Queue queue);

}  // namespace flash::cuda
