// The table of attention kernels.
#pragma once

#include <span>
#include <string_view>

#include "core/kernel_row.h"

namespace flash::cuda {

inline constexpr int kWarpRows = 16;  // of a tile, in every family

// How many blocks of `bytes` share a multiprocessor on which one block may have `limit`.
constexpr int blocks_that_fit(int bytes, int limit) {
  constexpr int kReserved = 1024;  // by CUDA, for each block
  return (limit + kReserved) / (bytes + kReserved);
}

constexpr bool fit_together(int blocks, int bytes, int limit) {
  return blocks <= blocks_that_fit(bytes, limit);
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

struct Kernel : KernelRow, CompiledKernel {
  bool is_medium() const { return std::string_view(family) == "medium"; }
  // Whether it holds all of a sequence's keys at once. Both such families have one launcher.
  bool is_short() const { return std::string_view(family) == "short" || is_medium(); }
};

// A family's rows lie together: by head size, plain before general, and roomy before compact.
// The short kernels go by their tiles first. build_tools/cuda_units.py generates the definition.
std::span<const Kernel> kernels();

}  // namespace flash::cuda
