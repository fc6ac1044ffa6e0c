// Python's tensors and its Problem as core/ sees them. Tensors arrive through DLPack, so no
// framework is linked.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <stdexcept>

#include "core/api.h"

namespace flash {

// A Python tensor's metadata, valid while the tensor lives. None gives an empty view.
struct TensorView {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  int rank = -1;
  int64_t shape[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // in elements; 0 where the size is 1
  DLDataType dtype = {};
  DLDevice device = {};

  explicit operator bool() const { return rank >= 0; }
};

// `tensor` is None, a DLPack capsule, or has a type with DLPack's C exchange API.
TensorView view_of(pybind11::handle tensor);

// The device of `tensor`, with `stream` if that is an integer and else the framework's current one.
Queue queue_of(pybind11::handle tensor, const TensorView& view, pybind11::handle stream);

// Thrown for a tensor that the kernels cannot address in place. Python retries with a copy.
struct LayoutError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

DType dtype_of(const TensorView& view);

// From (batch, row, head, channel) or (row, head, channel).
HeadTensor head_tensor(const TensorView& view, const char* name);

// From (batch, head, query, key), or from an empty view.
ScoreTensor score_tensor(const TensorView& view);

// Reads all of a flash_attn._problem.Problem except its cache fields.
Problem read_problem(pybind11::handle problem, const TensorView& q, const TensorView& k,
                     const TensorView& v);

// `table` is None, a block table, or a vector of cache rows: a table with one page per sequence.
CacheLayout read_layout(const TensorView& k_cache, pybind11::handle table,
                        pybind11::handle first_slots);

ForwardArgs read_forward(const TensorView& q, pybind11::handle k, pybind11::handle v,
                         pybind11::handle out, pybind11::handle lse, pybind11::handle problem,
                         pybind11::handle table, pybind11::handle first_slots);

// Scratch from Python's `allocate(device, bytes)`, which is not called for 0 bytes. The framework's
// allocator keeps the memory until the stream is done with it.
class Scratch {
 public:
  Scratch(pybind11::handle allocate, int device, size_t bytes);
  void* data() const { return data_; }

 private:
  pybind11::object tensor_;
  void* data_ = nullptr;
};

void bind_kvcache(pybind11::module_& module);
void bind_xla(pybind11::module_& module);

}  // namespace flash
