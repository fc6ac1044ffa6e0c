#include "cuda/common/device.h"

#include <map>
#include <stdexcept>
#include <string>
#include <utility>

namespace flash::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("flash_attn: CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// The caches in this file are per thread, so that a launch takes no lock.
const DeviceInfo& device_info(int device) {
  thread_local std::map<int, DeviceInfo> known;
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const auto read = [device](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device), "query the device");
    return value;
  };
  const DeviceInfo info{.multiprocessors = read(cudaDevAttrMultiProcessorCount),
                        .shared_bytes = read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                        .l2_bytes = read(cudaDevAttrL2CacheSize)};
  return known[device] = info;
}

void* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault),
        "load its driver");
  if (!address) throw std::runtime_error(std::string("flash_attn: the CUDA driver lacks ") + name);
  return address;
}

// A context of this device stays, as it may be a green one. A new thread reports device 0 yet has
// no context, which encoding a tensor map needs.
DeviceScope::DeviceScope(int device) {
  static const auto get_context = FLASH_DRIVER_FUNCTION(cuCtxGetCurrent);
  int current = 0;
  check(cudaGetDevice(&current), "read the current device");
  get_context(&previous_);
  if (current != device || !previous_) check(cudaSetDevice(device), "select the device");
  switched_ = current != device;
}

DeviceScope::~DeviceScope() {
  static const auto set_context = FLASH_DRIVER_FUNCTION(cuCtxSetCurrent);
  if (switched_) set_context(previous_);
}

namespace {

// Readies a kernel for its first launch. Returns whether it can overlap its predecessor.
bool prepare(const void* kernel, int device, bool has_dynamic_shared) {
  thread_local std::map<std::pair<const void*, int>, bool> overlaps;
  if (const auto found = overlaps.find({kernel, device}); found != overlaps.end()) {
    return found->second;
  }
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  if (has_dynamic_shared) {  // lifts the default limit of 48 KB as far as it goes
    const int limit = device_info(device).shared_bytes - int(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
          "reserve shared memory");
  }
  // Code from older PTX would not wait its turn, whichever GPU it runs on.
  return overlaps[{kernel, device}] = attributes.ptxVersion >= 90;
}

}  // namespace

bool can_load(const void* kernel, int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

void launch(const void* kernel, LaunchShape shape, const void* parameter, Queue queue) {
  const bool overlaps = prepare(kernel, queue.device, shape.shared_bytes > 0);
  cudaLaunchAttribute attributes[2] = {};
  auto& [overlap, clusters] = attributes;
  clusters.id = cudaLaunchAttributeClusterDimension;
  clusters.val.clusterDim = {1, shape.blocks.y, 1};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = size_t(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(queue.stream),
                                  .attrs = attributes,
                                  .numAttrs = overlaps ? 1u + shape.in_clusters : 0u};
  void* parameters[] = {const_cast<void*>(parameter)};
  check(cudaLaunchKernelExC(&config, kernel, parameters), "launch a kernel");
}

}  // namespace flash::cuda
