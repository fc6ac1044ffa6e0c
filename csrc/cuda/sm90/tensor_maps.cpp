#include "cuda/sm90/tensor_maps.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/common/device.h"
#include "cuda/sm90/tiling.h"

namespace flash::sm90 {
namespace {

// TMA only moves the bits.
CUtensorMapDataType map_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (element_bytes == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  throw std::invalid_argument("no sm90 kernel loads elements of this size");
}

struct Layout {
  void* base;
  int element_bytes;
  std::array<int, 4> sizes;
  std::array<int64_t, 3> strides;  // in bytes, without the first dimension, which is contiguous
  int box_rows, box_layers = 1;    // in the second and third dimensions

  bool operator==(const Layout&) const = default;
};

CUtensorMap encode(const Layout& layout) {
  cuuint64_t extents[4], byte_strides[3];
  std::ranges::copy(layout.sizes, extents);
  std::ranges::copy(layout.strides, byte_strides);
  const cuuint32_t box[] = {cuuint32_t(kSwizzleBytes / layout.element_bytes),
                            cuuint32_t(layout.box_rows), cuuint32_t(layout.box_layers), 1},
                   steps[] = {1, 1, 1, 1};
  static const auto encoder = FLASH_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  CUtensorMap map;
  const CUresult status =
      encoder(&map, map_type(layout.element_bytes), 4, layout.base, extents, byte_strides, box,
              steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("flash_attn: CUDA could not describe a tensor to TMA (driver error " +
                             std::to_string(status) + ")");
  }
  return map;
}

// Frameworks reuse addresses, so recent maps are kept.
CUtensorMap map_of(const Layout& layout) {
  struct Entry {
    Layout layout;
    CUtensorMap map;
  };
  thread_local std::vector<Entry> recent(251);
  Entry& entry =
      recent[(reinterpret_cast<uintptr_t>(layout.base) / 16 + layout.box_rows) % recent.size()];
  if (entry.layout != layout) entry = {layout, encode(layout)};
  return entry.map;
}

}  // namespace

HeadMap head_map(const HeadTensor& tensor, DType dtype, int rows, int channels, int box_rows) {
  constexpr int kFineOffsets = 1 << (kCoarseOffsetShift - kFineOffsetShift);
  constexpr int kCoarseOffsets = 1 << (64 - kCoarseOffsetShift);
  const int bytes = bytes_of(dtype);
  return {
      map_of({tensor.data,
              bytes,
              {channels, rows, kFineOffsets, kCoarseOffsets},
              {tensor.row_stride * bytes, 1 << kFineOffsetShift, int64_t{1} << kCoarseOffsetShift},
              box_rows}),
      tensor, rows};
}

CUtensorMap page_map(const HeadTensor& pages, DType dtype, std::array<int, 4> sizes, int box_rows) {
  const int bytes = bytes_of(dtype);
  return map_of({pages.data,
                 bytes,
                 sizes,
                 {pages.row_stride * bytes, pages.head_stride * bytes, pages.batch_stride * bytes},
                 box_rows});
}

CUtensorMap packed_query_map(const Problem& problem, const HeadTensor& q, int heads) {
  const int bytes = bytes_of(problem.types.q);
  return map_of(
      {q.data,
       bytes,
       {problem.head_dim, problem.heads, problem.queries.rows, int(problem.stored_batch())},
       {q.head_stride * bytes, q.row_stride * bytes, q.batch_stride * bytes},
       heads,
       kWarpgroupRows / heads});
}

bool bias_suits_tma(const Problem& problem) {
  const ScoreTensor& bias = problem.bias;
  return bias.data && bias.dtype == problem.types.q && bias.key_stride == 1 &&
         reinterpret_cast<uintptr_t>(bias.data) % kChunkBytes == 0 &&
         (bias.batch_stride | bias.head_stride | bias.query_stride) % chunk_elements(bias.dtype) ==
             0;
}

CUtensorMap bias_map(const Problem& problem, int box_queries) {
  const ScoreTensor& bias = problem.bias;
  const int bytes = bytes_of(bias.dtype);
  return map_of({bias.data,
                 bytes,
                 {problem.keys.rows, problem.queries.rows, problem.heads, problem.batch},
                 {bias.query_stride * bytes, bias.head_stride * bytes, bias.batch_stride * bytes},
                 box_queries});
}

}  // namespace flash::sm90
