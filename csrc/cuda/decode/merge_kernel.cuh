// Combines the pieces of the tiles that several workers shared, in an order fixed by their number.
//
// A thread block takes one row of one job. Eight lanes cover 32 channels, and a warp's four groups
// of eight divide the pieces.
#pragma once

#include "cuda/decode/partial.cuh"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda::decode {

inline constexpr int kMergeGroups = 4;
inline constexpr int kMergeLoadsInFlight = 8;

inline int merge_threads(int value_dim) { return round_up(value_dim, 32); }

FLASH_DEVICE Partial from_lane_across(const Partial& own, int distance) {
  const auto fetch = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
  return {{fetch(own.statistics.max), fetch(own.statistics.sum)},
          {fetch(own.output.x), fetch(own.output.y), fetch(own.output.z), fetch(own.output.w)}};
}

template <class Element>
__global__ void merge_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.args.forward.problem;
  const Plan& plan = params.plan;
  const int row = blockIdx.x % plan.tile_rows;
  const int kv_head = blockIdx.x / plan.tile_rows % problem.kv_heads;
  const int channel = threadIdx.x / 32 * 32 + lane() % 8 * 4;
  const int group = lane() / 8;
  ptx::follow_previous_kernel();

  const MergeJob job = plan.jobs[blockIdx.x / plan.tile_rows / problem.kv_heads];
  if (job.pieces <= 1 || row >= job.tile.rows) return;
  const bool has_channel = channel < problem.value_dim;

  Partial whole;
  for (int first = group; has_channel && first < job.pieces;
       first += kMergeGroups * kMergeLoadsInFlight) {
    Partial loaded[kMergeLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kMergeLoadsInFlight; ++i) {
      const int piece = first + i * kMergeGroups;
      if (piece >= job.pieces) continue;
      const int slot = job.worker + (piece == 0 ? plan.opening_slot_offset : piece);
      const int64_t index = plan.partial_row(problem, slot, kv_head, row);
      loaded[i] = {plan.statistics[index], *reinterpret_cast<const float4*>(
                                               plan.outputs + index * problem.value_dim + channel)};
    }
#pragma unroll
    for (const Partial& partial : loaded) whole.absorb(partial);
  }
  whole.absorb(from_lane_across(whole, 8));
  whole.absorb(from_lane_across(whole, 16));
  if (has_channel && group == 0) {
    finish<Element>(params.args.forward, job.tile, kv_head, row, channel, whole);
  }
}

}  // namespace flash::cuda::decode
