// Python's tensors, seen through DLPack.
#include <algorithm>
#include <string>

#include "bindings/python.h"

namespace py = pybind11;

namespace flash {
namespace {

const DLPackExchangeAPI& exchange_api(py::handle tensor) {
  // One entry is enough: a process seldom has a second tensor type. The GIL guards it.
  static py::handle known_type;
  static const DLPackExchangeAPI* known_api = nullptr;
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(known_type)) {
    const py::object capsule = type.attr("__dlpack_c_exchange_api__");
    const auto* api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api) throw py::error_already_set();
    if (api->header.version.major != DLPACK_MAJOR_VERSION) {
      throw std::runtime_error("flash_attn was built for another major version of DLPack");
    }
    if (!api->dltensor_from_py_object_no_sync) {  // which DLPack makes optional
      throw std::runtime_error("flash_attn cannot view this type of tensor through DLPack");
    }
    known_type.dec_ref();
    known_type = type.inc_ref();
    known_api = api;
  }
  return *known_api;
}

DLTensor describe(py::handle tensor) {
  if (PyCapsule_CheckExact(tensor.ptr())) {
    void* managed = PyCapsule_GetPointer(tensor.ptr(), "dltensor");
    if (!managed) throw py::error_already_set();
    return static_cast<DLManagedTensor*>(managed)->dl_tensor;
  }
  DLTensor described;
  if (exchange_api(tensor).dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
    throw py::error_already_set();
  }
  return described;
}

bool is_empty(const TensorView& view) { return std::count(view.shape, view.shape + view.rank, 0); }

}  // namespace

TensorView view_of(py::handle tensor) {
  if (tensor.is_none()) return {};
  const DLTensor described = describe(tensor);
#ifndef FLASH_HOST_TENSORS
  if (described.device.device_type == kDLCPU) {
    throw std::invalid_argument("a tensor is in host memory, but the kernels run on a GPU");
  }
#endif
  if (described.ndim > TensorView::kMaxRank)
    throw std::invalid_argument("a tensor's rank is over 5");
  TensorView view{.data = static_cast<char*>(described.data) + described.byte_offset,
                  .rank = described.ndim,
                  .dtype = described.dtype,
                  .device = described.device};
  int64_t dense_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    const int64_t size = view.shape[axis] = described.shape[axis];
    view.strides[axis] = size == 1 ? 0 : described.strides ? described.strides[axis] : dense_stride;
    dense_stride *= size;
  }
  return view;
}

Queue queue_of(py::handle tensor, const TensorView& view, py::handle stream) {
  Queue queue{.device = view.device.device_id};
  if (!stream.is_none()) {
    queue.stream = reinterpret_cast<void*>(stream.cast<uintptr_t>());
  } else if (view.device.device_type != kDLCPU &&
             exchange_api(tensor).current_work_stream(view.device.device_type, queue.device,
                                                      &queue.stream) != 0) {
    throw py::error_already_set();
  }
  return queue;
}

DType dtype_of(const TensorView& view) {
  const DLDataType type = view.dtype;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLBool) return DType::kBool;
  if (type.code == kDLFloat8_e4m3fn) return DType::kFloat8;
  throw std::invalid_argument("the kernels take float16, bfloat16, float32, e4m3 and bool tensors");
}

HeadTensor head_tensor(const TensorView& view, DType dtype, const char* name, int& alignment) {
  if (dtype_of(view) != dtype) {
    throw std::invalid_argument(std::string(name) + " must be " + name_of(dtype));
  }
  const int64_t* strides = view.strides + view.rank - 3;
  const int64_t channels = view.shape[view.rank - 1];
  const HeadTensor tensor{view.data, view.rank == 4 ? view.strides[0] : 0, strides[0], strides[1]};
  uint64_t bytes = alignment | channels * bytes_of(dtype);
  if (!is_empty(view)) {
    if (strides[2] != 1 && channels > 1) {
      throw LayoutError(std::string(name) + " needs contiguous heads");
    }
    bytes |= reinterpret_cast<uintptr_t>(view.data) |
             (tensor.batch_stride | tensor.row_stride | tensor.head_stride) * bytes_of(dtype);
  }
  alignment = int(bytes & -bytes);
  return tensor;
}

HeadTensor head_tensor(const TensorView& view, DType dtype, const char* name) {
  int alignment = kChunkBytes;
  const HeadTensor tensor = head_tensor(view, dtype, name, alignment);
  require_chunks(alignment);
  return tensor;
}

bool is_latent(const TensorView& k, const TensorView& v) {
  const int channels = k.rank - 1;
  if (v.shape[channels] > k.shape[channels]) return false;
  return is_empty(k) ||
         (v.data == k.data && std::equal(k.strides, k.strides + channels, v.strides));
}

float* statistic(const TensorView& view) {
  if (!view || is_empty(view)) return static_cast<float*>(view.data);
  int64_t dense_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; dense_stride *= view.shape[axis--]) {
    if (view.shape[axis] > 1 && view.strides[axis] != dense_stride) {
      throw LayoutError("the LSE, its gradient and delta must be contiguous");
    }
  }
  return static_cast<float*>(view.data);
}

ScoreTensor score_tensor(const TensorView& view) {
  if (!view) return {};
  const DType dtype = dtype_of(view);
  if (!suits_bias(dtype)) throw std::invalid_argument(std::string("no bias is ") + name_of(dtype));
  return {view.data, dtype, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

Scratch::Scratch(py::handle model, DLDevice device, py::handle allocate, size_t bytes) {
  if (bytes == 0) return;
  if (!PyCapsule_CheckExact(model.ptr())) {
    int64_t size = bytes;
    DLTensor wanted{.device = device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    // Its errors are mere text. Python's allocator then raises the framework's own.
    const auto ignore = [](void*, const char*, const char*) {};
    if (exchange_api(model).managed_tensor_allocator(&wanted, &managed_, nullptr, ignore) == 0) {
      data_ = static_cast<char*>(managed_->dl_tensor.data) + managed_->dl_tensor.byte_offset;
      return;
    }
    managed_ = nullptr;
    PyErr_Clear();  // which a dispatch mode may have left
  }
  tensor_ = allocate(model, bytes);
  data_ = view_of(tensor_).data;
}

Scratch::~Scratch() {
  if (managed_) managed_->deleter(managed_);
}

}  // namespace flash
