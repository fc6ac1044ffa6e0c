#include "cuda/sm90/tensor_maps.h"

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/device.h"
#include "cuda/sm90/tiling.h"

namespace flash::sm90 {
namespace {

constexpr int kElementBytes = 2;

// Found at run time, so that libcuda need not be linked.
auto encoder() {
  static const auto function = [] {
    void* address = nullptr;
    cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                                 cudaEnableDefault),
                "find cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();
  return function;
}

// `strides` count elements and leave out the first dimension, which is contiguous.
CUtensorMap encode(uintptr_t base, std::array<int, 5> sizes, std::array<int64_t, 4> strides,
                   int box_rows) {
  cuuint64_t extents[5], byte_strides[4];
  for (int axis = 0; axis < 5; ++axis) extents[axis] = greater(sizes[axis], 1);
  for (int axis = 0; axis < 4; ++axis) byte_strides[axis] = strides[axis] * kElementBytes;
  const cuuint32_t box[] = {kPanelColumns, cuuint32_t(box_rows), 1, 1, 1},
                   steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, reinterpret_cast<void*>(base), extents,
                byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("flash_attn: CUDA could not describe a tensor to TMA (driver error " +
                             std::to_string(status) + ")");
  }
  return map;
}

}  // namespace

// TMA checks only the bounds of the whole tensor, so rows get two dimensions of one stride, as in
// Triton's ragged descriptors. The first, of size R, is entered at R - length + row, and so ends
// where the sequence does. The second adds start + length, and the base lies R rows back.
CUtensorMap head_map(const Problem& problem, const HeadTensor& tensor, const Side& side, int heads,
                     int channels, int box_rows) {
  if (side.rows == 0) {
    constexpr uintptr_t kNeverRead = 256;
    return encode(kNeverRead, {channels, 1, 1, 1, 1}, {}, box_rows);
  }
  const int extent = side.rows + 1;
  return encode(
      reinterpret_cast<uintptr_t>(tensor.data) - extent * tensor.row_stride * kElementBytes,
      {channels, extent, extent, heads, problem.batch},
      {tensor.row_stride, tensor.row_stride, tensor.head_stride, tensor.batch_stride}, box_rows);
}

bool bias_suits_tma(const Problem& problem) {
  const ScoreTensor& bias = problem.bias;
  return bias.data && bias.dtype == problem.dtype && bias.key_stride == 1 &&
         reinterpret_cast<uintptr_t>(bias.data) % 16 == 0 &&
         (bias.batch_stride | bias.head_stride | bias.query_stride) % 8 == 0;
}

CUtensorMap bias_map(const Problem& problem, int box_queries) {
  const ScoreTensor& bias = problem.bias;
  return encode(reinterpret_cast<uintptr_t>(bias.data),
                {problem.keys.rows, problem.queries.rows, 1, problem.heads, problem.batch},
                {bias.query_stride, 0, bias.head_stride, bias.batch_stride}, box_queries);
}

}  // namespace flash::sm90
