// Which of a call's sequences go to the kernels for short ones.
#pragma once

#include "cuda/host/router.h"

namespace flash::cuda {

// Empty if they would not pay. They take the whole of a dense call. In a packed one, the family's
// own kernels must follow: for longer sequences, rows outside any, and offsets that are invalid.
Route short_route(const Family& family, const ForwardArgs& args);
Route short_route(const Family& family, const BackwardArgs& args);

// How a kernel cuts each slice's rows, so that more thread blocks share them.
struct RowParts {
  int count = 1, rows = kMaxRows;
};
RowParts row_parts(const Kernel& kernel, const Problem& problem, int multiprocessors);

// Whether each thread block sums the bias's gradient over its sequences. Otherwise that has a
// kernel of its own.
bool sums_bias_gradient_on_chip(const Kernel& kernel, const BackwardArgs& args);

}  // namespace flash::cuda
