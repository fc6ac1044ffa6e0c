// The launches of the split forward: list, attention and merge. The wide forward shares them.
#pragma once

#include "cuda/host/call.h"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

void enqueue_split(const cuda::Kernel& kernel, const ForwardArgs& args, Share share,
                   const cuda::Call& call);

// The rows of a TMA box of `args`' pages, or 0 if they are better gathered.
int box_rows_for(const ForwardArgs& args, int block_columns);

// What both forwards take. `paged` is with_pages(), and `box_rows` is box_rows_for() or 0.
SplitParams shared_params(const ForwardArgs& paged, const PieceSchedule& planned, int box_rows,
                          const cuda::DeviceInfo& device);

void list_pieces(const PieceParams& params, Queue queue);
void merge_pieces(const PieceParams& params, int multiprocessors, Queue queue);

// A worker is one thread block, or a cluster of two if it `is_paired`.
template <class Params>
void launch_pieces(const cuda::Kernel& kernel, const Params& params, bool is_paired,
                   const cuda::Call& call) {
  const PiecePlan& plan = params.plan;
  cuda::set_up_schedule(params.problem, params.schedule, *call.queue);
  if (plan.list) list_pieces(params, *call.queue);
  cuda::launch(reinterpret_cast<void (*)(Params)>(kernel.function),
               {dim3(plan.workers, 1 + is_paired), kernel.threads, kernel.shared_bytes, is_paired},
               params, *call.queue);
  if (plan.may_split) merge_pieces(params, call.device.multiprocessors, *call.queue);
}

}  // namespace flash::sm90
