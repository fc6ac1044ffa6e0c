// When the scale is applied to the scores.
#pragma once

#include "core/problem.h"

namespace flash {

// What turns a score into a logit: the scale, or after a softcap's tanh, the cap.
FLASH_INLINE float logit_factor(const Problem& problem) {
  return problem.softcap > 0.f ? problem.softcap : problem.scale;
}

// Kernels let that factor ride on a multiply-add that is needed anyway, and divide ALiBi's slopes
// by it. That is the bias's, or the softmax's, which takes only a positive one.
FLASH_INLINE bool scales_first(const Problem& problem) { return !(logit_factor(problem) > 0.f); }

// What the score options leave to the softmax.
FLASH_INLINE float remaining_scale(const Problem& problem) {
  return scales_first(problem) || problem.bias.data ? 1.f : logit_factor(problem);
}

}  // namespace flash
