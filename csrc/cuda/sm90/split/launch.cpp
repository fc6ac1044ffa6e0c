#include "cuda/sm90/split/launch.h"

#include "core/piece_planning.h"
#include "core/scaling.h"
#include "cuda/common/guessed_lengths.h"
#include "cuda/sm90/tensor_maps.h"
#include "cuda/sm90/tiling.h"

namespace flash::sm90 {

using namespace cuda;

// A box lies within one page. Below this size, copying the rows one by one is faster.
int box_rows_for(const ForwardArgs& args, int block_columns) {
  constexpr int kSmallestBox = 16;
  const CacheLayout& cache = args.cache;
  if (args.alignment < kChunkBytes || cache.pages == 0 || cache.capacity() < block_columns)
    return 0;
  const int shared = block_columns | cache.page_size;
  const int rows = cache.table_width == 1 ? block_columns : shared & -shared;
  return rows >= kSmallestBox ? rows : 0;
}

SplitParams shared_params(const ForwardArgs& paged, const PieceSchedule& planned, int box_rows,
                          const DeviceInfo& device) {
  const Problem& problem = paged.problem;
  const CacheLayout& cache = paged.cache;
  SplitParams params{PieceParams::of(paged, planned)};
  params.units_per_stream = Divisor(planned.schedule.units_per_stream);
  params.page_size = Divisor(greater(cache.page_size, 1));
  params.scale_log2 = remaining_scale(problem) * kLog2e;
  params.outgrows_l2 = outgrows_l2(problem, device);
  params.guesses =
      planned.plan.teams && GuessedLengths::suffice_for(paged) && !problem.keys.segment_ids;
  params.box_rows = box_rows;
  if (box_rows) {
    const auto map = [&](const HeadTensor& pages, int channels) {
      return page_map(pages, problem.types.kv,
                      {channels, cache.page_size, problem.kv_heads, cache.pages}, box_rows);
    };
    params.maps[0] = map(paged.k, problem.head_dim);
    params.maps[1] = map(paged.v, problem.value_dim);
  }
  return params;
}

namespace {

void count_in_chunks(SplitParams& params) {
  const Problem& problem = params.problem;
  const auto count = [&](int index, const HeadTensor& tensor, DType type, int batch, int rows,
                         int heads) {
    const int elements = chunk_elements(type);
    params.chunk_strides[index] = {uint32_t(tensor.batch_stride / elements),
                                   uint32_t(tensor.row_stride / elements),
                                   uint32_t(tensor.head_stride / elements)};
    return tensor.offset(batch - 1, rows - 1, heads - 1) / elements < INT32_MAX;
  };
  const int pages = params.cache.pages, slots = params.cache.page_size;
  params.is_compact = params.alignment == kChunkBytes &&
                      count(0, params.q, problem.types.q, problem.stored_batch(),
                            problem.queries.rows, problem.heads) &&
                      count(1, params.k, problem.types.kv, pages, slots, problem.kv_heads) &&
                      count(2, params.v, problem.types.kv, pages, slots, problem.kv_heads);
}

bool has_whole_lines(const HeadTensor& tensor, DType type, int channels, int tile_channels) {
  const int64_t strides = tensor.batch_stride | tensor.row_stride | tensor.head_stride;
  const uint64_t bytes =
      reinterpret_cast<uintptr_t>(tensor.data) | (strides | channels) * bytes_of(type);
  return bytes % kSwizzleBytes == 0 && channels == tile_channels;
}

}  // namespace

void enqueue_split(const Kernel& kernel, const ForwardArgs& args, Share share, const Call& call) {
  const ForwardArgs paged = with_pages(args);
  const Problem& problem = paged.problem;
  const TileShape shape{kernel.tile_rows, kernel.block_columns, kernel.value_dim};
  const PieceSchedule planned =
      plan_pieces(paged, share, shape, call.machine(kernel), call.workspace);
  if (!call.queue) return;

  const auto& [schedule, plan] = planned;
  SplitParams params =
      shared_params(paged, planned, box_rows_for(paged, kernel.block_columns), call.device);
  params.has_key_bias = problem.bias.data && problem.bias.query_stride == 0 &&
                        (problem.bias.head_stride == 0 || schedule.heads_per_unit == 1);
  count_in_chunks(params);
  params.has_whole_lines =
      params.is_compact &&
      has_whole_lines(args.k, problem.types.kv, problem.head_dim, kernel.head_dim) &&
      has_whole_lines(args.v, problem.types.kv, problem.value_dim, kernel.value_dim);
  const int heads = schedule.heads_per_unit;
  params.boxes_queries =
      params.is_compact && kWarpgroupRows % heads == 0 && plan.tile_rows >= kWarpgroupRows;
  if (params.boxes_queries) params.query_map = packed_query_map(problem, args.q, heads);
  launch_pieces(kernel, params, /*is_paired=*/false, call);
}

}  // namespace flash::sm90
