// The launches of the split forward: list, attention and merge.
#pragma once

#include "cuda/host/call.h"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

void enqueue_split(const cuda::Kernel& kernel, const ForwardArgs& args, Share share,
                   const cuda::Call& call);

void list_pieces(const PieceParams& params, Queue queue);
void merge_pieces(const PieceParams& params, int multiprocessors, Queue queue);

}  // namespace flash::sm90
