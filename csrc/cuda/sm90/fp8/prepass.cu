#include "cuda/sm90/fp8/prepass.h"

#include "core/piece_planning.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/fp8/transpose.cuh"

namespace flash::sm90 {
namespace {

constexpr int kSide = kSwizzleBytes, kPrepassThreads = 32 * Transposer::kClasses;
using SquarePanel = SharedTile<Float8, kSide, kSide>;

// The copy has V's shape, padded to whole panels. Each is as a consumer needs it.
struct Transposition {
  HeadTensor from, to;
  int keys, channels, heads, blocks;
};

// Neighbouring thread blocks have the same keys, which lie together in DRAM.
__global__ void __launch_bounds__(kPrepassThreads)
    transpose_values_kernel(const __grid_constant__ Transposition job) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  auto& panel = ptx::swizzled_shared<SquarePanel>();
  const int head = blockIdx.x % job.heads, sequence = blockIdx.x / job.heads / job.blocks;
  const int first_key = blockIdx.x / job.heads % job.blocks * kSide;
  const int column = threadIdx.x % 8 * kChunkBytes, channel = blockIdx.y * kSide + column;
  const auto each_row = [&](const HeadTensor& tensor, auto visit) {
#pragma unroll
    for (int first = 0; first < kSide; first += kPrepassThreads / 8) {
      const int row = first + threadIdx.x / 8;
      const int64_t offset = tensor.offset(sequence, first_key + row, head) + channel;
      visit(row, static_cast<char*>(tensor.data) + offset);
    }
  };
  ptx::follow_previous_kernel();
  each_row(job.from, [&](int row, const char* from) {
    const uint32_t exists = first_key + row < job.keys && channel < job.channels;
    ptx::copy_16_or_zero(panel.chunk_address(row, column), from, exists);
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
  Transposer(panel.address(), 0).run<1, 4>(threadIdx.x / 32);
  __syncthreads();
  each_row(job.to,
           [&](int row, char* to) { ptx::store_global_chunk(to, panel.chunk(row, column)); });
#endif
}

// How many tiles read a block.
double readers_of_block(const Problem& problem, int tile_rows) {
  const double queries = problem.queries.rows, keys = problem.keys.rows;
  double seen = visible_keys(problem, tile_rows);
  if (problem.upper < kMaxRows) seen = lesser(seen, keys - lesser(queries, keys) / 2);
  return queries * problem.group() / tile_rows * seen / keys;
}

}  // namespace

std::optional<HeadMap> transpose_values_first(const Kernel& kernel, const ForwardArgs& args,
                                              const Call& call) {
  constexpr int kFewestReaders = 32;
  const Problem& problem = args.problem;
  const int keys = problem.keys.rows;
  if (problem.types.q != DType::kFloat8 || is_ragged(problem) || keys == 0 ||
      readers_of_block(problem, kernel.tile_rows) < kFewestReaders) {
    return {};
  }
  const int blocks = ceil_div(keys, kSide), width = round_up(kernel.value_dim, kSide);
  const int64_t head_stride = int64_t{blocks} * kSide * width;
  const int64_t batch_stride = problem.kv_heads * head_stride;
  const HeadTensor copy{call.workspace.take<char>(problem.batch * batch_stride), batch_stride,
                        width, head_stride};
  if (!call.queue) return {};
  launch(transpose_values_kernel,
         {dim3(problem.batch * blocks * problem.kv_heads, width / kSide), kPrepassThreads,
          sizeof(SquarePanel)},
         Transposition{args.v, copy, keys, problem.value_dim, problem.kv_heads, blocks},
         *call.queue);
  HeadMap map = head_map(copy, DType::kFloat8, blocks * kSide, width, kSide);
  map.rows = keys;  // so that the loader places the keys as in V, and the padding is within bounds
  return map;
}

}  // namespace flash::sm90
