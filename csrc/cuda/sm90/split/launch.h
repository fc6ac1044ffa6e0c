// The launches of the split forward: list, attention and merge.
#pragma once

#include "cuda/host/call.h"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

void enqueue_split(const cuda::Kernel& kernel, const ForwardArgs& args, Share share,
                   const cuda::Call& call);

// The rows of a TMA box of `args`' pages, or 0 if they are better gathered.
int box_rows_for(const ForwardArgs& args, int block_columns);

void list_pieces(const PieceParams& params, Queue queue);
void merge_pieces(const PieceParams& params, int multiprocessors, Queue queue);

}  // namespace flash::sm90
