// The mainloop of the two separate passes: a consumer sums dQ, or dK and dV, for 64 resident rows
// of its own.
#pragma once

#include "cuda/sm90/backward/differentiation.cuh"
#include "cuda/sm90/backward/epilogue.cuh"

namespace flash::sm90 {

template <class Config>
class SeparateConsumer {
  using Element = typename Config::Operand;
  using Scores = Fragment<Config::kColumns>;
  using ScoreSum = Fragment<Config::kHeadDim>;
  using ValueSum = Fragment<Config::kValueDim>;

 public:
  FLASH_DEVICE SeparateConsumer(const BackwardParams& params, BackwardStorage<Config>& shared,
                                int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        ping_pong_(warp / 4),
        inputs_(shared, warp / 4 * kWarpgroupRows) {}

  FLASH_DEVICE void run() {
    ScoreSum score_sum;
    ValueSum value_sum;
    score_sum.clear();
    value_sum.clear();
    while (inputs_.await_tile()) {
      sum_tile(score_sum, value_sum);
      ptx::wait_for_bulk_reads();
      __syncwarp();
      store_resident_gradients<Config>(score_sum, value_sum, params_, inputs_, 16 * warp_,
                                       staging());
    }
    ptx::wait_for_bulk_reads();
    ping_pong_.end();
  }

 private:
  FLASH_DEVICE void sum_tile(ScoreSum& score_sum, ValueSum& value_sum) {
    uint32_t tile_flags = 0;
    if constexpr (!Config::kKeysResident)
      tile_flags = prepare_row_statistics() ? Step::kExtreme : 0;
    for (bool fresh = true;; fresh = false) {
      Scores weights, gradients;  // S and then P; dP and then dS
      Step step = inputs_.step();
      step.flags |= tile_flags;
      ping_pong_.take();
      inputs_.start_scores(weights);
      inputs_.await_value();
      inputs_.start_weight_gradients(gradients);
      ping_pong_.pass();
      Differentiation<Config>(params_, shared_, inputs_, step, 16 * warp_)
          .run(weights, gradients, statistics(), [&] {
            if constexpr (!Config::kKeysResident) inputs_.release_value();
            if (step.has(Step::kEndsTile)) inputs_.release_resident();
          });
      accumulate(score_sum, value_sum, weights, gradients, fresh);
      if (step.has(Step::kEndsTile)) break;
      inputs_.await_step();
    }
  }

  FLASH_DEVICE void accumulate(ScoreSum& score_sum, ValueSum& value_sum, const Scores& weights,
                               const Scores& gradients, bool fresh) {
    auto packed_gradients = gradients.template pack<Element>();
    ptx::pin(packed_gradients.words);
    if constexpr (Config::kKeysResident) {
      auto packed_weights = weights.template pack<Element>();
      inputs_.start_value_sum(value_sum, packed_weights, fresh);
    }
    inputs_.start_score_sum(score_sum, packed_gradients, fresh);
    if constexpr (Config::kKeysResident) {
      finish_gemms<1>(value_sum);
      inputs_.release_value();
    }
    finish_gemms<0>(score_sum);
    inputs_.release_step();
  }

  FLASH_DEVICE const auto& statistics() const {
    if constexpr (Config::kKeysResident) {
      return inputs_.statistics();
    } else {
      return rows_;
    }
  }

  // A pass over queries comes first, and computes delta for the others on the way. Returns whether
  // any of the warp's LSEs is extreme.
  FLASH_DEVICE bool prepare_row_statistics() {
    const Problem& problem = params_.problem;
    const HeadTensor& out = params_.out.tensor;
    const auto [tile, head] = inputs_.work();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row_in_tile = 16 * warp_ + lane_row() + 8 * half, row = tile.row + row_in_tile;
      const bool exists = row < tile.row_length;
      const int64_t index = problem.statistic_index(tile.batch, head, tile.row_start + row);
      const float lse = exists ? params_.lse[index] : 0.f;
      rows_.residue.values[half] = exists ? params_.residues[index] : 0.f;
      const float dlse = exists && params_.dlse ? params_.dlse[index] : 0.f;
      const Element* const outputs = static_cast<const Element*>(out.data) +
                                     out.offset(tile.batch, tile.row_start + row, head);
      uint4 chunks[Config::kValueDim / 32];
#pragma unroll
      for (int i = 0; i < Config::kValueDim / 32; ++i) {
        const int channel = 32 * i + 4 * lane_column();
        const bool stored = exists && channel < problem.value_dim;
        chunks[i] = stored ? *reinterpret_cast<const uint4*>(outputs + channel) : uint4{};
      }
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < Config::kValueDim / 32; ++i) {
        const auto& dout = inputs_.resident_value();
        sum += dot<Element>(chunks[i], dout.chunk(row_in_tile, 32 * i + 4 * lane_column()));
      }
      rows_.row_lse.values[half] = lse;
      rows_.offset.values[half] = exponent_offset(lse);
      rows_.delta.values[half] = delta_of(quad_sum(sum), lse, dlse);
      if (lane_column() == 0 && row < tile.row_capacity) {
        params_.delta[index] = tile.poisoned ? CUDART_NAN_F : rows_.delta.values[half];
      }
    }
    return rows_.any_extreme();
  }

  FLASH_DEVICE auto& staging() {
    if constexpr (Config::kTiling.staged_output) {
      return shared_.output[warp_];
    } else {
      return shared_.output;
    }
  }

  const BackwardParams& params_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const PingPong<Config> ping_pong_;
  BackwardInputs<Config> inputs_;
  RowStatistics rows_;
};

}  // namespace flash::sm90
