// Combines the pieces of the tiles that several workers shared, in an order fixed by their number.
//
// A thread takes four channels of one row of one job at a time. A warp's groups of lanes divide the
// pieces, and the more groups there are, the more thread blocks divide the channels.
#pragma once

#include <bit>

#include "cuda/common/start.cuh"
#include "cuda/decode/rows.cuh"

namespace flash::cuda::decode {

inline constexpr int kFewestMergeGroups = 4;
// With eight KV heads an H100 has 33 workers, whose pieces then take one round of loads.
inline constexpr int kMergeLoadsInFlight = 9;

// With more than 16, a group would read less than a sector.
inline int merge_groups_for(int pieces) {
  return clamp<int>(std::bit_ceil<unsigned>(ceil_div(pieces, kMergeLoadsInFlight)),
                    kFewestMergeGroups, 16);
}

inline int merge_threads(int value_dim) { return round_up(value_dim, 32); }

// The bounds grant the registers that ptxas needs to keep those loads in flight.
template <class Element>
__global__ void __launch_bounds__(256, 2) merge_kernel(const __grid_constant__ Params params) {
  const Plan& plan = params.plan;
  const auto [job_and_head, first_row] = plan.tile_rows.divide(blockIdx.x);
  const auto [job_index, kv_head] = plan.kv_heads.divide(job_and_head);
  const int group_lanes = 32 >> (__ffs(plan.merge_groups) - 1);
  const int row_warp = threadIdx.x / 32 * gridDim.y + blockIdx.y;
  const int channel = 4 * (row_warp * group_lanes + (threadIdx.x & (group_lanes - 1)));
  const bool exists = channel < params.args.problem.value_dim;
  await_inputs(params);

  const MergeJob job = plan.jobs[job_index];
  if (job.pieces <= 1) return;
  for (int row = first_row; row < job.tile.rows; row += plan.tile_rows.value()) {
    const auto read = [&, kv_head = kv_head](int piece) {
      const int first = piece == 0 ? job.opening : job.first + piece * job.stride;
      return partials_of(plan).read((first + row) * plan.kv_heads.value() + kv_head, channel);
    };
    const int pieces = exists ? job.pieces : 0, groups = plan.merge_groups;
    const Partial whole = job.pieces <= groups
                              ? combine_pieces<1>(pieces, groups, read)
                              : combine_pieces<kMergeLoadsInFlight>(pieces, groups, read);
    if (exists && lane() < group_lanes) {
      finish<Element, true>(params.args, result_row(plan, job.tile, kv_head, row), channel, whole);
    }
  }
}

}  // namespace flash::cuda::decode
