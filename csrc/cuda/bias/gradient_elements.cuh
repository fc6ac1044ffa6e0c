// A bias's gradient has any floating type, to which each element's whole sum is rounded once.
#pragma once

#include "core/problem.h"
#include "cuda/common/element.cuh"

namespace flash::cuda::bias {

template <class Visit>
FLASH_DEVICE void with_elements(const ScoreTensor& gradient, Visit visit) {
  if (gradient.dtype == DType::kBFloat16) visit(static_cast<BFloat16*>(gradient.data));
  if (gradient.dtype == DType::kFloat16) visit(static_cast<Half*>(gradient.data));
  if (gradient.dtype == DType::kFloat32) visit(static_cast<float*>(gradient.data));
}

FLASH_DEVICE void store_element(const ScoreTensor& gradient, int64_t index, float value) {
  with_elements(gradient, [&]<class Element>(Element* to) { to[index] = Element(value); });
}

}  // namespace flash::cuda::bias
