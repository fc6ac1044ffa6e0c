// The memory-bound kernels that run before and after the backward passes, and what they exchange.
#pragma once

#include "core/api.h"

namespace flash::cuda {

// The fp32 sums that blocks add dQ into: (batch, head, panel, row, channel), so that a run of rows
// is one bulk copy. A row's groups of 8 channels are permuted by its number, which lets a warp
// stage it in shared memory without bank conflicts.
struct QuerySums {
  float* data;
  int panels, panel_channels;  // the latter is 32 or 64

  FLASH_INLINE int channels() const { return panels * panel_channels; }

  FLASH_INLINE float* row_at(const Problem& problem, int batch, int head, int panel,
                             int row) const {
    const int64_t head_start = problem.statistic_index(batch, head, 0) * panels;
    return data + (head_start + int64_t{panel} * problem.queries.rows + row) * panel_channels;
  }

  // Where channels [8 * group, 8 * group + 8) of a panel lie within the row.
  static FLASH_INLINE int group_index(int row, int group) { return (group ^ (row & 3)) * 8; }
};

// Where a pass leaves the gradient of a resident tensor. With neither pointer, it is dropped.
struct GradientOutput {
  HeadTensor rounded;
  // Contiguous fp32 (batch, row, unit, channel), used when several units share a KV head.
  float* partial_sums;
};

// All that a backward pass may write. What is null is left out.
struct PassOutputs {
  GradientOutput resident[2];  // dK and dV, or dQ
  QuerySums query_sums;
  ScoreTensor dbias;
};

// Computes delta, and zeroes the sums if there are any.
void begin_backward(const BackwardArgs& args, QuerySums sums, Queue queue);

// Scales and rounds the sums into dQ.
void finish_query_gradient(const BackwardArgs& args, QuerySums sums, Queue queue);

// Adds up each KV head's `parts` partial sums (see GradientOutput) into dK and dV.
void finish_key_value_gradients(const BackwardArgs& args, const float* key_sums,
                                const float* value_sums, int parts, Queue queue);

}  // namespace flash::cuda
