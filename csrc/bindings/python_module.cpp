// The extension module. It trusts shapes, which the front end has checked.
#include "bindings/python.h"
#include "core/kvcache.h"

#ifdef FLASH_FOR_NVIDIA
#include "cuda/api.h"
#else
#include "hip/runtime.h"
#endif

namespace py = pybind11;

namespace flash {
namespace {

template <class Args>
void plan_and_run(const Args& args, std::string_view family, py::handle q, const TensorView& q_view,
                  py::handle allocate, py::handle stream) {
  const Queue queue = queue_of(q, q_view, stream);
  const Scratch scratch(q, q_view.device, allocate, workspace_size(args, family, queue.device));
  // A launch blocks while the stream's queue is full.
  const py::gil_scoped_release unlocked;
  run(args, family, scratch.data(), queue);
}

void forward(std::string_view family, py::handle q, py::handle k, py::handle v, py::handle problem,
             py::handle out, py::handle lse, py::handle allocate, py::handle stream) {
  const TensorView q_view = view_of(q);
  const ForwardArgs args = read_forward(q_view, k, v, out, lse, problem);
#ifndef FLASH_FOR_NVIDIA
  require_chunks(args.alignment);
#endif
  plan_and_run(args, family, q, q_view, allocate, stream);
}

void backward(std::string_view family, py::handle q, py::handle k, py::handle v, py::handle out,
              py::handle dout, py::handle dq, py::handle dk, py::handle dv, py::handle lse,
              py::handle dlse, py::handle delta, py::handle dbias, py::handle problem,
              py::handle allocate, py::handle stream) {
  const TensorView q_view = view_of(q);
  const ForwardArgs forward = read_forward(q_view, k, v, out, lse, problem);
  if (forward.cache.has_table() || forward.cache.first_slots) {
    throw std::invalid_argument("attention over a KV cache has no backward");
  }
  require_chunks(forward.alignment);
  const ElementTypes types = forward.problem.types;
  const BackwardArgs args{.problem = forward.problem,
                          .q = forward.q,
                          .k = forward.k,
                          .v = forward.v,
                          .out = forward.out,
                          .dout = head_tensor(view_of(dout), types.out, "dout"),
                          .dq = head_tensor(view_of(dq), types.q, "dq"),
                          .dk = head_tensor(view_of(dk), types.kv, "dk"),
                          .dv = head_tensor(view_of(dv), types.kv, "dv"),
                          .lse = forward.lse,
                          .dlse = statistic(view_of(dlse)),
                          .delta = statistic(view_of(delta)),
                          .dbias = score_tensor(view_of(dbias))};
  plan_and_run(args, family, q, q_view, allocate, stream);
}

void append_and_attend(std::string_view family, py::handle q, py::handle k_cache,
                       py::handle v_cache, py::handle problem, py::handle out, py::handle lse,
                       py::handle k, py::handle v, py::handle cos, py::handle sin, bool interleaved,
                       py::handle positions, bool queries_advance, py::handle allocate,
                       py::handle stream) {
  const TensorView q_view = view_of(q), k_view = view_of(k);
  AppendArgs args{.forward = read_forward(q_view, k_cache, v_cache, out, lse, problem),
                  .new_keys = k_view.rank == 4 ? int(k_view.shape[1]) : 0};
  require_chunks(args.forward.alignment);
  const DType dtype = args.forward.problem.types.q;
  args.k = head_tensor(k_view, dtype, "k");
  if (!v.is_none()) args.v = head_tensor(view_of(v), dtype, "v");
  if (args.forward.problem.is_latent && !v.is_none() &&
      !(cos.is_none() && is_latent(k_view, view_of(v)))) {
    throw LayoutError("the kernels write k and v at once, so in a latent cache they must agree");
  }
  if (const TensorView cos_view = view_of(cos)) {
    const bool is_float32 = dtype_of(cos_view) == DType::kFloat32;
    if (!is_float32 && dtype_of(cos_view) != dtype) {
      throw std::invalid_argument("the rotary tables must be float32, or of q's type");
    }
    if (cos_view.shape[1] % chunk_elements(dtype) != 0) {
      throw LayoutError("each half of the rotated channels must be a multiple of 16 bytes");
    }
    args.rotary = {.cos = cos_view.data,
                   .sin = view_of(sin).data,
                   .is_float32 = is_float32,
                   .positions = int(lesser<int64_t>(cos_view.shape[0], kMaxRows)),
                   .dim = 2 * int(cos_view.shape[1]),
                   .interleaved = interleaved,
                   .queries_advance = queries_advance,
                   .token_positions = static_cast<const int32_t*>(view_of(positions).data)};
  }
  plan_and_run(args, family, q, q_view, allocate, stream);
}

// Each as the fields of flash_attn._core.kernel_table.Row.
py::list list_kernels() {
  py::list rows;
  for (const KernelRow& row : kernel_table()) {
    py::set features;
    row.features.each_name([&](const char* name) { features.add(name); });
    const auto [q, kv, out] = row.types;
    rows.append(py::make_tuple(row.family, row.name, is_backward(row.pass),
                               py::make_tuple(name_of(q), name_of(kv), name_of(out)), row.head_dim,
                               row.value_dim, py::frozenset(features)));
  }
  return rows;
}

}  // namespace
}  // namespace flash

PYBIND11_MODULE(FLASH_MODULE_NAME, module) {
  module.doc() = "flash_attn's compiled kernels. Internal.";
  py::register_local_exception<flash::LayoutError>(module, "LayoutError", PyExc_ValueError);
  module.def("kernel_table", flash::list_kernels);
  module.def("forward", flash::forward);
  module.def("backward", flash::backward);
  module.def("append_and_attend", flash::append_and_attend);
#ifdef FLASH_FOR_NVIDIA
  module.def("can_run", flash::cuda::can_run);
  module.def("limit_shared_memory", flash::cuda::limit_shared_memory);
#else
  module.def("architectures", [] {
    py::list names;
    for (const char* name : flash::hip::built_architectures()) names.append(name);
    return names;
  });
#endif
#ifdef FLASH_WITH_XLA
  flash::bind_xla(module);
#endif
}
