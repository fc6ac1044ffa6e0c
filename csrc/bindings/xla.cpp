// XLA FFI handlers for the forward and the backward, and the workspace size that JAX needs to
// call them. Most buffers are optional, so the attribute `names` says which ones a call has:
// operands, then results, separated by spaces. The last result is the workspace.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "bindings/xla_call.h"
#include "core/api.h"
#include "core/workspace.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    flash::xla_call::Options, StructMember<std::string_view>("family"),
    StructMember<double>("scale"), StructMember<double>("softcap"),
    StructMember<double>("dropout_p"), StructMember<int64_t>("lower"),
    StructMember<int64_t>("upper"), StructMember<bool>("bottom_right"),
    StructMember<bool>("deterministic"), StructMember<int64_t>("attention_chunk"));

namespace flash {
namespace {

namespace ffi = xla::ffi;
namespace py = pybind11;
using xla_call::Buffer;
using xla_call::Options;

// XLA promises less than this, so the workspace has room to be aligned here.
constexpr uintptr_t kWorkspaceAlignment = Workspace::kAlignment;

template <class T>
T checked(ffi::ErrorOr<T> result) {
  if (result.has_error()) throw std::runtime_error(result.error().message());
  return *result;
}

std::vector<Buffer> named_buffers(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                  std::string_view names) {
  const size_t count = operands.size() + results.size();
  if (size_t(std::ranges::count(names, ' ')) + 1 != count || !names.ends_with(" workspace")) {
    throw std::invalid_argument("flash_attn: `names` must name every buffer, the workspace last");
  }
  std::vector<Buffer> buffers;
  for (size_t index = 0; index < count; ++index) {
    const ffi::AnyBuffer buffer =
        index < operands.size() ? checked(operands.get<ffi::AnyBuffer>(index))
                                : *checked(results.get<ffi::AnyBuffer>(index - operands.size()));
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const auto shape = buffer.dimensions();
    buffers.push_back(
        {name, buffer.element_type(), {shape.begin(), shape.end()}, buffer.untyped_data()});
  }
  return buffers;
}

void* aligned_workspace(const Buffer& buffer, size_t needed) {
  if (buffer.shape.size() != 1 || size_t(buffer.shape[0]) < needed + kWorkspaceAlignment) {
    throw std::invalid_argument(
        "flash_attn: the workspace is too small; was the program traced for another kind of GPU?");
  }
  const uintptr_t address = reinterpret_cast<uintptr_t>(buffer.data);
  return reinterpret_cast<void*>(round_up(address, kWorkspaceAlignment));
}

void* stream_of([[maybe_unused]] ffi::Context context) {
#ifdef FLASH_XLA_ON_HOST  // the tests' build: XLA's CPU platform has no streams
  return nullptr;
#else
  return checked(context.get<ffi::PlatformStream<void*>>());
#endif
}

template <auto kReadArgs>
ffi::Error execute(ffi::Context context, int32_t device, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, std::string_view names, Options options) {
  try {
    const std::vector<Buffer> buffers = named_buffers(operands, results, names);
    const auto args = kReadArgs(buffers, options);
    void* workspace =
        aligned_workspace(buffers.back(), workspace_size(args, options.family, device));
    run(args, options.family, workspace, {device, stream_of(context)});
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

auto signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::Context>()
      .Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("names")
      .Attr<Options>("options");
}

// The core neither allocates nor waits, so XLA may record these into a CUDA graph.
XLA_FFI_DEFINE_HANDLER(kForward, execute<xla_call::forward_args>, signature(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, execute<xla_call::backward_args>, signature(),
                       {ffi::Traits::kCmdBufferCompatible});

// Each buffer's NumPy dtype name and shape.
using Layouts = std::map<std::string, std::pair<std::string, std::vector<int64_t>>>;

size_t workspace_bytes(const Layouts& layouts, const Options& options, int device) {
  static const std::map<std::string, ffi::DataType> kDataTypes = {
      {"float16", ffi::F16}, {"bfloat16", ffi::BF16}, {"float32", ffi::F32},
      {"bool", ffi::PRED},   {"int32", ffi::S32},     {"uint32", ffi::U32}};
  // Planning only asks whether a pointer is null.
  void* const somewhere = reinterpret_cast<void*>(kWorkspaceAlignment);
  std::vector<Buffer> buffers;
  for (const auto& [name, layout] : layouts) {
    const auto known = kDataTypes.find(layout.first);
    const ffi::DataType dtype = known == kDataTypes.end() ? ffi::DataType::INVALID : known->second;
    buffers.push_back({name, dtype, layout.second, somewhere});
  }
  const size_t needed =
      layouts.contains("dout")
          ? workspace_size(xla_call::backward_args(buffers, options), options.family, device)
          : workspace_size(xla_call::forward_args(buffers, options), options.family, device);
  return needed + kWorkspaceAlignment;
}

}  // namespace

void bind_xla(py::module_& module) {
  module.def("xla_handlers", [] {
    return py::dict(py::arg("forward") = py::capsule(reinterpret_cast<void*>(kForward)),
                    py::arg("backward") = py::capsule(reinterpret_cast<void*>(kBackward)));
  });
  module.def("xla_workspace_bytes", [](const Layouts& layouts, const py::dict& options,
                                       int device) {
    if (options.size() != Options::kCount) {
      throw std::invalid_argument("flash_attn: an option is unknown to the extension; rebuild it");
    }
    return workspace_bytes(layouts,
                           {.family = options["family"].cast<std::string>(),
                            .scale = options["scale"].cast<double>(),
                            .softcap = options["softcap"].cast<double>(),
                            .dropout_p = options["dropout_p"].cast<double>(),
                            .lower = options["lower"].cast<int64_t>(),
                            .upper = options["upper"].cast<int64_t>(),
                            .bottom_right = options["bottom_right"].cast<bool>(),
                            .deterministic = options["deterministic"].cast<bool>(),
                            .attention_chunk = options["attention_chunk"].cast<int64_t>()},
                           device);
  });
}

}  // namespace flash
