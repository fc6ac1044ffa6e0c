// Python's tensors and its Problem as core/ sees them. Tensors arrive through DLPack, so no
// framework is linked.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include "core/api.h"
#include "core/refusal.h"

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

DType dtype_of(const TensorView& view);

// From (batch, row, head, channel) or (row, head, channel). Its elements must be of `dtype`.
HeadTensor head_tensor(const TensorView& view, DType dtype, const char* name);

// The same for a tensor of any alignment, to which it lowers `alignment`.
HeadTensor head_tensor(const TensorView& view, DType dtype, const char* name, int& alignment);

// Whether `v` is a view of the first channels of `k`, or both are empty.
bool is_latent(const TensorView& k, const TensorView& v);

// One contiguous fp32 for each query, or null from an empty view.
float* statistic(const TensorView& view);

// From (batch, head, query, key), or from an empty view.
ScoreTensor score_tensor(const TensorView& view);

// `problem` is a flash_attn._problem.Problem. A field that this does not know is an error.
ForwardArgs read_forward(const TensorView& q, pybind11::handle k, pybind11::handle v,
                         pybind11::handle out, pybind11::handle lse, pybind11::handle problem);

// Bytes on the device of `model`, from its framework's allocator, which keeps them until the stream
// is done with them. That is DLPack's, or else Python's `allocate(model, bytes)`.
class Scratch {
 public:
  Scratch(pybind11::handle model, DLDevice device, pybind11::handle allocate, size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void* data() const { return data_; }

 private:
  DLManagedTensorVersioned* managed_ = nullptr;
  pybind11::object tensor_;
  void* data_ = nullptr;
};

void bind_xla(pybind11::module_& module);

}  // namespace flash
