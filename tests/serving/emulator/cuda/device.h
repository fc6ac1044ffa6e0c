// Stands in for csrc/cuda/device.h: a launch runs the grid on the host, block by block.
#pragma once

#include <cuda_runtime.h>

#include "core/api.h"
#include "instructions.h"

namespace emulator {
inline int multiprocessors = 1;
}

namespace flash::cuda {

struct DeviceInfo {
  int architecture, multiprocessors, shared_bytes, l2_bytes;
};

inline DeviceInfo device_info(int) { return {80, emulator::multiprocessors, 227 << 10, 50 << 20}; }

struct DeviceScope {
  explicit DeviceScope(int) {}
};

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

template <class Parameter>
void launch(void (*kernel)(Parameter), LaunchShape shape, const Parameter& parameter, Queue) {
  gridDim = shape.blocks;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      std::memset(decode::shared, 0xFF, shape.shared_bytes);
      emulator::run_block(shape.threads, [&] { kernel(parameter); });
    }
  }
}

}  // namespace flash::cuda
