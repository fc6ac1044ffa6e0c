// Stands in for csrc/cuda/common/device.h: a launch runs the grid on the host, block by block.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "cluster.h"
#include "core/api.h"
#include "gpu.h"
#include "hopper.h"

namespace flash::cuda {

#define FLASH_DRIVER_FUNCTION(name) emulator::emulated_##name

struct DeviceInfo {
  int multiprocessors, shared_bytes, l2_bytes;
};

// L2 is small, so that small calls outgrow it.
inline DeviceInfo device_info(int) {
  return {emulator::gpu.multiprocessors, emulator::gpu.shared_bytes, 1 << 19};
}

struct DeviceScope {
  explicit DeviceScope(int) {}
};

inline bool can_load(const void*, int) { return true; }

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool in_clusters = false;
};

template <class Parameter>
void launch(void (*kernel)(Parameter), LaunchShape shape, const Parameter& parameter, Queue) {
  using emulator::gpu;
  if (shape.blocks.x == 0 || shape.shared_bytes > gpu.shared_bytes) {
    throw std::runtime_error("CUDA would refuse this launch");
  }
  gpu.launched.push_back(reinterpret_cast<const void*>(kernel));
  gridDim = shape.blocks;
  const int members = emulator::cluster_size = shape.in_clusters ? gridDim.y : 1;
  emulator::block_threads = shape.threads;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y += members) {
    for (unsigned block = 0; block < gridDim.x; ++block) {
      blockIdx.x = gpu.reversed ? gridDim.x - 1 - block : block;
      emulator::open_shared_memory(shape.shared_bytes);
      emulator::reset_barriers();
      emulator::reset_gemms();
      gpu.show_stale_values(true);
      const auto body = [&] {
        kernel(parameter);
        emulator::end_copies();
        emulator::end_stores();
      };
      emulator::run_block(members * shape.threads, body, emulator::land_copy);
    }
  }
}

}  // namespace flash::cuda
