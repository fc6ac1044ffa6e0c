// The extension module. It trusts shapes and types, which the front end has checked.
#include "bindings/python.h"

#ifdef FLASH_FOR_NVIDIA
#include "cuda/sm80/launch.h"
#endif

namespace py = pybind11;

namespace flash {
namespace {

template <class Args>
void plan_and_run(const Args& args, Queue queue, py::handle allocate) {
  const Scratch scratch(allocate, queue.device, workspace_size(args, queue.device));
  // A launch blocks while the stream's queue is full.
  const py::gil_scoped_release unlocked;
  run(args, scratch.data(), queue);
}

float* floats_of(py::handle tensor) { return static_cast<float*>(view_of(tensor).data); }

template <bool kPrefersSm80>
void forward(py::handle q, py::handle k, py::handle v, py::handle out, py::handle lse,
             py::handle problem, py::handle table, py::handle allocate, py::handle stream) {
  const TensorView q_view = view_of(q);
  ForwardArgs args = read_forward(q_view, k, v, out, lse, problem, table, py::none());
  args.problem.prefers_sm80 = kPrefersSm80;
  plan_and_run(args, queue_of(q, q_view, stream), allocate);
}

template <bool kPrefersSm80>
void backward(py::handle q, py::handle k, py::handle v, py::handle out, py::handle dout,
              py::handle dq, py::handle dk, py::handle dv, py::handle lse, py::handle dlse,
              py::handle delta, py::handle dbias, py::handle problem, py::handle allocate,
              py::handle stream) {
  const TensorView q_view = view_of(q), k_view = view_of(k), v_view = view_of(v);
  BackwardArgs args{.problem = read_problem(problem, q_view, k_view, v_view),
                    .q = head_tensor(q_view, "q"),
                    .k = head_tensor(k_view, "k"),
                    .v = head_tensor(v_view, "v"),
                    .out = head_tensor(view_of(out), "out"),
                    .dout = head_tensor(view_of(dout), "dout"),
                    .dq = head_tensor(view_of(dq), "dq"),
                    .dk = head_tensor(view_of(dk), "dk"),
                    .dv = head_tensor(view_of(dv), "dv"),
                    .lse = floats_of(lse),
                    .dlse = floats_of(dlse),
                    .delta = floats_of(delta),
                    .dbias = score_tensor(view_of(dbias))};
  args.problem.prefers_sm80 = kPrefersSm80;
  plan_and_run(args, queue_of(q, q_view, stream), allocate);
}

py::list list_kernels() {
  py::list kernels;
  for (const KernelInfo& kernel : built_kernels()) {
    kernels.append(py::make_tuple(kernel.backend, kernel.name));
  }
  return kernels;
}

}  // namespace
}  // namespace flash

PYBIND11_MODULE(FLASH_MODULE_NAME, module) {
  module.doc() = "flash_attn's compiled kernels. Internal.";
  py::register_local_exception<flash::LayoutError>(module, "LayoutError", PyExc_ValueError);
  module.def("built_kernels", flash::list_kernels);
  module.def("forward", flash::forward<false>);
  module.def("backward", flash::backward<false>);
#ifdef FLASH_FOR_NVIDIA
  flash::bind_kvcache(module);
  py::module_ sm80 = module.def_submodule("sm80", "The mma.sync kernels, on Hopper too.");
  sm80.def("forward", flash::forward<true>);
  sm80.def("backward", flash::backward<true>);
  sm80.def("can_run", flash::sm80::can_run);
  sm80.def("limit_shared_memory", flash::sm80::limit_shared_memory);
#endif
#ifdef FLASH_WITH_XLA
  flash::bind_xla(module);
#endif
}
