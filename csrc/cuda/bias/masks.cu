#include "cuda/bias/masks.h"
#include "cuda/common/score_rules.cuh"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda::bias {
namespace {

constexpr int kMaskWarps = 8, kMaskThreads = 32 * kMaskWarps;

// ---- Segment IDs from a key mask ----

struct SegmentJob {
  Problem problem;
  int64_t *query_ids, *key_ids;
};

// Hidden keys get an ID that no query has.
__global__ void number_segments(const __grid_constant__ SegmentJob job) {
  const Problem& problem = job.problem;
  const int64_t index = int64_t{blockIdx.x} * kMaskThreads + threadIdx.x;
  const int64_t sequence = index / problem.keys.rows, key = index % problem.keys.rows;
  ptx::admit_next_kernel();
  ptx::follow_previous_kernel();
  if (index < int64_t{problem.batch} * problem.queries.rows) job.query_ids[index] = 0;
  if (sequence >= problem.batch) return;
  const ScoreTensor& bias = problem.bias;
  const uint32_t bits = load_bias_bits(bias, sequence * bias.batch_stride + key * bias.key_stride);
  job.key_ids[index] = bias_from_bits(bias.dtype, bits) == -CUDART_INF_F;
}

Problem with_segments(Problem problem, const Call& call) {
  const int64_t queries = int64_t{problem.batch} * problem.queries.rows,
                keys = int64_t{problem.batch} * problem.keys.rows;
  const SegmentJob job{problem, call.workspace.take<int64_t>(queries),
                       call.workspace.take<int64_t>(keys)};
  const dim3 blocks(ceil_div<int64_t>(greater(queries, keys), kMaskThreads));
  if (call.queue) launch(number_segments, {blocks, kMaskThreads}, job, *call.queue);
  problem.queries.segment_ids = job.query_ids;
  problem.keys.segment_ids = job.key_ids;
  if (problem.bias.dtype == DType::kBool) problem.bias = {};
  return problem;
}

// ---- A Mask from a bool bias: a warp for each cell ----

constexpr int kCell = CellMask::kCell;

struct CellBitmap {
  uint32_t by_query[kCell][2], by_key[kCell][2];
};

struct CellJob {
  Problem problem;
  int heads, cell_count;
  int32_t* codes;
  CellBitmap* bitmaps;  // of an empty cell, of a full one, and then one for each
};

// Of the warp's 32 words: bit b of lane l becomes bit l of lane b. Each round swaps two quarters of
// every square.
FLASH_DEVICE uint32_t transposed_bits(uint32_t word) {
#pragma unroll
  for (uint32_t size = 16, low = 0xFFFF; size > 0; size /= 2, low ^= low << size) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, word, size);
    word = lane() & size ? (word & ~low) | (other >> size & low)
                         : (word & low) | (other << size & ~low);
  }
  return word;
}

