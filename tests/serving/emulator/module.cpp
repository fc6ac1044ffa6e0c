// The product's bindings, on top of the emulated kernels.
#include "bindings/kvcache.cpp"
#include "bindings/python_tensors.cpp"

void set_multiprocessors(int count);

PYBIND11_MODULE(emulated_decode, module) {
  py::register_local_exception<flash::LayoutError>(module, "LayoutError", PyExc_ValueError);
  flash::bind_kvcache(module);
  module.def("set_multiprocessors", set_multiprocessors);
}
