// What the host code needs of the CUDA runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/api.h"

namespace flash::cuda {

// Throws std::runtime_error, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

// Found at run time, so that libcuda need not be linked.
void* driver_function(const char* name);
#define FLASH_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&name)>(::flash::cuda::driver_function(#name))

struct DeviceInfo {
  int multiprocessors;
  int shared_bytes;  // the most that a block may ask for
  int l2_bytes;
};

const DeviceInfo& device_info(int device);

// Makes a device current for the length of a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
  bool switched_;
};

// Whether the build holds this kernel in a form that the device can run.
bool can_load(const void* kernel, int device);

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool in_clusters = false;  // of the blocks that have one x
};

// Launches a kernel of one parameter inside a DeviceScope. From sm_90 on it may start before its
// predecessor ends, so it must call ptx::follow_previous_kernel().
void launch(const void* kernel, LaunchShape shape, const void* parameter, Queue queue);

template <class Parameter>
void launch(void (*kernel)(Parameter), LaunchShape shape, const Parameter& parameter, Queue queue) {
  launch(reinterpret_cast<const void*>(kernel), shape, &parameter, queue);
}

}  // namespace flash::cuda
