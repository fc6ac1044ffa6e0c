// What the host hands a kernel.
#pragma once

#include "core/schedule.h"
#include "cuda/common/divisor.h"
#include "cuda/common/gradient_outputs.h"
#include "cuda/sm80/tiling.h"

namespace flash::sm80 {

// Each side has a "score" tensor, Q or K, and a "value" tensor, dO or V.
enum Role { kScore, kValue };

struct PassParams {
  Problem problem;
  Schedule schedule;
  HeadTensor resident[2], streamed[2];  // by Role
  float remaining_scale;

  FLASH_INLINE int channels(int role) const {
    return role == kScore ? problem.head_dim : problem.value_dim;
  }
};

struct ForwardParams : PassParams {
  HeadTensor out;
  float* lse;
  CacheLayout cache;
  Divisor page_size;
  Descale k_descale, v_descale;
};

struct BackwardParams : PassParams {
  const float *lse, *residues, *delta;
  PassOutputs outputs;
};

}  // namespace flash::sm80
