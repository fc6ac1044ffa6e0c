// How a task's rows come from global memory and go back, always in whole chunks of 16 bytes.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/short/tasks.cuh"

namespace flash::short_keys {

// One of a thread's chunks in a tile: its first, and how much further this one lies. The latter are
// constants once the loops are unrolled.
struct Chunk {
  int own_row, own_channel, row, channel;

  template <class Element, int kRows, int kColumns>
  FLASH_DEVICE uint32_t in(const sm80::SharedTile<Element, kRows, kColumns>& tile) const {
    return tile.at(own_row + row % 8, own_channel).plus(row / 8 * 8, channel);
  }

  // Any other tile is sm90's.
  template <class SwizzledTile>
  FLASH_DEVICE uint32_t in(const SwizzledTile& tile) const {
    return tile.chunk_address(own_row + row % 8, own_channel) +
           tile.chunk_offset(row / 8 * 8, channel);
  }
};

// Divides `kRows` rows of a tile, from `first_row` on, among `kThreads`.
template <class Config, int kRows, int kThreads, class Visit>
FLASH_DEVICE void each_chunk(int first_row, Visit visit) {
  constexpr int kRowLanes = lesser(Config::kDim / 8, 8), kRoundRows = kThreads / kRowLanes;
  static_assert(kRows % kRoundRows == 0 && Config::kDim % (8 * kRowLanes) == 0);
  const unsigned thread = kThreads == Config::kThreads ? threadIdx.x : threadIdx.x % kThreads;
  const int own_row = thread / kRowLanes, own_channel = thread % kRowLanes * 8;
#pragma unroll
  for (int row = 0; row < kRows; row += kRoundRows) {
#pragma unroll
    for (int channel = 0; channel < Config::kDim; channel += 8 * kRowLanes) {
      visit(Chunk{first_row + own_row, own_channel, row, channel});
    }
  }
}

// A slice's first `tokens` in one tensor, as a tile that begins at `first_row` sees them.
template <class Config, Tensor kTensor>
class SliceRows {
  static constexpr bool kKeys = has_keys_as_rows(kTensor);

 public:
  FLASH_DEVICE SliceRows(const PassParams& params, const Task<Config>& task, int first_row,
                         int tokens)
      : params_(params),
        origin_(task.slice().origins[kTensor]),
        first_row_(first_row),
        end_(kKeys ? tokens : tokens * params.group.value()) {}

  FLASH_DEVICE bool has(Chunk chunk) const {
    return row_of(chunk) < end_ && chunk.own_channel + chunk.channel < params_.channels(kTensor);
  }

  FLASH_DEVICE void* address(Chunk chunk) const {
    const HeadTensor& tensor = params_.tensors[kTensor];
    const auto [token, member] =
        kKeys ? Divisor::Result{row_of(chunk), 0} : params_.group.divide(row_of(chunk));
    const unsigned offset = token * unsigned(tensor.row_stride) +
                            member * unsigned(tensor.head_stride) + chunk.own_channel;
    return origin_ + offset + chunk.channel;
  }

 private:
  FLASH_DEVICE int row_of(Chunk chunk) const { return first_row_ + chunk.own_row + chunk.row; }

  const PassParams& params_;
  typename Config::Operand* origin_;
  int first_row_, end_;
};

// Starts a copy, by the whole thread block. Rows that are not in use become zeros, so nothing of a
// neighbouring sequence reaches a GEMM.
template <Tensor kTensor, class Config, class SharedTile>
FLASH_DEVICE void load_tile(SharedTile& tile, const PassParams& params, const Task<Config>& task) {
  constexpr bool kKeys = has_keys_as_rows(kTensor);
  const SliceRows<Config, kTensor> rows(
      params, task, kKeys ? 0 : task.first_row,
      kKeys ? task.sequence().column_length : task.sequence().row_length);
  each_chunk<Config, kKeys ? Config::kKeys : Config::kRows, Config::kThreads>(0, [&](Chunk chunk) {
    ptx::copy_16_or_zero(chunk.in(tile), rows.address(chunk), rows.has(chunk));
  });
}

// Stores the 16 rows from `row` that a warp has put in `tile`, which begins at `first_row` of the
// slice. Going through shared memory takes fewer instructions than shuffles, and fills whole lines.
template <Tensor kTensor, class Config, class SharedTile>
FLASH_DEVICE void store_warp_rows(const SharedTile& tile, int row, const PassParams& params,
                                  const Task<Config>& task, int first_row) {
  const SliceRows<Config, kTensor> rows(
      params, task, first_row,
      has_keys_as_rows(kTensor) ? task.slice().key_capacity : task.sequence().row_capacity);
  __syncwarp();
  each_chunk<Config, 16, 32>(row, [&](Chunk chunk) {
    const uint4 values = ptx::load_chunk(chunk.in(tile));
    if (rows.has(chunk)) ptx::store_global_chunk(rows.address(chunk), values);
  });
}

// A bad index turns a gradient into NaN.
template <class Config>
FLASH_DEVICE RowValues<float> gradient_factors(const Task<Config>& task, float scale) {
  const float factor = task.sequence().poisoned ? CUDART_NAN_F : scale;
  return {{factor, factor}};
}

// Stores a warp's dK or dV by way of the same rows of `tile`, and clears it. A packed sequence's
// padding may reach beyond the tile.
template <Tensor kTensor, class Config, class SharedTile>
FLASH_DEVICE void store_key_sums(Fragment<Config::kDim>& sums, float scale, SharedTile& tile,
                                 int row, const PassParams& params, const Task<Config>& task) {
#pragma unroll 1
  for (int key = 0; __all_sync(kAllLanes, key + row < task.slice().key_capacity);
       key += Config::kKeys) {
    sums.scale_rows(gradient_factors(task, scale).values);
    tile.put(sums.template pack<typename Config::Operand>(), row);
    sums.clear();
    store_warp_rows<kTensor>(tile, row, params, task, key);
    __syncwarp();
  }
}

}  // namespace flash::short_keys