__global__ void __launch_bounds__(kMaskThreads) pack_cells(const __grid_constant__ CellJob job) {
  const Problem& problem = job.problem;
  const ScoreTensor& bias = problem.bias;
  const int cell = blockIdx.x * kMaskWarps + threadIdx.x / 32;
  const int across = ceil_div(problem.keys.rows, kCell),
            down = ceil_div(problem.queries.rows, kCell);
  const int slice = cell / across / down, first_query = cell / across % down * kCell;
  ptx::follow_previous_kernel();
  if (blockIdx.x == 0) {
    static_assert(sizeof(CellBitmap) == kMaskThreads * sizeof(uint32_t));
    reinterpret_cast<uint32_t*>(job.bitmaps + CellMask::kEmpty)[threadIdx.x] = 0;
    reinterpret_cast<uint32_t*>(job.bitmaps + CellMask::kFull)[threadIdx.x] = ~0u;
  }
  if (cell >= job.cell_count) return;

  // Each lane reads two keys. Past an end, the last query or key is read again.
  const uint8_t* const keeps = static_cast<const uint8_t*>(bias.data) +
                               slice / job.heads * bias.batch_stride +
                               slice % job.heads * bias.head_stride;
  uint32_t by_key[2][2] = {}, by_query[2][2];  // (the lane's first or second, word)
#pragma unroll
  for (int right = 0; right < 2; ++right) {
    const int key = lesser(cell % across * kCell + 32 * right + lane(), problem.keys.rows - 1);
#pragma unroll
    for (int row = 0; row < kCell; ++row) {
      const int query = lesser(first_query + row, problem.queries.rows - 1);
      const uint32_t keep = keeps[query * bias.query_stride + key * bias.key_stride] != 0;
      by_key[right][row / 32] |= keep << row % 32;
    }
  }
  uint32_t any = 0, all = ~0u;
#pragma unroll
  for (int i = 0; i < 4; ++i) any |= by_key[i / 2][i % 2], all &= by_key[i / 2][i % 2];
  const int code = !__any_sync(kAllLanes, any)         ? CellMask::kEmpty
                   : __all_sync(kAllLanes, all == ~0u) ? CellMask::kFull
                                                       : CellMask::kPartial + cell;
  if (lane() == 0) job.codes[cell] = code;
  if (code < CellMask::kPartial) return;

#pragma unroll
  for (int i = 0; i < 4; ++i) by_query[i / 2][i % 2] = transposed_bits(by_key[i % 2][i / 2]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    job.bitmaps[code].by_query[32 * (i / 2) + lane()][i % 2] = by_query[i / 2][i % 2];
    job.bitmaps[code].by_key[32 * (i / 2) + lane()][i % 2] = by_key[i / 2][i % 2];
  }
}

// It takes a quarter of the bias's bytes.
Problem with_cells(Problem problem, const Call& call) {
  const ScoreTensor& bias = problem.bias;
  const int batch = bias.batch_stride ? problem.batch : 1,
            heads = bias.head_stride ? problem.heads : 1;
  const int64_t cells = int64_t{batch} * heads * ceil_div(problem.queries.rows, kCell) *
                        ceil_div(problem.keys.rows, kCell);
  if (cells > kMaxRows) return problem;
  const int bitmap_count = CellMask::kPartial + cells;
  const CellJob job{problem, heads, int(cells), call.workspace.take<int32_t>(cells),
                    call.workspace.take<CellBitmap>(bitmap_count)};
  const dim3 blocks(ceil_div<int64_t>(cells, kMaskWarps));
  if (call.queue) launch(pack_cells, {blocks, kMaskThreads}, job, *call.queue);
  problem.mask = {.cells = job.codes,
                  .bitmaps = reinterpret_cast<const uint32_t*>(job.bitmaps),
                  .batch = batch,
                  .heads = heads,
                  .bitmap_count = bitmap_count};
  problem.bias = {};
  return problem;
}

}  // namespace

Problem with_masks_apart(const Problem& problem, const Call& call) {
  // Smaller calls have few blocks to skip, and kernels that read a bias at little cost.
  constexpr int kFewQueries = 64, kFewKeys = 256;
  const ScoreTensor& bias = problem.bias;
  if (!bias.data || bias.key_stride == 0 || problem.packed() || problem.tree_mask ||
      problem.statistic_count() == 0 || problem.queries.rows <= kFewQueries ||
      problem.keys.rows <= kFewKeys) {
    return problem;
  }
  if (bias.query_stride == 0 && bias.head_stride == 0) {
    return problem.keys.segment_ids ? problem : with_segments(problem, call);
  }
  const bool is_mask = bias.dtype == DType::kBool && bias.query_stride != 0 && !problem.mask.cells;
  const bool is_fp8 = problem.types.kv == DType::kFloat8;  // whose kernels may take no Mask
  return is_mask && !is_fp8 ? with_cells(problem, call) : problem;
}

}  // namespace flash::cuda::bias
