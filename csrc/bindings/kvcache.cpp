// Decode and append. flash_attn/backends/decode.py, the only caller, has checked the shapes.
#include "core/kvcache.h"

#include "bindings/python.h"

namespace py = pybind11;

namespace flash {
namespace {

int32_t* indices_of(py::handle tensor) { return static_cast<int32_t*>(view_of(tensor).data); }

// `table` is a block table, or a vector of cache rows: a table with one page per sequence.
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
          .first_slots = indices_of(first_slots)};
}

void decode(py::handle q, py::handle k, py::handle v, py::handle out, py::handle lse,
            py::handle problem, py::handle table, py::handle first_slots, int num_splits,
            py::handle allocate, py::handle stream) {
  const TensorView q_view = view_of(q), k_view = view_of(k), v_view = view_of(v);
  const DecodeArgs args{.forward = {.problem = read_problem(problem, q_view, k_view, v_view),
                                    .q = head_tensor(q_view, "q"),
                                    .k = head_tensor(k_view, "k_cache"),
                                    .v = head_tensor(v_view, "v_cache"),
                                    .out = head_tensor(view_of(out), "out"),
                                    .lse = static_cast<float*>(view_of(lse).data)},
                        .cache = read_layout(k_view, table, first_slots),
                        .num_splits = num_splits};
  const Queue queue = queue_of(q, q_view, stream);
  const Scratch scratch(allocate, queue.device, workspace_size(args, queue.device));
  const py::gil_scoped_release unlocked;
  run(args, scratch.data(), queue);
}

void append(py::handle k, py::handle v, py::handle k_cache, py::handle v_cache, py::handle table,
            py::handle first_slots, py::handle old_ends, py::handle new_ends, py::handle q,
            py::handle rotated_q, py::handle cos, py::handle sin, bool interleaved,
            bool queries_advance, py::handle /*allocate*/, py::handle stream) {
  const TensorView k_view = view_of(k), v_view = view_of(v), cache_view = view_of(k_cache);
  AppendArgs args{.dtype = dtype_of(k_view),
                  .batch = int(k_view.shape[0]),
                  .kv_heads = int(k_view.shape[2]),
                  .head_dim = int(k_view.shape[3]),
                  .value_dim = int(v_view.shape[3]),
                  .new_keys = int(k_view.shape[1]),
                  .k = head_tensor(k_view, "k"),
                  .v = head_tensor(v_view, "v"),
                  .k_cache = head_tensor(cache_view, "k_cache"),
                  .v_cache = head_tensor(view_of(v_cache), "v_cache"),
                  .cache = read_layout(cache_view, table, first_slots),
                  .old_ends = indices_of(old_ends),
                  .new_ends = indices_of(new_ends)};
  if (const TensorView cos_view = view_of(cos)) {
    const TensorView q_view = view_of(q);
    args.queries = int(q_view.shape[1]);
    args.heads = int(q_view.shape[2]);
    args.q = head_tensor(q_view, "q");
    args.rotated_q = head_tensor(view_of(rotated_q), "rotated_q");
    args.rotary = {.cos = cos_view.data,
                   .sin = view_of(sin).data,
                   .is_float32 = dtype_of(cos_view) == DType::kFloat32,
                   .positions = int(lesser<int64_t>(cos_view.shape[0], kMaxRows)),
                   .dim = 2 * int(cos_view.shape[1]),
                   .interleaved = interleaved,
                   .queries_advance = queries_advance};
  }
  const Queue queue = queue_of(k, k_view, stream);
  const py::gil_scoped_release unlocked;
  run(args, queue);
}

}  // namespace

void bind_kvcache(py::module_& module) {
  module.def("can_decode", can_decode);
  module.def("decode", decode);
  module.def("append", append);
}

}  // namespace flash
