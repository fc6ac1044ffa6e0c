// TMA's descriptions of the tensors that the kernels read.
#pragma once

#include <cuda.h>

#include "core/problem.h"

namespace flash::sm90 {

// Boxes are `box_rows` by one panel. A box at corner_of() reads zeros past its sequence's end, so
// a neighbour's NaN never reaches a product.
CUtensorMap head_map(const Problem& problem, const HeadTensor& tensor, const Side& side, int heads,
                     int channels, int box_rows);

// Whether bias_map() can describe the bias, and the kernels take it as it is.
bool bias_suits_tma(const Problem& problem);

// Corners are (key, query, 0, head, batch).
CUtensorMap bias_map(const Problem& problem, int box_queries);

}  // namespace flash::sm90
