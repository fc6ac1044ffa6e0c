// The product's bindings on top of the emulated kernels, and the emulator's controls.
#include <pybind11/stl.h>

#include "cuda/host/kernel.h"
#include "gpu.h"

#define FLASH_FOR_NVIDIA
#include "bindings/python_problem.cpp"
#include "bindings/python_tensors.cpp"

#undef PYBIND11_MODULE
#define PYBIND11_MODULE(name, module) void bind_product(py::module_& module)
#include "bindings/python_module.cpp"

namespace {

// The attention kernels among those launched.
std::vector<std::string> launched(const emulator::Gpu& gpu) {
  std::vector<std::string> names;
  for (const void* function : gpu.launched) {
    for (const auto& kernel : flash::cuda::kernels()) {
      if (kernel.function == function) names.push_back(kernel.name);
    }
  }
  return names;
}

}  // namespace

extern "C" PYBIND11_EXPORT PyObject* PyInit_emulated_cuda() {
  using emulator::Gpu;
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "emulated_cuda", nullptr, -1};
  auto module = py::reinterpret_steal<py::module_>(PyModule_Create(&definition));
  bind_product(module);
  py::class_<Gpu>(module, "Gpu", py::module_local())
      .def("reset",
           [](Gpu& gpu, int multiprocessors, int bytes) { gpu = {multiprocessors, bytes}; })
      .def_readwrite("multiprocessors", &Gpu::multiprocessors)
      .def_readonly("shared_bytes", &Gpu::shared_bytes)
      .def_readwrite("reversed", &Gpu::reversed)
      .def_readwrite("ignored_barrier", &Gpu::ignored_barrier)
      .def_readwrite("reports_loads_early", &Gpu::reports_loads_early)
      .def_readwrite("stale_address", &Gpu::stale_address)
      .def_readwrite("stale_values", &Gpu::stale_values)
      .def_readonly("bank_conflicts", &Gpu::bank_conflicts)
      .def_property_readonly("launches", [](const Gpu& gpu) { return gpu.launched.size(); })
      .def_property_readonly("launched", launched);
  module.attr("emulator") = py::cast(&emulator::gpu, py::return_value_policy::reference);
  return module.release().ptr();
}
