// The mainloop for heads above 256. One gradient of 64 rows fills half of the registers, so dQ, dK
// and dV take a pass each, and the two consumers sum half of its channels each.
//
//   the first    S, then P, and dS = P * (dP - delta)    answers with dS, rounded    its sums
//   the second   dP - delta, which it relays             begins the next step's dP   its sums
//
// There is no room for a second block, so the next S must wait for these sums to free this one. The
// early part of dP keeps the tensor cores busy meanwhile.
//
// The pass for dV has no dP, and its answer is P.
#pragma once

#include "cuda/sm90/backward/differentiation.cuh"
#include "cuda/sm90/backward/epilogue.cuh"
#include "cuda/sm90/backward/quarters.cuh"

namespace flash::sm90 {

template <class Config>
class WideConsumer {
  static_assert(Config::kConsumers == 2 && !SoleOption<Config>::kExists);
  using Storage = BackwardStorage<Config>;
  using Scores = Fragment<Config::kColumns>;
  using Sums = typename QuarterGemms<Config>::Sums;
  static constexpr int kEarlyQuarters = 2;  // of dP

 public:
  FLASH_DEVICE WideConsumer(const BackwardParams& params, Storage& shared, int warp)
      : params_(params),
        shared_(shared),
        is_first_(warp < 4),
        warp_(warp % 4),
        inputs_(shared, 0),
        gemms_(shared) {}

  FLASH_DEVICE void run() {
    if (is_first_) {
      sum_tiles<0>();
    } else {
      sum_tiles<1>();
    }
  }

 private:
  template <int kConsumer>
  FLASH_DEVICE void sum_tiles() {
    Sums sums;
    for (auto& sum : sums) sum.clear();
    while (inputs_.await_tile()) {
      if constexpr (kConsumer < Storage::kResidentTensors) begin_tile(kConsumer);
      if constexpr (kConsumer == 0) {
        lead(sums);
      } else {
        follow(sums);
      }
      store(sums, kConsumer);
    }
  }

  FLASH_DEVICE void begin_tile(int tensor) {
    const auto [tile, unit] = inputs_.work();
    const int head = inputs_.step().head;
    gemms_.load_resident(params_.resident[tensor].tensor, channels_of(tensor), tile,
                         Config::kKeysResident ? head / params_.problem.group() : head, 16 * warp_);
    if constexpr (!Config::kKeysResident) rows_.load(params_, tile, head, 16 * warp_);
  }

  FLASH_DEVICE void lead(Sums& sums) {
    bool extreme = !Config::kKeysResident && rows_.any_extreme();
    for (bool fresh = true;; fresh = false) {
      Step step = inputs_.step();
      if constexpr (Config::kKeysResident) extreme = uniform(shared_.is_extreme[inputs_.stage()]);
      if (extreme) step.flags |= Step::kExtreme;
      Scores weights;  // S, then P, and then dS
      gemms_.template multiply<0>(weights);
      if (step.has(Step::kEndsTile)) inputs_.release_resident();
      Differentiation<Config>(params_, shared_, inputs_, step, 16 * warp_)
          .template weigh<Scores::kSize>(weights, statistics(), [](Slot, float) {});

      relay().await_question(relay_at_);
      if constexpr (Storage::kTakesWeightGradients) relay().multiply(weights);
      auto packed = weights.template pack<typename Config::Operand>();
      relay().answer(packed, relay_at_);
      gemms_.accumulate(sums, packed, 0, fresh);
      inputs_.release_step();
      if (step.has(Step::kEndsTile)) break;
      inputs_.await_step();
    }
  }

  FLASH_DEVICE void follow(Sums& sums) {
    Scores gradients;
    const auto begin_gradients = [&] {
      if constexpr (Storage::kTakesWeightGradients) {
        gemms_.template multiply<1, 0, kEarlyQuarters>(gradients);
      }
    };
    begin_gradients();
    for (bool fresh = true;; fresh = false) {
      const Step step = inputs_.step();
      if constexpr (Storage::kTakesWeightGradients) {
        gemms_.template multiply<1, kEarlyQuarters>(gradients);
        Differentiation<Config>(params_, shared_, inputs_, step, 16 * warp_)
            .subtract_delta(gradients, statistics());
        relay().send(gradients, relay_at_);
      } else {
        relay().ask(relay_at_);
      }
      inputs_.release_step();
      if (step.has(Step::kEndsTile)) inputs_.release_resident();
      if (!step.has(Step::kEndsTile)) begin_gradients();

      auto packed = relay().await_answer(relay_at_);
      gemms_.accumulate(sums, packed, 1, fresh);
      if (step.has(Step::kEndsTile)) break;
      inputs_.await_step();
    }
  }

  FLASH_DEVICE void store(Sums& sums, int consumer) {
    constexpr int kTensor = Storage::kSummedTensor;
    const float factor = kTensor == 0 ? params_.problem.scale : 1.f;
#pragma unroll
    for (int i = 0; i < kQuarters / 2; ++i) {
      store_resident_gradient<Config, 0>(
          sums[i], factor, params_.resident_gradient[kTensor], channels_of(kTensor), params_,
          inputs_, 16 * warp_, shared_.output, gemms_.quarter_of(consumer, i) * kQuarterChannels);
    }
    __syncwarp();
  }

  FLASH_DEVICE int channels_of(int tensor) const {
    return tensor == 0 ? params_.problem.head_dim : params_.problem.value_dim;
  }

  FLASH_DEVICE auto& relay() { return shared_.relays[warp_]; }

  FLASH_DEVICE const auto& statistics() const {
    if constexpr (Config::kKeysResident) {
      return inputs_.statistics();
    } else {
      return rows_;
    }
  }

  const BackwardParams& params_;
  Storage& shared_;
  const bool is_first_;
  const int warp_;  // within its consumer
  BackwardInputs<Config> inputs_;
  QuarterGemms<Config> gemms_;
  RowStatistics rows_;
  PipelineState<1> relay_at_;
};

}  // namespace flash::sm90
