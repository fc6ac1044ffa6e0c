// What a vendor's kernel library (csrc/cuda or csrc/hip) gives the bindings.
//
// Nothing here allocates device memory or waits for the device. A refused call throws
// std::invalid_argument and a failed launch std::runtime_error.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/problem.h"

namespace flash {

struct Queue {
  int device = 0;          // need not be the current device, which is left unchanged
  void* stream = nullptr;  // cudaStream_t or hipStream_t
};

struct KernelInfo {
  std::string backend;  // "sm90", "sm80", "hip"
  std::string name;
};

std::vector<KernelInfo> built_kernels();

// Bytes of uninitialised, 256-byte aligned scratch that the call needs. They depend on sizes,
// options and which pointers are null, never on an address.
size_t workspace_size(const ForwardArgs& args, int device);
size_t workspace_size(const BackwardArgs& args, int device);

void run(const ForwardArgs& args, void* workspace, Queue queue);
void run(const BackwardArgs& args, void* workspace, Queue queue);

}  // namespace flash
