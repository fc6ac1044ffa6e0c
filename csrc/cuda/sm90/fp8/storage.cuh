// The shared memory of the kernels for q, k and v in e4m3.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace flash::sm90 {

inline constexpr int kTransposingWarps = 4;

// A forward's shared memory, and one more barrier for each stage:
//
//   transposed  V(j), transposed  filled by the transposing warps, after `values` was full
template <class Config, class Forward>
struct Fp8Storage {
  Forward forward;
  Pipeline<Config::kStages> transposed_pipeline;  // released as `values`
  bool has_ended;

  FLASH_DEVICE void init_barriers() {
    forward.init_barriers();
    transposed_pipeline.init(kTransposingWarps, 1);
    has_ended = false;
  }
};

}  // namespace flash::sm90
