// A bias that TMA cannot bring to the forward: its rows are unaligned, or its type is not q's.
//
// Each consumer warp copies its own 16 rows of a block into the room of the bias's stages, a step
// ahead. It copies whole chunks, so a row begins at whatever offset it has in its first.
#pragma once

#include "cuda/common/step.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace flash::sm90 {

using namespace cuda;

template <int kColumns, int kRoomBytes>
class GatheredBias {
 public:
  static constexpr int kRoom = kRoomBytes, kNothing = -1;

  static FLASH_DEVICE bool takes(const ScoreTensor& bias) {
    return bias.key_stride == 1 &&
           (bias.dtype == DType::kFloat32 ? kFits<float> : bias.dtype != DType::kBool);
  }

  // `coming` is the column of the block that is on its way into `room`. Both are the warp's own.
  FLASH_DEVICE GatheredBias(const Problem& problem, const Tile& tile, int head, int warp_row,
                            char* room, int& coming)
      : problem_(problem),
        room_(room),
        coming_(coming),
        element_shift_(problem.bias.dtype == DType::kFloat32 ? 2 : 1),
        first_row_(tile.row + warp_row),
        head_start_(tile.batch * problem.bias.batch_stride + head * problem.bias.head_stride) {}

  // logits * scale + bias
  FLASH_DEVICE void add_to(Fragment<kColumns>& logits, float scale, Step step) const {
    const bool is_coming = coming_ == step.column;
    await();
    if (!is_coming) {
      fetch(step.column);
      await();
    }
    if (problem_.bias.dtype == DType::kBFloat16) {
      add<BFloat16>(logits, scale);
    } else if (problem_.bias.dtype == DType::kFloat16) {
      add<Half>(logits, scale);
    } else if constexpr (kFits<float>) {
      add<float>(logits, scale);
    }
    __syncwarp();
    // Unless a mask hides it, the block below comes next.
    const int next = step.has(Step::kEndsTile) ? kNothing : step.column - kColumns;
    if (next != kNothing) fetch(next);
    if (lane() == 0) coming_ = next;
    __syncwarp();
  }

 private:
  // The spare chunk also spreads the rows over the banks.
  static constexpr int row_bytes(int element_bytes) {
    return kColumns * element_bytes + kChunkBytes;
  }
  template <class T>
  static constexpr bool kFits = 16 * row_bytes(sizeof(T)) <= kRoomBytes;
  static_assert(kFits<Half>);

  // Rows past the end are masked anyway, so they may read the last one.
  FLASH_DEVICE const char* address_of(int row, int column) const {
    const int stored_row = lesser(first_row_ + row, problem_.queries.rows - 1);
    return static_cast<const char*>(problem_.bias.data) +
           ((head_start_ + stored_row * problem_.bias.query_stride + column) << element_shift_);
  }

  static FLASH_DEVICE int offset_in_chunk(const char* address) {
    return reinterpret_cast<uintptr_t>(address) % kChunkBytes;
  }

  FLASH_DEVICE void fetch(int column) const {
    if (column + kColumns <= problem_.keys.rows) {
      fetch</*kIsWhole=*/true>(column);
    } else {
      fetch</*kIsWhole=*/false>(column);
    }
    ptx::commit_copies();
  }

  // The warp's instructions set the pace. So each lane finds one row and tells the others, and a
  // whole block measures only its spare chunks.
  template <bool kIsWhole>
  FLASH_DEVICE void fetch(int column) const {
    constexpr int kRowLanes = kColumns * sizeof(Half) / kChunkBytes;
    const int bytes = lesser(problem_.keys.rows - column, kColumns) << element_shift_;
    const int pitch = row_bytes(1 << element_shift_);
    const auto copy = [&](int row, const char* start, int offset, bool is_full) {
      const uint32_t to = ptx::shared_address(room_) + row * pitch + offset;
      const int skipped = offset_in_chunk(start);
      const char* const from = start - skipped + offset;
      if (is_full) return ptx::copy_16_or_zero(to, from, /*wanted=*/1);
      ptx::copy_first_of_16(to, from, clamp(skipped + bytes - offset, 0, kChunkBytes));
    };
    const char* const own_start = address_of(lane() % 16, column);
#pragma unroll
    for (int first = 0; first < 16; first += 32 / kRowLanes) {
      const int row = first + lane() / kRowLanes, offset = lane() % kRowLanes * kChunkBytes;
      const auto start =
          reinterpret_cast<const char*>(__shfl_sync(kAllLanes, uint64_t(own_start), row));
      copy(row, start, offset, kIsWhole);
      if (kFits<float> && element_shift_ == 2)
        copy(row, start, offset + kRowLanes * kChunkBytes, kIsWhole);
    }
    if (lane() < 16 && offset_in_chunk(own_start))
      copy(lane(), own_start, pitch - kChunkBytes, /*is_full=*/false);
  }

  static FLASH_DEVICE void await() {
    ptx::wait_for_copies<0>();
    __syncwarp();
  }

  // Columns past the end hold anything, and the band then replaces their scores.
  template <class T>
  FLASH_DEVICE void add(Fragment<kColumns>& logits, float scale) const {
    const auto row_of = [&](int row) {
      const char* start = room_ + row * row_bytes(sizeof(T)) + offset_in_chunk(address_of(row, 0));
      return reinterpret_cast<const T*>(start) + lane_column();
    };
    const RowValues<const T*> rows{{row_of(lane_row()), row_of(lane_row() + 8)}};
    logits.each(
        [&](float& logit, Slot at) { logit = fmaf(logit, scale, float(rows[at][at.column])); });
  }

  const Problem& problem_;
  char* const room_;
  int& coming_;
  const int element_shift_, first_row_;
  const int64_t head_start_;
};

}  // namespace flash::sm90
