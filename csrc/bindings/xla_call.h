// Turns the buffers and attributes of an XLA custom call into the core's arguments.
#pragma once

#include <string_view>
#include <vector>

#include "core/problem.h"
#include "xla/ffi/api/ffi.h"

namespace flash::xla_call {

// A row-major array. flash_attn/jax/_backends/fused.py gives the names.
struct Buffer {
  std::string_view name;
  xla::ffi::DataType dtype;
  std::vector<int64_t> shape;
  void* data;
};

struct Options {
  static constexpr size_t kCount = 9;

  std::string_view family;
  double scale, softcap, dropout_p;
  int64_t lower, upper;
  bool bottom_right, deterministic;
  int64_t attention_chunk;
};

// These throw std::invalid_argument for a buffer that is missing, does not fit the others or is
// unknown.
ForwardArgs forward_args(const std::vector<Buffer>& buffers, const Options& options);
BackwardArgs backward_args(const std::vector<Buffer>& buffers, const Options& options);

}  // namespace flash::xla_call
