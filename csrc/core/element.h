// The types of a tensor's elements.
#pragma once

#include "core/portable.h"

namespace flash {

enum class DType : int32_t { kFloat16, kBFloat16, kFloat32, kBool, kFloat8 };

struct DTypeFacts {
  const char* name;  // as PyTorch and NumPy spell it
  int bytes;
};

inline constexpr DTypeFacts kDTypes[] = {
    {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"bool", 1}, {"float8_e4m3fn", 1}};

constexpr const char* name_of(DType dtype) { return kDTypes[int(dtype)].name; }
constexpr int bytes_of(DType dtype) { return kDTypes[int(dtype)].bytes; }

// Kernels move this many bytes at a time, so heads begin and end on its multiples.
inline constexpr int kChunkBytes = 16;

constexpr int chunk_elements(DType dtype) { return kChunkBytes / bytes_of(dtype); }

constexpr bool suits_bias(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32 ||
         dtype == DType::kBool;
}

// A gradient has the type of its tensor.
struct ElementTypes {
  DType q = DType::kBFloat16, kv = DType::kBFloat16, out = DType::kBFloat16;

  constexpr bool operator==(const ElementTypes&) const = default;
};

}  // namespace flash
