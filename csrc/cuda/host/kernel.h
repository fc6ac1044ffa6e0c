// The table of attention kernels.
#pragma once

#include <span>

#include "core/kernel_row.h"

namespace flash::cuda {

// Whether `blocks` blocks of `bytes` share a multiprocessor on which one block may have `limit`.
constexpr bool fit_together(int blocks, int bytes, int limit) {
  constexpr int kReserved = 1024;  // by CUDA, for each block
  return blocks * (bytes + kReserved) <= limit + kReserved;
}

// What a kernel reads of K and V if every sequence is full and each key is read once.
inline double most_kv_bytes(const Problem& problem) {
  const double keys = double(problem.keys.starts ? 1 : problem.batch) * problem.keys.rows;
  return keys * problem.kv_heads * (problem.head_dim + problem.value_dim) *
         bytes_of(problem.types.kv);
}

// What compiling a row gave.
struct CompiledKernel {
  const void* function;
  int tile_rows, block_columns;
  int threads, shared_bytes;
  int blocks_per_multiprocessor = 1;
};

struct Kernel : KernelRow, CompiledKernel {};

// A family's rows lie together: by head size, plain before general, and roomy before compact.
// build_tools/cuda_units.py generates the definition.
std::span<const Kernel> kernels();

}  // namespace flash::cuda
