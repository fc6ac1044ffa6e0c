// The mainloop for dK and dV of large heads, which do not fit in one warpgroup's registers
// together. Two consumers hold the same 64 keys and take two GEMMs each, so that none is taken
// twice:
//
//   the first    S, then P, which it relays to the second     dV += P * dO
//   the second   dP, then dS = P * (dP - delta)               dK += dS * Q
#pragma once

#include "cuda/sm90/backward/differentiation.cuh"
#include "cuda/sm90/backward/epilogue.cuh"

namespace flash::sm90 {

template <class Config>
class PairedConsumer {
  static_assert(Config::kPass == Pass::kKeyValueGradients && Config::kConsumers == 2);
  static_assert(!SoleOption<Config>::kExists);
  using Element = typename Config::Operand;
  using Scores = Fragment<Config::kColumns>;

 public:
  FLASH_DEVICE PairedConsumer(const BackwardParams& params, BackwardStorage<Config>& shared,
                              int warp)
      : params_(params),
        shared_(shared),
        is_first_(warp < 4),
        warp_(warp % 4),
        inputs_(shared, 0) {}

  FLASH_DEVICE void run() {
    const Problem& problem = params_.problem;
    if (is_first_) {
      sum_tiles<Config::kValueDim>(params_.resident_gradient[1], problem.keep_scale,
                                   problem.value_dim,
                                   [&](auto&... arguments) { add_value_gradient(arguments...); });
    } else {
      sum_tiles<Config::kHeadDim>(params_.resident_gradient[0], problem.scale, problem.head_dim,
                                  [&](auto&... arguments) { add_key_gradient(arguments...); });
    }
  }

 private:
  template <int kChannels, class AddStep>
  FLASH_DEVICE void sum_tiles(const GradientMap& to, float factor, int channels, AddStep add_step) {
    Fragment<kChannels> sum;
    sum.clear();
    while (inputs_.await_tile()) {
      for (bool fresh = true;; fresh = false) {
        const Step step = inputs_.step();
        add_step(sum, step, fresh);
        if (step.has(Step::kEndsTile)) break;
        inputs_.await_step();
      }
      store_resident_gradient<Config, 0>(sum, factor, to, channels, params_, inputs_, 16 * warp_,
                                         shared_.output);
      __syncwarp();
    }
  }

  FLASH_DEVICE void add_value_gradient(Fragment<Config::kValueDim>& sum, const Step& step,
                                       bool fresh) {
    const Differentiation<Config> differentiation(params_, shared_, inputs_, step, 16 * warp_);
    Scores weights;
    inputs_.start_scores(weights);
    inputs_.await_value();
    finish_gemms<0>(weights);
    if (step.has(Step::kEndsTile)) inputs_.release_resident();

    Scores relayed;  // the cap's derivative, and then that times P
    relayed.each([](float& x, Slot) { x = 1.f; });
    differentiation.template weigh<Scores::kSize>(
        weights, inputs_.statistics(), [&](Slot at, float slope) { relayed[at] = slope; });
    relayed.each([&](float& x, Slot at) { x = Config::kGeneral ? x * weights[at] : weights[at]; });

    // Under the GEMM, unless the options need the registers.
    if constexpr (Config::kGeneral) shared_.relays[warp_].send(relayed, relay_at_);
    differentiation.drop(weights);
    auto packed = weights.template pack<Element>();
    inputs_.start_value_sum(sum, packed, fresh);
    if constexpr (!Config::kGeneral) shared_.relays[warp_].send(relayed, relay_at_);
    inputs_.release_step();
    finish_gemms<0>(sum);
    inputs_.release_value();
  }

  FLASH_DEVICE void add_key_gradient(Fragment<Config::kHeadDim>& sum, const Step& step,
                                     bool fresh) {
    const Differentiation<Config> differentiation(params_, shared_, inputs_, step, 16 * warp_);
    Scores gradients;
    inputs_.await_value();
    inputs_.start_weight_gradients(gradients);
    finish_gemms<0>(gradients);
    inputs_.release_value();
    if (step.has(Step::kEndsTile)) inputs_.release_resident();

    differentiation.subtract_delta(gradients, inputs_.statistics());
    differentiation.multiply(gradients, shared_.relays[warp_].receive(relay_at_));
    auto packed = gradients.template pack<Element>();
    inputs_.start_score_sum(sum, packed, fresh);
    finish_gemms<0>(sum);
    inputs_.release_step();
  }

  const BackwardParams& params_;
  BackwardStorage<Config>& shared_;
  const bool is_first_;
  const int warp_;  // within its consumer
  BackwardInputs<Config> inputs_;
  PipelineState<1> relay_at_;
};

}  // namespace flash::sm90
