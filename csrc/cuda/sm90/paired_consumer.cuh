// dK and dV of large heads, which do not fit in one warpgroup's registers together. Two consumers
// hold the same 64 keys and take two products each, so that none is taken twice:
//
//   the first    S, then P, which it relays to the second     dV += P * dO
//   the second   dP, then dS = P * (dP - delta)               dK += dS * Q
#pragma once

#include "cuda/sm90/backward_shared.cuh"
#include "cuda/softmax.cuh"
#include "cuda/store_gradient.cuh"

namespace flash::sm90 {

template <class V>
class PairedConsumer {
  static_assert(V::kPass == Pass::kKeyValueGradients && V::kConsumers == 2);
  using Element = typename V::Element;
  using Scores = Fragment<V::kColumns>;

 public:
  FLASH_DEVICE PairedConsumer(const BackwardParams& params, BackwardShared<V>& shared, int warp)
      : params_(params), shared_(shared), is_first_(warp < 4), warp_(warp % 4) {}

  FLASH_DEVICE void run() {
    const Problem& problem = params_.problem;
    if (is_first_) {
      sum_tiles<V::kValueDim>(params_.resident_gradient[1], problem.keep_scale, problem.value_dim,
                              [&](auto&... arguments) { add_value_gradient(arguments...); });
    } else {
      sum_tiles<V::kHeadDim>(params_.resident_gradient[0], problem.scale, problem.head_dim,
                             [&](auto&... arguments) { add_key_gradient(arguments...); });
    }
  }

 private:
  template <int kChannels, class AddStep>
  FLASH_DEVICE void sum_tiles(const GradientMap& to, float factor, int channels, AddStep add_step) {
    const Problem& problem = params_.problem;
    Fragment<kChannels> sum;
    sum.clear();
    for (unsigned serial = 0;; ++serial) {
      shared_.score_ring.await_full(at_);
      if (shared_.steps[at_.stage].read().has(Step::kStop)) break;
      const Work& work = shared_.work[serial];
      shared_.resident_ring.await_full(resident_at_);

      for (bool fresh = true;; fresh = false) {
        const Step step = shared_.steps[at_.stage].read();
        const BlockOf<V> block(problem, work.tile, step.head, 16 * warp_, step.column);
        add_step(sum, block, step, fresh);
        at_.advance();
        if (step.has(Step::kEndsTile)) break;
        shared_.score_ring.await_full(at_);
      }
      resident_at_.advance();
      const float tile_factor = work.tile.poisoned ? CUDART_NAN_F : factor;
      sum.scale_rows({tile_factor, tile_factor});
      store_gradient<Element>(sum, {to.rounded.tensor, to.partial_sums}, problem, params_.schedule,
                              work, 16 * warp_, 0, channels);
      __syncwarp();
    }
  }

  FLASH_DEVICE void add_value_gradient(Fragment<V::kValueDim>& sum, const BlockOf<V>& block,
                                       Step step, bool fresh) {
    const auto& lse = shared_.lse[at_.stage];
    const bool lane_is_extreme = has_extreme(lse);
    Scores weights, early_lse;
    if constexpr (kReadsStatisticsEarly<V>) early_lse.each([&](float& x, Slot at) { x = lse[at]; });
    start_product<Element, V::kHeadDim>(weights, shared_.resident_score[resident_at_.stage].rows(),
                                        shared_.streamed_score[at_.stage].rows());
    const bool extreme = __any_sync(kAllLanes, lane_is_extreme);
    shared_.value_ring.await_full(at_);
    finish_products<0>(weights);
    release_resident(step);

    Scores relayed;  // the cap's derivative, and then that times P
    relayed.each([](float& x, Slot) { x = 1.f; });
    prepare_scores<V>(weights, block, params_, shared_, at_.stage, step, 16 * warp_,
                      [&](Slot at, float t) {
                        if (!wants_logit_gradient()) relayed[at] = fmaf(-t, t, 1.f);
                      });
    const auto offset = [&](Slot at) {
      return exponent_offset(kReadsStatisticsEarly<V> ? early_lse[at] : lse[at]);
    };
    recompute_softmax(weights, remaining_scale<V>(params_.problem), lse, offset, extreme);
    relayed.each([&](float& x, Slot at) { x = V::kGeneral ? x * weights[at] : weights[at]; });

    // Under the product, unless the options need the registers.
    if constexpr (V::kGeneral) shared_.relays[warp_].send(relayed, relay_at_);
    apply_dropout<V>(weights, block, params_, shared_, at_.stage);
    auto packed = weights.template pack<Element>();
    start_accumulating<Element>(sum, packed, shared_.streamed_value[at_.stage].columns(), fresh);
    if constexpr (!V::kGeneral) shared_.relays[warp_].send(relayed, relay_at_);
    shared_.score_ring.release(at_);
    finish_products<0>(sum);
    shared_.value_ring.release(at_);
  }

  FLASH_DEVICE void add_key_gradient(Fragment<V::kHeadDim>& sum, const BlockOf<V>& block, Step step,
                                     bool fresh) {
    const auto& delta = shared_.delta[at_.stage];
    Scores gradients, early_delta;
    if constexpr (kReadsStatisticsEarly<V>)
      early_delta.each([&](float& x, Slot at) { x = delta[at]; });
    shared_.value_ring.await_full(at_);
    start_product<Element, V::kValueDim>(gradients,
                                         shared_.resident_value[resident_at_.stage].rows(),
                                         shared_.streamed_value[at_.stage].rows());
    finish_products<0>(gradients);
    shared_.value_ring.release(at_);
    release_resident(step);

    apply_dropout<V>(gradients, block, params_, shared_, at_.stage);
    const float keep_scale = V::kGeneral ? params_.problem.keep_scale : 1.f;
    gradients.each([&](float& dp, Slot at) {
      dp = fmaf(dp, keep_scale, -(kReadsStatisticsEarly<V> ? early_delta[at] : delta[at]));
    });
    const Scores relayed = shared_.relays[warp_].receive(relay_at_);
    gradients.each([&](float& gradient, Slot at) { gradient *= relayed[at]; });
    if (wants_logit_gradient()) block.add_to_bias_gradient(params_.dbias, gradients);

    auto packed = gradients.template pack<Element>();
    start_accumulating<Element>(sum, packed, shared_.streamed_score[at_.stage].columns(), fresh);
    finish_products<0>(sum);
    shared_.score_ring.release(at_);
  }

  FLASH_DEVICE bool wants_logit_gradient() const { return V::kGeneral && params_.dbias.data; }

  FLASH_DEVICE void release_resident(Step step) {
    if (step.has(Step::kEndsTile)) shared_.resident_ring.release(resident_at_);
  }

  const BackwardParams& params_;
  BackwardShared<V>& shared_;
  const bool is_first_;
  const int warp_;  // within its consumer
  Cursor<V::kStages> at_;
  Cursor<V::kResidentStages> resident_at_;
  Cursor<1> relay_at_;
};

}  // namespace flash::sm90
