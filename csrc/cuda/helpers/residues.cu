// An fp32 LSE of -1e9, from a row that a bias hides, has lost the log n of its n equal scores, and
// the backward would give each a weight of 1. So before it, this kernel takes the sums of such rows
// again. Most calls have none, and only their LSEs are read.
#include "core/sequence.h"
#include "cuda/common/device.h"
#include "cuda/common/residue.cuh"
#include "cuda/common/score_options.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/helpers/residues.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma_sync.cuh"

namespace flash::cuda {
namespace {

constexpr int kResidueThreads = 256, kResidueBlocks = 2;  // on a multiprocessor
constexpr int kResidueKeys = 64;

struct ResidueJob {
  Problem problem;
  HeadTensor q, k;
  const float* lse;
  float* residues;
  Resets resets;
};

// The 16 rows from a stored one on, as a tile of their sequence. It has no rows if they have none.
FLASH_DEVICE Tile tile_from(const Problem& problem, int entry, int row) {
  int sequence = entry;
  for (int last = problem.packed() ? problem.batch - 1 : entry; sequence < last;) {
    const int middle = (sequence + last + 1) >> 1;
    if (problem.queries.starts[middle] <= row) {
      sequence = middle;
    } else {
      last = middle - 1;
    }
  }
  if (sequence >= problem.batch) return {};
  const Span rows = span_of(problem.queries, sequence), keys = span_of(problem.keys, sequence);
  if (row < rows.start || row >= rows.start + rows.length) return {};
  return {sequence,      row - rows.start, rows.start, rows.length,
          rows.capacity, keys.start,       keys.length};
}

// The lane's part of 32 channels of a row, as two steps of mma.sync want them.
template <class Element>
FLASH_DEVICE void load_operand(uint32_t (&words)[4], const HeadTensor& tensor, int64_t row_offset,
                               int first_channel, int channels) {
  const int channel = first_channel + 4 * lane_column();
  const Element* from = static_cast<const Element*>(tensor.data) + row_offset + channel;
  const uint4 chunk = channel < channels ? *reinterpret_cast<const uint4*>(from) : uint4{};
  words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
  transpose_in_quad(words);
}

// Past the sequence's ends it reads the last row again.
template <class Element>
FLASH_DEVICE Fragment<kResidueKeys> scores_of(const ResidueJob& job, const Tile& tile, int head,
                                              int first_key) {
  const int kv_head = head / job.problem.group(), channels = job.problem.head_dim;
  Fragment<kResidueKeys> scores{};
  for (int channel = 0; channel < channels; channel += 32) {
    uint32_t queries[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row =
          tile.row_start + lesser(tile.row + lane_row() + 8 * half, tile.row_length - 1);
      load_operand<Element>(queries[half], job.q, job.q.offset(tile.batch, row, head), channel,
                            channels);
    }
#pragma unroll
    for (int octet = 0; octet < kResidueKeys / 8; ++octet) {
      const int key =
          tile.column_start + lesser(first_key + 8 * octet + lane_row(), tile.column_length - 1);
      uint32_t keys[4];
      load_operand<Element>(keys, job.k, job.k.offset(tile.batch, key, kv_head), channel, channels);
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint32_t left[] = {queries[0][word], queries[1][word], queries[0][word + 1],
                                 queries[1][word + 1]};
        ptx::mma_m16n8k16<Element>(scores.values + 4 * octet, left, keys + word);
      }
    }
  }
  return scores;
}

// By a warp. Stores the residues of the tile's first `rows`, which begin at `index`.
template <class Element>
FLASH_DEVICE void find_in_tile(const ResidueJob& job, const Tile& tile, int head, int64_t index,
                               int rows) {
  const Problem& problem = job.problem;
  const float scale = flash::remaining_scale(problem);
  OptionValues<kResidueKeys, false> options;
  options.alibi_slope = problem.alibi_slopes ? alibi_slope(problem, tile.batch, head) : 0.f;
  OnlineSoftmax softmax;
  softmax.reset();
  const Interval seen =
      band_of(problem, tile, false, /*takes_chunks=*/true).seen_by_any(tile.row, rows);
  for (int key = seen.begin / kResidueKeys * kResidueKeys; key < seen.end; key += kResidueKeys) {
    auto scores = scores_of<Element>(job, tile, head, key);
    const ScoreBlock<kResidueKeys, false> block(problem, tile, head, 0, key);
    const float bias_scale = cap_and_add_alibi(scores, block, problem, options, [](Slot, float) {});
    if (problem.bias.data) block.add_bias(scores, bias_scale);
    block.mask(scores, MaskSources::all_of(problem));
    float correction[2];
    softmax.follow(scores, scale * kLog2e, correction);
    softmax.exponentiate(scores, scale * kLog2e);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    const RowSums sums = join(softmax.sums(half, scale), {sink_of(problem, head), 1.f}).sums;
    if (row < rows && lane_column() == 0)
      job.residues[index + row] = residue_of(job.lse[index + row], sums);
  }
}

// A warp takes runs of 32 LSEs.
template <class Element>
__global__ void __launch_bounds__(kResidueThreads, kResidueBlocks)
    residue_kernel(const __grid_constant__ ResidueJob job) {
  constexpr int kLoadsInFlight = 8;
  const Problem& problem = job.problem;
  const int64_t count = problem.statistic_count(), stride = gridDim.x * kResidueThreads;
  const int64_t own = blockIdx.x * kResidueThreads + threadIdx.x;
  const auto is_coarse_at = [&](int64_t index) {
    return is_coarse(index < count ? job.lse[index] : 0.f);
  };
  ptx::follow_previous_kernel();

  for (int64_t i = own; i < job.resets.count; i += stride) job.resets.counters[i] = 0;
  bool any = false;
  for (int64_t first = own; first < count; first += kLoadsInFlight * stride) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) any |= is_coarse_at(first + i * stride);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * stride >= count) continue;
      job.residues[first + i * stride] = 0.f;
      if (job.resets.delta)
        job.resets.delta[first + i * stride] = __uint_as_float(Overlap::kPending);
    }
  }
  if (!__any_sync(kAllLanes, any)) return;
  __syncwarp();  // the zeros come first

  for (int64_t run = own - lane(); run < count; run += stride) {
    uint32_t coarse = __ballot_sync(kAllLanes, is_coarse_at(run + lane()));
    while (coarse) {
      const int first = __ffs(coarse) - 1;
      const int64_t index = run + first, slice = index / problem.queries.rows;
      const Tile tile = tile_from(problem, slice / problem.heads, index % problem.queries.rows);
      const int rows = lesser(lesser(tile.row_length - tile.row, 32 - first), 16 - tile.row % 16);
      if (rows > 0) find_in_tile<Element>(job, tile, slice % problem.heads, index, rows);
      coarse &= ~uint64_t{0} << (first + greater(rows, 1));
    }
  }
}

}  // namespace

void find_residues(const BackwardArgs& args, float* residues, int multiprocessors, Queue queue,
                   Resets resets) {
  const int64_t blocks = ceil_div<int64_t>(args.problem.statistic_count(), kResidueThreads);
  if (blocks == 0) return;
  launch(with_element(args.problem.types.q, [](auto x) { return residue_kernel<decltype(x)>; }),
         {dim3(lesser<int64_t>(blocks, kResidueBlocks * multiprocessors)), kResidueThreads},
         ResidueJob{args.problem, args.q, args.k, args.lse, residues, resets}, queue);
}

}  // namespace flash::cuda
