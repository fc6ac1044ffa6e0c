// What the host hands a kernel.
#pragma once

#include <cuda.h>

#include "core/schedule.h"
#include "cuda/common/divisor.h"
#include "cuda/common/gradient_outputs.h"
#include "cuda/sm90/tensor_maps.h"
#include "cuda/sm90/tiling.h"

namespace flash::sm90 {

constexpr Tiling tiling_of(const KernelRow& row) {
  if (row.pass == Pass::kWideForward) return kWideTiling;
  if (row.types.q == DType::kFloat8) return fp8_tiling(row.pass, row.head_dim);
  if (row.types.kv == DType::kFloat8) return widening_tiling(row.head_dim);
  return tiling_for(row.pass, row.head_dim, row.value_dim, row.is_general());
}

struct PassParams {
  // Forward: {Q} and {K, V}. Backward: {K, V} and {Q, dO}, or the other way round.
  HeadMap resident[2], streamed[2];
  CUtensorMap bias;
  bool bias_by_tma;
  // The remaining_scale() for base 2. A kernel that multiplied would load it among its wgmma.
  float scale_log2;
  Problem problem;
  Schedule schedule;
};

// Of an output's HeadMap, only `tensor` is set unless the kernel stores it by TMA.
struct ForwardParams : PassParams {
  cuda::Divisor tile_tokens;
  int query_box_rows;
  HeadMap out;
  float* lse;
  Descale q_descale, k_descale, v_descale;
  bool values_are_transposed;  // by fp8/prepass.cu
};

// A GradientOutput, ready for TMA.
struct GradientMap {
  HeadMap rounded;
  float *partial_sums, *piece_sums;
};

struct BackwardParams : PassParams {
  const float *lse, *residues;
  // A pass that computes `delta` reads `out` and `dlse`. The others read `delta`.
  HeadMap out;
  const float* dlse;
  float* delta;
  GradientMap resident_gradient[2];
  QuerySums query_sums;
  Overlap overlap;
};

}  // namespace flash::sm90
