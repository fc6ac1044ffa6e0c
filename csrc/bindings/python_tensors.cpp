#include <algorithm>
#include <string>

#include "bindings/python.h"
#include "core/dropout.h"

namespace py = pybind11;

// A named tuple's field, by a position that is looked up once.
#define FLASH_FIELD(tuple, name)                                         \
  ([&] {                                                                 \
    static const Py_ssize_t index =                                      \
        (tuple).attr("_fields").attr("index")(#name).cast<Py_ssize_t>(); \
    return item_of(tuple, index);                                        \
  }())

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

py::handle item_of(py::handle tuple, Py_ssize_t index) {
  PyObject* const item = PyTuple_GetItem(tuple.ptr(), index);
  if (!item) throw py::error_already_set();
  return item;
}

int checked_size(int64_t size, const char* what) {
  if (size > kMaxRows) {
    throw std::invalid_argument(std::string(what) + " is " + std::to_string(size) +
                                ", but the kernels take at most " + std::to_string(kMaxRows));
  }
  return int(size);
}

int read_bound(py::handle bound, int unbounded) {
  return bound.is_none() ? unbounded : clamp<int64_t>(bound.cast<int64_t>(), -kMaxRows, kMaxRows);
}

template <class T>
const T* data_of(py::handle tensor) {
  return static_cast<const T*>(view_of(tensor).data);
}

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
  throw std::invalid_argument("the kernels take float16, bfloat16, float32 and bool tensors");
}

HeadTensor head_tensor(const TensorView& view, const char* name) {
  const int64_t* strides = view.strides + view.rank - 3;
  const HeadTensor tensor{view.data, view.rank == 4 ? view.strides[0] : 0, strides[0], strides[1]};
  const bool empty = std::count(view.shape, view.shape + view.rank, 0) > 0;
  const bool aligned = reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
                       (tensor.batch_stride | tensor.row_stride | tensor.head_stride) % 8 == 0;
  if (view.shape[view.rank - 1] % 8 != 0 || !(empty || (aligned && strides[2] == 1))) {
    throw LayoutError(std::string(name) + " needs contiguous heads in multiples of 16 bytes");
  }
  return tensor;
}

ScoreTensor score_tensor(const TensorView& view) {
  if (!view) return {};
  return {view.data,       dtype_of(view),  view.strides[0],
          view.strides[1], view.strides[2], view.strides[3]};
}

Problem read_problem(py::handle from, const TensorView& q, const TensorView& k,
                     const TensorView& v) {
  const TensorView query_starts = view_of(FLASH_FIELD(from, cu_seqlens_q));
  Problem problem{.dtype = dtype_of(q),
                  .batch = checked_size(query_starts ? query_starts.shape[0] - 1 : q.shape[0],
                                        "the batch size"),
                  .heads = checked_size(q.shape[q.rank - 2], "the head count"),
                  .kv_heads = int(k.shape[k.rank - 2]),
                  .head_dim = int(q.shape[q.rank - 1]),
                  .value_dim = int(v.shape[v.rank - 1]),
                  .queries = {.rows = checked_size(q.shape[q.rank - 3], "the query length"),
                              .starts = static_cast<const int32_t*>(query_starts.data),
                              .used = data_of<int32_t>(FLASH_FIELD(from, seqused_q)),
                              .segment_ids = data_of<int64_t>(FLASH_FIELD(from, segment_ids_q)),
                              .offset = FLASH_FIELD(from, row_offset).cast<int>()},
                  .keys = {.rows = checked_size(k.shape[k.rank - 3], "the key length"),
                           .starts = data_of<int32_t>(FLASH_FIELD(from, cu_seqlens_k)),
                           .used = data_of<int32_t>(FLASH_FIELD(from, seqused_k)),
                           .segment_ids = data_of<int64_t>(FLASH_FIELD(from, segment_ids_k)),
                           .offset = FLASH_FIELD(from, col_offset).cast<int>()},
                  .scale = FLASH_FIELD(from, scale).cast<float>(),
                  .lower = read_bound(FLASH_FIELD(from, lower), -kMaxRows),
                  .upper = read_bound(FLASH_FIELD(from, upper), kMaxRows),
                  .bottom_right = FLASH_FIELD(from, bottom_right).cast<bool>(),
                  .softcap = FLASH_FIELD(from, softcap).cast<float>(),
                  .bias = score_tensor(view_of(FLASH_FIELD(from, bias))),
                  .sink = data_of<float>(FLASH_FIELD(from, sink)),
                  .rng_state = data_of<int64_t>(FLASH_FIELD(from, rng_state)),
                  .deterministic = FLASH_FIELD(from, deterministic).cast<bool>()};

  if (const TensorView slopes = view_of(FLASH_FIELD(from, alibi_slopes))) {
    problem.alibi_slopes = static_cast<const float*>(slopes.data);
    problem.alibi_batch_stride = slopes.rank == 2 ? slopes.strides[0] : 0;
    problem.alibi_head_stride = slopes.strides[slopes.rank - 1];
  }
  if (problem.rng_state) {
    const double p = FLASH_FIELD(from, dropout_p).cast<double>();
    problem.dropout_threshold = dropout_threshold(p);
    problem.keep_scale = float(1 / (1 - p));
    problem.batch_offset = FLASH_FIELD(from, batch_offset).cast<int>();
    problem.head_offset = FLASH_FIELD(from, head_offset).cast<int>();
  }
  return problem;
}

CacheLayout read_layout(const TensorView& k_cache, py::handle table, py::handle first_slots) {
  const TensorView entries = view_of(table);
  const int64_t width = entries.rank == 2 ? entries.shape[1] : 1;
  if (greater(greater(k_cache.shape[0], width), width * k_cache.shape[1]) > kMaxRows) {
    throw std::invalid_argument("the kernels take at most 2^29 pages, and slots per sequence");
  }
  return {.pages = int(k_cache.shape[0]),
          .page_size = int(k_cache.shape[1]),
          .table = static_cast<const int32_t*>(entries.data),
          .table_width = int(width),
          .first_slots = static_cast<const int32_t*>(view_of(first_slots).data)};
}

ForwardArgs read_forward(const TensorView& q, py::handle k, py::handle v, py::handle out,
                         py::handle lse, py::handle problem, py::handle table,
                         py::handle first_slots) {
  const TensorView k_view = view_of(k), v_view = view_of(v);
  return {.problem = read_problem(problem, q, k_view, v_view),
          .q = head_tensor(q, "q"),
          .k = head_tensor(k_view, "k"),
          .v = head_tensor(v_view, "v"),
          .out = head_tensor(view_of(out), "out"),
          .lse = static_cast<float*>(view_of(lse).data),
          .cache = k_view.rank == 4 ? read_layout(k_view, table, first_slots) : CacheLayout{}};
}

Scratch::Scratch(py::handle allocate, int device, size_t bytes) {
  if (bytes == 0) return;
  tensor_ = allocate(device, bytes);
  data_ = view_of(tensor_).data;
}

}  // namespace flash
