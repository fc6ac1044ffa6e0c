// core/api.h for NVIDIA GPUs: routes a call, and hands each of its kernels to that family's
// launcher.
#include "cuda/api.h"

#include <stdexcept>
#include <string>

#include "core/kvcache.h"
#include "cuda/bias/gradient.h"
#include "cuda/bias/masks.h"
#include "cuda/decode/launch.h"
#include "cuda/short/launch.h"
#include "cuda/sm80/launch.h"
#include "cuda/sm80/tiling.h"
#include "cuda/sm90/launch.h"
#include "cuda/sm90/split/launch.h"
#include "cuda/sm90/wide/launch.h"

namespace flash {
namespace cuda {
namespace {

int sm80_shared_limit = 0;

struct Launchers {
  Family family;
  void (*forward)(const Kernel&, const ForwardArgs&, Share, const Call&);
  const BackwardLauncher* backward;
};

Launchers launchers_of(std::string_view name, const DeviceInfo& device) {
  static const Launchers kAll[] = {
      {family_in(kernels(), "sm90", 0), sm90::enqueue_forward, &sm90::kBackwardLauncher},
      {family_in(kernels(), "sm80", 0), sm80::enqueue_forward, &sm80::kBackwardLauncher},
      {family_in(kernels(), "decode", 0), nullptr, nullptr}};
  for (Launchers launchers : kAll) {
    if (launchers.family.name != name) continue;
    const bool limited = sm80_shared_limit > 0 && name == "sm80";
    launchers.family.shared_bytes =
        limited ? lesser(device.shared_bytes, sm80_shared_limit) : device.shared_bytes;
    launchers.family.multiprocessors = device.multiprocessors;
    return launchers;
  }
  throw std::invalid_argument("there is no family of CUDA kernels called " + std::string(name));
}

void enqueue(ForwardArgs args, const Launchers& launchers, const Call& call) {
  if (args.problem.bias.data && !features_of(args).has_any(kCacheFeatures)) {
    args.problem = bias::with_masks_apart(args.problem, call);
  }
  for (const auto& [kernel, share] : route(launchers.family, args)) {
    if (kernel->is_short()) {
      short_keys::enqueue(*kernel, args, share, call);
      continue;
    }
    const auto launcher = kernel->pass == Pass::kDecode         ? decode::enqueue
                          : kernel->pass == Pass::kSplitForward ? sm90::enqueue_split
                          : kernel->pass == Pass::kWideForward  ? sm90::enqueue_wide
                                                                : launchers.forward;
    launcher(*kernel, args, share, call);
  }
}

void enqueue(BackwardArgs args, const Launchers& launchers, const Call& call) {
  args.problem = bias::with_masks_apart(args.problem, call);
  Route passes;
  for (const auto& [kernel, share] : route(launchers.family, args)) {
    if (kernel->is_short()) {
      short_keys::enqueue(*kernel, args, share, call);
    } else {
      passes.add(*kernel, share);
    }
  }
  if (passes.size() == 0) return;
  args.residues = enqueue_backward(passes, *launchers.backward, args, call);
  if (args.wants_dbias()) bias::enqueue_gradient(args, launchers.family.name == "sm90", call);
}

void enqueue(const AppendArgs& args, const Launchers& launchers, const Call& call) {
  enqueue(decode::enqueue_append(args, call), launchers, call);
}

template <class Args>
size_t measure(const Args& args, std::string_view family, int device) {
  const DeviceInfo& info = device_info(device);
  Workspace workspace = Workspace::imaginary();
  enqueue(args, launchers_of(family, info), {info, workspace, std::nullopt});
  return workspace.size();
}

template <class Args>
void execute(const Args& args, std::string_view family, void* memory, Queue queue) {
  const DeviceScope scope(queue.device);
  const DeviceInfo& info = device_info(queue.device);
  Workspace workspace(memory);
  enqueue(args, launchers_of(family, info), {info, workspace, queue});
}

}  // namespace

// The last kernel needs the least shared memory, so every target has it.
bool can_run(std::string_view family, int device) {
  const auto own = launchers_of(family, device_info(device)).family.own;
  return !own.empty() && can_load(own.back().function, device);
}

void limit_shared_memory(int bytes) {
  if (bytes != 0 && bytes < int(sm80::Room::kCompact)) {
    throw std::invalid_argument("the sm80 kernels need 99 KB of shared memory");
  }
  sm80_shared_limit = bytes;
}

}  // namespace cuda

std::vector<KernelRow> kernel_table() { return {cuda::kernels().begin(), cuda::kernels().end()}; }

size_t workspace_size(const ForwardArgs& args, std::string_view family, int device) {
  return cuda::measure(args, family, device);
}

void run(const ForwardArgs& args, std::string_view family, void* workspace, Queue queue) {
  cuda::execute(args, family, workspace, queue);
}

size_t workspace_size(const BackwardArgs& args, std::string_view family, int device) {
  return cuda::measure(args, family, device);
}

void run(const BackwardArgs& args, std::string_view family, void* workspace, Queue queue) {
  cuda::execute(args, family, workspace, queue);
}

size_t workspace_size(const AppendArgs& args, std::string_view family, int device) {
  return cuda::measure(args, family, device);
}

void run(const AppendArgs& args, std::string_view family, void* workspace, Queue queue) {
  cuda::execute(args, family, workspace, queue);
}

}  // namespace flash
