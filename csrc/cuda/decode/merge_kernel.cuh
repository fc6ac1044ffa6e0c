// Combines the pieces of the tiles that several workers shared, in an order fixed by their number.
//
// A thread block takes one row of one job at a time. Eight lanes cover 32 channels, and a warp's
// four groups of eight divide the pieces.
#pragma once

#include "cuda/common/start.cuh"
#include "cuda/decode/rows.cuh"

namespace flash::cuda::decode {

inline constexpr int kMergeGroups = 4;
// With eight KV heads an H100 has 33 workers, whose pieces then take one round of loads.
inline constexpr int kMergeLoadsInFlight = 9;

inline int merge_threads(int value_dim) { return round_up(value_dim, 32); }

template <class Element>
__global__ void merge_kernel(const __grid_constant__ Params params) {
  const Plan& plan = params.plan;
  const auto [job_and_head, first_row] = plan.tile_rows.divide(blockIdx.x);
  const auto [job_index, kv_head] = plan.kv_heads.divide(job_and_head);
  const int channel = threadIdx.x / 32 * 32 + threadIdx.x % 8 * 4;
  const bool exists = channel < params.args.problem.value_dim;
  if (plan.dev & 1) ptx::admit_next_kernel();  // DEV
  await_inputs(params);

  const MergeJob job = plan.jobs[job_index];
  if (job.pieces <= 1) return;
  for (int row = first_row; row < job.tile.rows; row += plan.tile_rows.value()) {
    const Partial whole = combine_pieces<kMergeLoadsInFlight>(
        exists ? job.pieces : 0, kMergeGroups, [&, kv_head = kv_head](int piece) {
          const int first = piece == 0 ? job.opening : job.first + piece * job.stride;
          return partials_of(plan).read((first + row) * plan.kv_heads.value() + kv_head, channel);
        });
    if (exists && lane() < 32 / kMergeGroups) {
      finish<Element, true>(params.args, result_row(plan, job.tile, kv_head, row), channel, whole);
    }
  }
}

}  // namespace flash::cuda::decode
