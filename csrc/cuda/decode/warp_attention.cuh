// One warp's 16 query rows attending to keys in shared memory, a few at a step.
#pragma once

#include "core/alibi.h"
#include "cuda/common/score_rules.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/decode/codes.cuh"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/masks.cuh"
#include "cuda/ptx/matrix_copy.cuh"
#include "cuda/ptx/mma_sync.cuh"

namespace flash::cuda::decode {

// How many warps share each 16 rows, and so divide the keys.
FLASH_DEVICE int key_ways(const QueryTile& tile) {
  return tile.rows <= kWarpRows ? 4 : tile.rows <= 2 * kWarpRows ? 2 : 1;
}

FLASH_DEVICE int first_row_of_warp(const QueryTile& tile) {
  const int ways = key_ways(tile);
  return (ways == 4 ? 0 : ways == 2 ? warp() / 2 : warp()) * kWarpRows;
}

// Where the warps of a thread block pool their results. It reuses the stages' memory.
template <class Config>
struct WarpResults {
  float outputs[kWarps][kWarpRows][Config::kValueDim + 8];  // padded against bank conflicts
  RowSums sums[kWarps][kWarpRows];
  RowSums carried_sums[kTileRows];  // of the piece's earlier legs

  FLASH_DEVICE Partial read(int writer, int row, int channel) const {
    return {sums[writer][row], *reinterpret_cast<const float4*>(&outputs[writer][row][channel])};
  }
};

template <class Config>
class WarpAttention {
 public:
  // Takes the tile's rows from `first_row` on. Those that do not exist are zeros.
  FLASH_DEVICE WarpAttention(const Params& params, const Piece& piece, int kv_head, int first_row)
      : problem_(params.args.problem), plan_(params.plan), piece_(piece) {
    const ForwardArgs& forward = params.args;
    const QueryTile& tile = piece.tile;
    Band band = piece.band;
    if (!Config::kChunks) band.chunk = 0;  // which spares their code
    Interval shared{0, kMaxRows};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_row() + 8 * half;
      const bool exists = row < tile.rows;
      const auto [token, head] = QueryRow::of(params.plan, tile, kv_head, row);
      const auto* query = static_cast<const typename Config::Query*>(forward.q.data) +
                          lane_channel() +
                          forward.q.offset(tile.sequence, tile.query_start + token, head);
      load_query(half, query, exists ? problem_.head_dim - lane_channel() : 0, forward.alignment);
      visible_[half] = exists ? band.seen_by(token) : Interval{0, 0};
      if (exists) shared = shared.within(visible_[half]);
    }
    seen_by_all_ = {__reduce_max_sync(kAllLanes, shared.begin),
                    __reduce_min_sync(kAllLanes, shared.end)};
    if constexpr (!kIsCramped) begin_alibi();
    if (kFetchesEarly && reads_masks()) begin_masks();
    if constexpr (kWidens) {
      score_units_[0] = score_units_[1] = forward.k_descale.of(tile.sequence, kv_head);
      value_unit_ = forward.v_descale.of(tile.sequence, kv_head);
    }
  }

