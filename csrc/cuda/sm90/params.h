// What the host hands a kernel, and the table of kernels that were built.
#pragma once

#include <cuda.h>

#include <span>

#include "core/schedule.h"
#include "cuda/gradient_helpers.h"
#include "cuda/sm90/tensor_maps.h"
#include "cuda/sm90/tiling.h"

namespace flash::sm90 {

struct PassParams {
  // Forward: {Q} and {K, V}. Backward: {K, V} and {Q, dO}, or the other way round.
  HeadMap resident[2], streamed[2];
  CUtensorMap bias;
  bool bias_by_tma;
  Problem problem;
  Schedule schedule;
};

// Of an output's HeadMap, only `tensor` is set unless the kernel stores it by TMA.
struct ForwardParams : PassParams {
  HeadMap out;
  float* lse;
  CacheLayout cache;
};

// Where a pass leaves the gradient of a resident tensor. With neither pointer, it is dropped.
struct GradientOutput {
  HeadMap rounded;
  // Contiguous fp32 (batch, row, unit, channel), used when several units share a KV head.
  float* partial_sums;
};

struct BackwardParams : PassParams {
  const float* lse;
  // A pass over queries reads `out` and `dlse` and writes `delta`. The others read `delta`.
  HeadMap out;
  const float* dlse;
  float* delta;
  GradientOutput resident_gradient[2];
  cuda::QuerySums query_sums;
  ScoreTensor dbias;
};

struct Kernel {
  const char* name;
  DType dtype;
  Pass pass;
  int head_dim, value_dim;  // the largest that it takes
  bool general;
  const void* function;
  int shared_bytes;

  constexpr Tiling tiling() const { return tiling_for(pass, head_dim, value_dim, general); }
};

// By head size, and plain before general. build_tools/sm90_kernels.py generates the definition.
std::span<const Kernel> kernels();

}  // namespace flash::sm90
