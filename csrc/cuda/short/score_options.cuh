// The score options and masks of a warp's rows.
#pragma once

#include "cuda/common/score_options.cuh"
#include "cuda/short/warp_rows.cuh"

namespace flash::short_keys {

// Which of a lane's scores dropout drops. A tile's rows differ in their heads, and so in the random
// keys of their columns.
template <class Config>
class DropoutMask {
 public:
  FLASH_DEVICE DropoutMask(const Problem& problem, const Task<Config>& task, const QueryRow& own)
      : is_on_(Config::kGeneral && problem.rng_state) {
    static_assert(!Config::kGeneral || Fragment<Config::kKeys>::kSize <= 32);
    if (!is_on_) return;
    const auto stream = [&](DropoutAxis axis) {
      return dropout_stream(problem, axis, task.sequence().batch, own.head);
    };
    const auto row_keys = of_both_rows(stream(DropoutAxis::kQueries).key(own.token));
    const auto columns = of_both_rows(stream(DropoutAxis::kKeys).state);
#pragma unroll 1
    for (int column = 0; column < Config::kKeys; column += 8) {
      Fragment<8>().each([&](float, Slot at) {
        const uint32_t key = DropoutStream{columns[at]}.key(column + at.column + lane_column());
        const uint32_t drops = !dropout_keeps(row_keys[at], key, problem.dropout_threshold);
        dropped_ |= drops << (column / 2 + at.index);
      });
    }
  }

  FLASH_DEVICE void apply(Fragment<Config::kKeys>& values) const {
    if constexpr (Config::kGeneral) {
      if (!is_on_) return;
      values.each([&](float& value, Slot at) { value = dropped_ >> at.index & 1 ? 0.f : value; });
    }
  }

 private:
  bool is_on_;
  uint32_t dropped_ = 0;  // by Slot::index
};

// A task's mask and bias stay in registers for as long as later ones share them. The launcher keeps
// a thread block on one head, so a bias that the batch shares is read once.
template <class Config>
class ScoreOptions {
  using Scores = Fragment<Config::kKeys>;

 public:
  FLASH_DEVICE explicit ScoreOptions(const PassParams& params)
      : params_(params), problem_(params.problem), mask_(lane_column()) {}

  FLASH_DEVICE auto block(const Task<Config>& task) const {
    return ScoreBlock<Config::kKeys, false, PackedHeads>(problem_, task.sequence(),
                                                         {params_.group, task.slice().kv_head},
                                                         task.first_row + warp_row(), 0);
  }

  FLASH_DEVICE void prepare(const Task<Config>& task) {
    const bool same_rows = task.first_row == held_row_;
    held_row_ = task.first_row;
    if (!same_rows || params_.is_ragged) find_mask(task);
    if (!Config::kGeneral || !problem_.bias.data) return;
    if (same_rows && task.slice().kv_head == held_head_ && problem_.bias.batch_stride == 0) return;
    held_head_ = task.slice().kv_head;
    if (problem_.bias.dtype == DType::kFloat32) {
      read_bias<uint32_t>(task, DType::kFloat32);
    } else if (problem_.bias.dtype == DType::kBool) {
      read_bias<uint8_t>(task, DType::kBool);
    } else {
      read_bias<uint16_t>(
          task, problem_.bias.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16);
    }
  }

  // Applies everything that comes before the softmax.
  template <class OnTanh>
  FLASH_DEVICE void apply(Scores& scores, const Task<Config>& task, OnTanh on_tanh) const {
    if constexpr (Config::kGeneral) {
      const OptionValues<Config::kKeys, false> unread{};
      const float scale = cap_and_add_alibi(scores, block(task), problem_, unread, on_tanh);
      if (problem_.bias.data) {
        scores.each([&](float& score, Slot at) { score = fmaf(score, scale, bias_[at]); });
      }
    }
    mask_.apply(scores);
  }

  FLASH_DEVICE float scale() const { return remaining_scale<Config>(problem_); }
  FLASH_DEVICE float keep_scale() const { return Config::kGeneral ? problem_.keep_scale : 1.f; }

 private:
  FLASH_DEVICE void find_mask(const Task<Config>& task) {
    const Band band = band_of(problem_, task.sequence(), /*keys_resident=*/false);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = QueryRow(params_, task, warp_row() + lane_row() + 8 * half).token;
      const Interval seen = band.seen_by(token);
      mask_.show(half, {seen.begin, token < band.rows ? seen.end : 0});
    }
  }

  // Of all stored keys, since a later sequence may use more. Rows past the end read the last one's.
  template <class Bits>
  FLASH_DEVICE void read_bias(const Task<Config>& task, DType dtype) {
    const ScoreTensor& bias = problem_.bias;
    const char* rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row(params_, task, warp_row() + lane_row() + 8 * half);
      const int64_t first = task.sequence().batch * bias.batch_stride +
                            row.head * bias.head_stride +
                            lesser(row.token, problem_.queries.rows - 1) * bias.query_stride +
                            lane_column() * bias.key_stride;
      rows[half] = static_cast<const char*>(bias.data) + first * sizeof(Bits);
    }
    const int keys_left = ptx::opaque(problem_.keys.rows - lane_column());
    const unsigned key_bytes = ptx::opaque(unsigned(bias.key_stride * sizeof(Bits)));
    bias_.each([&](float& value, Slot at) {
      const auto* from =
          reinterpret_cast<const Bits*>(rows[at.half] + uint64_t{key_bytes} * at.column);
      value = bias_from_bits(dtype, at.column < keys_left ? *from : 0);
    });
  }

  const PassParams& params_;
  const Problem& problem_;
  LaneMask<Config::kKeys> mask_;
  Scores bias_{};
  int held_row_ = -1, held_head_ = -1;
};

}  // namespace flash::short_keys