  // Before the first step. It waits for the queries, so copies should be under way.
  FLASH_DEVICE void prepare_queries() {
    if constexpr (kWidens) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        score_units_[half] *= convert_to_half<typename Config::Query>(queries_, half);
      }
    }
    // A use of them. Else each step's first GEMM would wait on their scoreboard, which the loads
    // from the page table share.
    queries_.words[0] = __shfl_sync(kAllLanes, queries_.words[0], lane());
  }

  // Names the first key of the next step, which need not come.
  FLASH_DEVICE void expect(int key) {
    if constexpr (kFetchesEarly) {
      masks_.fetch_bias(problem_, key + lane_column());
      masks_.fetch_ids(problem_, key + lane_column());
    }
  }

  // Takes a step's keys from `key` on, of the block that begins at `block_key` and lies in `stage`.
  FLASH_DEVICE void step(uint32_t stage, int block_key, int key) {
    Scores scores = multiply_by_keys(stage + key * Config::kKeyBytes);
    if constexpr (kWidens) scores.scale_rows(score_units_);
    make_logits(scores, block_key + key);
    make_weights(scores);
    accumulate_values(scores.template pack<Operand>(),
                      stage + Config::kValuesOffset + key * Config::kValueBytes);
  }

  FLASH_DEVICE void publish(WarpResults<Config>& results, int rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half;
      const float sum = quad_sum(row_sum_[half]);
      if (row >= rows) continue;
      if (lane_column() == 0) results.sums[warp()][row] = {row_max_[half], sum * kWeightUnit};
      publish_output(&results.outputs[warp()][row][lane_channel()], half);
    }
  }

 private:
  static constexpr bool kWidens = Config::kWidens;
  using Operand = std::conditional_t<kWidens, Half, typename Config::Operand>;
  static constexpr float kWeightUnit = kWidens ? 1.f / (1 << kWeightExponent) : 1.f;
  // What one load of matrices brings of each key.
  static constexpr int kSliceChannels = 2 * kChunkBytes / sizeof(typename Config::KeyValue);
  static constexpr int kStepKeys = Config::kStepKeys;
  using Scores = Fragment<kStepKeys>;

  // The widest heads leave no registers to keep anything of the band, masks or ALiBi between steps.
  static constexpr bool kIsCramped = Config::kMasked && Config::kValueDim > 128;
  static constexpr bool kFetchesEarly = Config::kMasked && !kIsCramped;

  // A kernel that can may have been chosen only for chunks or for its alignment.
  FLASH_DEVICE bool reads_masks() const {
    return Config::kMasked &&
           (problem_.bias.data || problem_.keys.segment_ids || problem_.tree_mask);
  }

  // The first of the lane's own in Q and in the output, and how far on its nth pair in Q lies.
  static FLASH_DEVICE int lane_channel() { return lane_column() * (kWidens ? 2 : 1); }
  static FLASH_DEVICE int pair_offset(int n) { return kWidens ? n / 2 * 16 + n % 2 * 2 : 8 * n; }

  // One of the lane's two, or the tile's last in place of one that does not exist.
  FLASH_DEVICE QueryRow own_row(int half) const {
    const int row = first_row_of_warp(piece_.tile) + lane_row() + 8 * half;
    const int kv_head = plan_.kv_heads.divide(blockIdx.x).remainder;
    return QueryRow::of(plan_, piece_.tile, kv_head, lesser(row, piece_.tile.rows - 1));
  }

  FLASH_DEVICE void begin_alibi() {
    if (!problem_.alibi_slopes) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [token, head] = own_row(half);
      diagonal_[half] = token - alibi_origin(problem_, piece_.band.rows, piece_.band.columns);
      slope_[half] = alibi_slope(problem_, piece_.tile.sequence, head);
    }
  }

  FLASH_DEVICE void begin_masks() {
    masks_ = {};
    masks_.begin(problem_, piece_.tile.sequence, {own_row(0), own_row(1)});
  }

  // `channels` count from the lane's first.
  FLASH_DEVICE void load_query(int half, const typename Config::Query* query, int channels,
                               int alignment) {
    const auto load = [&](auto read_pair) {
#pragma unroll
      for (int n = 0; n < Config::kHeadDim / 8; ++n) {
        queries_.words[2 * n + half] = pair_offset(n) < channels ? read_pair(pair_offset(n)) : 0;
      }
    };
    if (Config::kUnaligned && alignment < 4) {
      const auto* bits = reinterpret_cast<const uint16_t*>(query);
      load([&](int at) {
        return bits[at] | (at + 1 < channels ? uint32_t{bits[at + 1]} << 16 : 0);
      });
    } else {
      load([&](int at) { return *reinterpret_cast<const uint32_t*>(query + at); });
    }
  }

  FLASH_DEVICE Scores multiply_by_keys(uint32_t keys) const {
    Scores scores{};
    const uint32_t first =
        chunk_address<Config::kKeyBytes>(keys, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
#pragma unroll
    for (int slice = 0; slice < Config::kHeadDim / kSliceChannels; ++slice) {
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 16) {
        uint32_t words[4];
        ptx::load_matrices(words, slice_address(first, slice) + key * Config::kKeyBytes);
        float* const sums = scores.values + key / 2;
        const uint32_t* const queries = queries_.words + kSliceChannels / 4 * slice;
        if constexpr (kWidens) {
          multiply_by_codes(sums, queries, words);
        } else {
          ptx::mma_m16n8k16<Operand>(sums, queries, words);
          ptx::mma_m16n8k16<Operand>(sums + 4, queries, words + 2);
        }
      }
    }
    return scores;
  }

  FLASH_DEVICE void make_logits(Scores& scores, int first_key) {
    const int lane_key = first_key + lane_column();
    const auto add_alibi = [&](float per_logit) {
      if constexpr (kIsCramped) begin_alibi();
      subtract_alibi(
          scores, [&](Slot at) { return slope_[at.half] * per_logit; },
          [&](Slot at) { return float(lane_key + at.column - diagonal_[at.half]); });
    };
    float scale =
        apply_leading_options<PreciseTanh>(scores, problem_, [](Slot, float) {}, add_alibi);
    if constexpr (Config::kMasked) {
      if constexpr (kIsCramped) {
        begin_masks();
        masks_.fetch_bias(problem_, lane_key);
      }
      scale = masks_.add_bias(problem_, scores, scale);
    }
    scores.each([&](float& score, Slot) { score = rounded_logit(score, scale); });
    if (!kIsCramped && !reads_masks() && seen_by_all_.covers(first_key, kStepKeys)) return;
    LaneMask<kStepKeys> mask(lane_key);
    for (int half = 0; half < 2; ++half) {
      mask.show(half, kIsCramped ? piece_.band.seen_by(own_row(half).token) : visible_[half]);
    }
    if constexpr (Config::kMasked) {
      if constexpr (kIsCramped) {
        begin_masks();
        masks_.fetch_ids(problem_, lane_key);
      }
      masks_.hide(problem_, scores, mask, piece_.band.columns);
    }
    mask.apply(scores);
  }

  FLASH_DEVICE void make_weights(Scores& logits) {
    float top[2] = {row_max_[0], row_max_[1]};
    logits.each([&](float logit, Slot at) { top[at.half] = fmaxf(top[at.half], logit); });
    // A step is so short that rescaling would dominate it, and few steps raise a maximum.
    if (__any_sync(kAllLanes, top[0] > row_max_[0] || top[1] > row_max_[1])) {
      float correction[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float max = quad_max(top[half]);
        correction[half] = weight_of(row_max_[half], max);
        row_max_[half] = max;
        row_sum_[half] *= correction[half];
      }
      output_.scale_rows(correction);
    }
    logits.each([&](float& logit, Slot at) {
      const float max = row_max_[at.half];
      logit = kWidens ? lifted_weight_of(logit, max) : weight_of(logit, max);
      row_sum_[at.half] += logit;
    });
  }

  FLASH_DEVICE void accumulate_values(const PackedFragment<kStepKeys>& weights, uint32_t values) {
    const uint32_t first = chunk_address<Config::kValueBytes>(values, lane() % 16, lane() / 16);
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
#pragma unroll
      for (int slice = 0; slice < Config::kValueDim / kSliceChannels; ++slice) {
        uint32_t words[4];
        ptx::load_matrices_transposed(words,
                                      slice_address(first, slice) + key * Config::kValueBytes);
        float* const sums = output_.values + kSliceChannels / 2 * slice;
        if constexpr (kWidens) {
          accumulate_codes(sums, weights.words + key / 4, words);
        } else {
          ptx::mma_m16n8k16<Operand>(sums, weights.words + key / 4, words);
          ptx::mma_m16n8k16<Operand>(sums + 4, weights.words + key / 4, words + 2);
        }
      }
    }
  }

  // `row` points to the lane's first channel.
  FLASH_DEVICE void publish_output(float* row, int half) const {
#pragma unroll
    for (int channel = 0; channel < Config::kValueDim; channel += kSliceChannels / 2) {
      const float* sums = output_.values + channel / 2 + 2 * half;
      if constexpr (kWidens) {
        const auto value = [&](int i) { return sums[i] * kWeightUnit * value_unit_; };
        *reinterpret_cast<float4*>(row + channel) = {value(0), value(4), value(1), value(5)};
      } else {
        *reinterpret_cast<float2*>(row + channel) = {sums[0], sums[1]};
      }
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const Piece& piece_;
  StepMasks masks_;
  PackedFragment<Config::kHeadDim> queries_;
  Fragment<Config::kValueDim> output_{};
  Interval visible_[2];
  Interval seen_by_all_;  // rows of the warp that exist
  int diagonal_[2] = {};
  float slope_[2] = {};
  float row_max_[2] = {-INFINITY, -INFINITY};
  float row_sum_[2] = {};  // of this lane's columns
  // With an e4m3 cache, what a unit of each row's scores is worth, and one of V.
  float score_units_[2], value_unit_;
};

}  // namespace flash::cuda::decode
