// TMA's descriptions of the tensors that the kernels read.
//
// TMA checks only the bounds of the whole tensor, but rows past the end of a sequence must read as
// zeros: a neighbour's NaN would survive a weight of 0. So, much as in Triton's ragged descriptors,
// a head's map is (channel, row, fine offset, coarse offset). A sequence is placed at the end of
// the row dimension, where the hardware bounds it, and the last two coordinates add whatever
// 64-bit offset moves it there. A negative one wraps round. Moving the base address instead
// faults, as TMA touches it while it fills in zeros.
#pragma once

#include <cuda.h>

#include <array>

#include "core/problem.h"

namespace flash::sm90 {

inline constexpr int kFineOffsetShift = 4, kCoarseOffsetShift = 34;

struct HeadMap {
  CUtensorMap map;
  HeadTensor tensor;
  int rows;
};

// Boxes are `box_rows` by one panel. The tensor must not be empty.
HeadMap head_map(const HeadTensor& tensor, DType dtype, int rows, int channels, int box_rows);

// `sizes` and corners are (channel, slot, head, page). What does not exist reads as zeros.
CUtensorMap page_map(const HeadTensor& pages, DType dtype, std::array<int, 4> sizes, int box_rows);

// Corners are (channel, head, token, batch). A box is a consumer's rows: tokens of `heads` each.
CUtensorMap packed_query_map(const Problem& problem, const HeadTensor& q, int heads);

// Whether bias_map() can describe the bias, and the kernels take it as it is.
bool bias_suits_tma(const Problem& problem);

// Corners are (key, query, head, batch).
CUtensorMap bias_map(const Problem& problem, int box_queries);

}  // namespace flash::sm90
