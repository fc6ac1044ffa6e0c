// core/api.h for NVIDIA GPUs.
#include "core/api.h"

#include "cuda/device.h"
#include "cuda/sm90/launch.h"
#include "cuda/sm90/params.h"

namespace flash {
namespace {

template <class Args>
size_t measure(const Args& args, int device) {
  Workspace workspace(nullptr);
  sm90::enqueue(args, device, workspace, std::nullopt);
  return workspace.size();
}

template <class Args>
void launch(const Args& args, void* memory, Queue queue) {
  const cuda::DeviceScope scope(queue.device);
  Workspace workspace(memory);
  sm90::enqueue(args, queue.device, workspace, queue);
}

}  // namespace

std::vector<KernelInfo> built_kernels() {
  std::vector<KernelInfo> built;
  for (const sm90::Kernel& kernel : sm90::kernels()) built.push_back({"sm90", kernel.name});
  return built;
}

size_t workspace_size(const ForwardArgs& args, int device) { return measure(args, device); }
size_t workspace_size(const BackwardArgs& args, int device) { return measure(args, device); }

void run(const ForwardArgs& args, void* workspace, Queue queue) { launch(args, workspace, queue); }
void run(const BackwardArgs& args, void* workspace, Queue queue) { launch(args, workspace, queue); }

}  // namespace flash
