#include "cuda/bias/gradient.h"
#include "cuda/bias/gradient_elements.cuh"
#include "cuda/common/fragment.cuh"
#include "cuda/helpers/residues.h"
#include "cuda/host/short_route.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/short/launch.h"
#include "cuda/short/params.h"

namespace flash::short_keys {

using namespace cuda;

namespace {

template <class... Tensors>
PassParams pass_params(const Problem& problem, Share share, RowParts parts,
                       const Tensors&... tensors) {
  return {.problem = problem,
          .share = share,
          .slices = problem.batch * problem.kv_heads * parts.count,
          .is_ragged = is_ragged(problem),
          .kv_heads = Divisor(problem.kv_heads),
          .group = Divisor(problem.group()),
          .parts = Divisor(parts.count),
          .part_rows = parts.rows,
          .tensors = {tensors...}};
}

// Several waves of thread blocks even out what unequal lengths or another stream would leave to a
// few. Each still gets enough slices to hide the wait for its first.
int count_blocks(const Kernel& kernel, const Problem& problem, int slices, const DeviceInfo& device,
                 int most_waves) {
  constexpr int kFewestSlices = 8;
  const int resident =
      device.multiprocessors * lesser(kernel.blocks_per_multiprocessor,
                                      blocks_that_fit(kernel.shared_bytes, device.shared_bytes));
  const int waves = clamp(slices / (kFewestSlices * resident), 1, most_waves);
  const int blocks = lesser(waves * resident, slices);
  // A thread block that stays on one head can keep that head's bias, and sum its gradient.
  const bool holds_bias = problem.bias.data && problem.bias.batch_stride == 0;
  return holds_bias ? greater(blocks / problem.kv_heads, 1) * problem.kv_heads : blocks;
}

constexpr int kMostWaves = 4;

template <class Params>
void launch_tasks(const Kernel& kernel, const Params& params, int blocks, Queue queue) {
  launch(reinterpret_cast<void (*)(Params)>(kernel.function),
         {dim3(blocks), kernel.threads, kernel.shared_bytes}, params, queue);
}

// ---- The thread blocks' parts of a bias's gradient ----

constexpr int kSumWarps = 16;

struct BiasSumJob {
  Problem problem;
  ScoreTensor dbias;
  const float* sums;  // BackwardParams::bias_sums
  int blocks, side;
};

// A lane has one element of the gradient. The warps divide its terms, always in the same way.
__global__ void __launch_bounds__(32 * kSumWarps)
    add_bias_sums(const __grid_constant__ BiasSumJob job) {
  const auto& [problem, dbias, sums, blocks, side] = job;
  __shared__ float warp_sums[kSumWarps][32];
  const int group = problem.group(), warp = threadIdx.x / 32;
  const int rows = problem.queries.rows, keys = problem.keys.rows;
  const int blocks_per_head = ceil_div(rows * keys, 32), head = blockIdx.x / blocks_per_head;
  const int element = blockIdx.x % blocks_per_head * 32 + lane();
  const int query = element / keys, key = element % keys;
  // A gradient that the heads share has a term from every head of every block.
  const bool all_heads = dbias.head_stride == 0;
  const int members = query >= rows ? 0 : all_heads ? group : 1;
  const int block_stride = all_heads ? 1 : problem.kv_heads;
  ptx::follow_previous_kernel();

  float sum = 0.f;
  for (int member = 0; member < members; ++member) {
    const float* const terms = sums + (query * group + head % group + member) * side + key;
#pragma unroll 8
    for (int block = head / group + warp * block_stride; block < blocks;
         block += kSumWarps * block_stride) {
      sum += terms[int64_t{block} * side * side];
    }
  }
  warp_sums[warp][lane()] = sum;
  __syncthreads();
  if (warp > 0 || query >= rows) return;
  for (int other = 1; other < kSumWarps; ++other) sum += warp_sums[other][lane()];
  bias::store_element(
      dbias, head * dbias.head_stride + query * dbias.query_stride + key * dbias.key_stride, sum);
}

}  // namespace

void enqueue(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call) {
  if (!call.queue) return;
  const RowParts parts = row_parts(kernel, args.problem, call.device.multiprocessors);
  const PassParams pass = pass_params(args.problem, share, parts, args.q, args.k, args.v, args.out);
  launch_tasks(kernel, ForwardParams{pass, args.lse},
               count_blocks(kernel, args.problem, pass.slices, call.device, kMostWaves),
               *call.queue);
}

void enqueue(const Kernel& kernel, BackwardArgs args, Share share, const Call& call) {
  const Problem& problem = args.problem;
  const bool sums_bias = sums_bias_gradient_on_chip(kernel, args);
  const bool leaves_bias = args.wants_dbias() && !sums_bias;
  if (leaves_bias || kernel.is_medium()) {
    float* const residues = call.workspace.take<float>(problem.statistic_count());
    if (call.queue) find_residues(args, residues, call.device.multiprocessors, *call.queue);
    args.residues = residues;
  }

  const PassParams pass = pass_params(problem, share, {}, args.q, args.k, args.v, args.out,
                                      args.dout, args.dq, args.dk, args.dv);
  // Each thread block leaves a part, so more of them would cost more than they even out.
  const int blocks =
      count_blocks(kernel, problem, pass.slices, call.device, sums_bias ? 1 : kMostWaves);
  const int side = kernel.tile_rows;
  float* const sums =
      sums_bias ? call.workspace.take<float>(int64_t{blocks} * side * side) : nullptr;
  if (call.queue) {
    const BackwardParams params{pass, args.lse, args.dlse, args.residues, args.delta, sums};
    launch_tasks(kernel, params, blocks, *call.queue);
  }

  // Its patches on wgmma would be mostly empty.
  if (leaves_bias) bias::enqueue_gradient(args, /*has_wgmma=*/false, call);
  if (!sums_bias || !call.queue) return;
  const int heads = args.dbias.head_stride == 0 ? 1 : problem.heads;
  launch(add_bias_sums,
         {dim3(heads * ceil_div(problem.queries.rows * problem.keys.rows, 32)), 32 * kSumWarps},
         BiasSumJob{problem, args.dbias, sums, blocks, side}, *call.queue);
}

}  // namespace flash::short_keys
