#include "cuda/bias/masks.h"
#include "cuda/common/score_rules.cuh"
#include "cuda/common/store_rows.cuh"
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
  uint2 by_query[kCell], by_key[kCell];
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

// The bits of two of a cell's queries, or of two of its keys: the lane's own and that 32 further
// on. Past an end, the last query or key is repeated.
struct CellLines {
  uint32_t words[2][2];
};

// A byte at a time, for any strides.
FLASH_DEVICE CellLines read_keys(const Problem& problem, const uint8_t* keeps, int first_query,
                                 int first_key) {
  const ScoreTensor& bias = problem.bias;
  CellLines keys{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = lesser(first_key + 32 * half + lane(), problem.keys.rows - 1);
    uint64_t bits = 0;
#pragma unroll 16
    for (int row = 0; row < kCell; ++row) {
      const int query = lesser(first_query + row, problem.queries.rows - 1);
      bits |= uint64_t{keeps[query * bias.query_stride + key * bias.key_stride] != 0} << row;
    }
    keys.words[half][0] = bits, keys.words[half][1] = bits >> 32;
  }
  return keys;
}

// A bit for each byte that is not 0. The product gathers the four top bits of a word's bytes.
FLASH_DEVICE uint32_t nonzero_bytes(uint4 chunk) {
  const auto of = [](uint32_t word) {
    return ((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080) * 0x00204081 >> 28;
  };
  return of(chunk.x) | of(chunk.y) << 4 | of(chunk.z) << 8 | of(chunk.w) << 12;
}

// A quad reads each of its lanes' rows together.
FLASH_DEVICE CellLines read_queries(const Problem& problem, const uint8_t* keeps, int first_query,
                                    int first_key) {
  const uint8_t* const own = keeps + first_key + lane() % 4 * kChunkBytes;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int half = i / 4, row = 32 * half + lane() / 4 * 4 + i % 4;
    const int query = lesser(first_query + row, problem.queries.rows - 1);
    const uint4 chunk = *reinterpret_cast<const uint4*>(own + query * problem.bias.query_stride);
    words[i % 4] |= nonzero_bytes(chunk) << 16 * half;
  }
  transpose_in_quad(words);
  return {{{__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410)},
           {__byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)}}};
}

__global__ void __launch_bounds__(kMaskThreads, 4) pack_cells(const __grid_constant__ CellJob job) {
  const Problem& problem = job.problem;
  const ScoreTensor& bias = problem.bias;
  const int cell = blockIdx.x * kMaskWarps + threadIdx.x / 32;
  const int across = ceil_div(problem.keys.rows, kCell),
            down = ceil_div(problem.queries.rows, kCell);
  const int slice = cell / across / down, first_query = cell / across % down * kCell,
            first_key = cell % across * kCell;
  ptx::follow_previous_kernel();
  if (blockIdx.x == 0) {
    static_assert(sizeof(CellBitmap) == kMaskThreads * sizeof(uint32_t));
    reinterpret_cast<uint32_t*>(job.bitmaps + CellMask::kEmpty)[threadIdx.x] = 0;
    reinterpret_cast<uint32_t*>(job.bitmaps + CellMask::kFull)[threadIdx.x] = ~0u;
  }
  if (cell >= job.cell_count) return;

  const uint8_t* const keeps = static_cast<const uint8_t*>(bias.data) +
                               slice / job.heads * bias.batch_stride +
                               slice % job.heads * bias.head_stride;
  const bool in_chunks =
      bias.key_stride == 1 && first_key + kCell <= problem.keys.rows &&
      (reinterpret_cast<uintptr_t>(keeps) | bias.query_stride) % kChunkBytes == 0;
  const CellLines read = in_chunks ? read_queries(problem, keeps, first_query, first_key)
                                   : read_keys(problem, keeps, first_query, first_key);
  uint32_t any = 0, all = ~0u;
#pragma unroll
  for (int i = 0; i < 4; ++i) any |= read.words[i / 2][i % 2], all &= read.words[i / 2][i % 2];
  const int code = !__any_sync(kAllLanes, any)         ? CellMask::kEmpty
                   : __all_sync(kAllLanes, all == ~0u) ? CellMask::kFull
                                                       : CellMask::kPartial + cell;
  if (lane() == 0) job.codes[cell] = code;
  if (code < CellMask::kPartial) return;

  CellBitmap& bitmap = job.bitmaps[code];
  uint2* const along = in_chunks ? bitmap.by_query : bitmap.by_key;
  uint2* const crosswise = in_chunks ? bitmap.by_key : bitmap.by_query;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    along[32 * half + lane()] = {read.words[half][0], read.words[half][1]};
    crosswise[32 * half + lane()] = {transposed_bits(read.words[0][half]),
                                     transposed_bits(read.words[1][half])};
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
