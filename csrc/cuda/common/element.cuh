// The element types that kernels compute on. Any other has no traits, and fails to compile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/element.h"
#include "cuda/ptx/address.cuh"

namespace flash::cuda {

using Half = __half;
using BFloat16 = __nv_bfloat16;
// An e4m3 code, which cuda/common/float8.cuh converts.
enum class Float8 : uint8_t {};

template <class Element>
struct ElementTraits;

template <>
struct ElementTraits<Half> {
  static constexpr float kLargest = 65504.f;

  static FLASH_DEVICE uint32_t pack_pair(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  static FLASH_DEVICE float2 unpack_pair(uint32_t word) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  }
};

template <>
struct ElementTraits<BFloat16> {
  static constexpr float kLargest = 0x1.FEp127f;

  static FLASH_DEVICE uint32_t pack_pair(float first, float second) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  static FLASH_DEVICE float2 unpack_pair(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  }
};

template <class Element>
FLASH_DEVICE uint32_t pack_pair(float first, float second) {
  return ElementTraits<Element>::pack_pair(first, second);
}

template <class Element>
FLASH_DEVICE float2 unpack_pair(uint32_t word) {
  return ElementTraits<Element>::unpack_pair(word);
}

template <DType kType>
struct ElementFor;

template <>
struct ElementFor<DType::kFloat16> : std::type_identity<Half> {};

template <>
struct ElementFor<DType::kBFloat16> : std::type_identity<BFloat16> {};

template <>
struct ElementFor<DType::kFloat8> : std::type_identity<Float8> {};

template <DType kType>
using ElementOf = typename ElementFor<kType>::type;

// On the host: gives visit(element) for an element of that type.
template <class Visit>
auto with_element(DType dtype, Visit visit) {
  if (dtype == DType::kFloat16) return visit(Half{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  throw std::invalid_argument(std::string("no CUDA kernel computes on ") + name_of(dtype));
}

}  // namespace flash::cuda
