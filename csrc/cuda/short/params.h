// What the host hands a kernel for short sequences.
#pragma once

#include "core/schedule.h"
#include "cuda/common/divisor.h"

namespace flash::short_keys {

// A forward has the first four.
enum Tensor { kQ, kK, kV, kOut, kDout, kDq, kDk, kDv, kTensors };

constexpr bool has_keys_as_rows(int tensor) {
  return tensor == kK || tensor == kV || tensor == kDk || tensor == kDv;
}

// A slice is one KV head of one sequence. Thread block b takes slices b, b + gridDim.x, and so on,
// so those that run together read neighbouring memory. Offsets within a slice fit 32 bits.
struct PassParams {
  Problem problem;
  Share share;
  int slices;
  int is_ragged;  // a bool would be loaded into a register, and an int need not
  cuda::Divisor kv_heads, group;
  // A dense forward with few slices cuts their rows into parts, which then count as slices.
  cuda::Divisor parts;
  int part_rows;
  HeadTensor tensors[kTensors];

  FLASH_INLINE int channels(Tensor tensor) const {
    const bool makes_scores = tensor == kQ || tensor == kK || tensor == kDq || tensor == kDk;
    return makes_scores ? problem.head_dim : problem.value_dim;
  }
};

struct ForwardParams : PassParams {
  float* lse;
};

struct BackwardParams : PassParams {
  const float *lse, *dlse;
  const float* residues;  // only for the medium kernels
  float* delta;
  // (thread block, row, key) of a whole tile, or null: each one's part of the bias's gradient.
  float* bias_sums;
};

}  // namespace flash::short_keys
