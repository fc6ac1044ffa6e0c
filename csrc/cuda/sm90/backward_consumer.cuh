// A consumer that computes everything for 64 resident rows of its own.
#pragma once

#include "cuda/sm90/backward_shared.cuh"
#include "cuda/softmax.cuh"
#include "cuda/store_gradient.cuh"

namespace flash::sm90 {

template <class V>
class BackwardConsumer {
  using Element = typename V::Element;
  using Does = Computes<V>;
  using Scores = Fragment<V::kColumns>;
  using ScoreSum = Fragment<V::kHeadDim>;
  using ValueSum = Fragment<V::kValueDim>;

 public:
  FLASH_DEVICE BackwardConsumer(const BackwardParams& params, BackwardShared<V>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turns_(warp / 4), dq_(shared, warp) {}

  FLASH_DEVICE void run() {
    ScoreSum score_sum;
    ValueSum value_sum;
    score_sum.clear();
    value_sum.clear();
    for (unsigned serial = 0;; ++serial) {
      shared_.score_ring.await_full(at_);
      if (shared_.steps[at_.stage].read().has(Step::kStop)) break;
      const Work& work = shared_.work[serial];
      shared_.resident_ring.await_full(resident_at_);
      if constexpr (!V::kKeysResident) prepare_row_statistics(work);

      for (bool fresh = true;; fresh = false) {
        Scores weights, gradients;  // S and then P; dP and then dS
        const Step step = shared_.steps[at_.stage].read();
        const int first_streamed = work.tile.column_start + step.column;
        differentiate(weights, gradients, work.tile, step);
        accumulate(score_sum, value_sum, weights, gradients, first_streamed, step, fresh);
        at_.advance();
        if (step.has(Step::kEndsTile)) break;
        shared_.score_ring.await_full(at_);
      }
      resident_at_.advance();
      store_gradients(score_sum, value_sum, work);
    }
    ptx::wait_for_bulk_reads();
    turns_.end();
  }

 private:
  FLASH_DEVICE void start_scores(Scores& weights, Scores& gradients) {
    const int first_row = warp_ / 4 * kWarpgroupRows;
    turns_.take();
    start_product<Element, V::kHeadDim>(weights,
                                        shared_.resident_score[resident_at_.stage].rows(first_row),
                                        shared_.streamed_score[at_.stage].rows());
    shared_.value_ring.await_full(at_);
    start_product<Element, V::kValueDim>(gradients,
                                         shared_.resident_value[resident_at_.stage].rows(first_row),
                                         shared_.streamed_value[at_.stage].rows());
    turns_.pass();
  }

  // Computes S and dP, and turns them into P and dS.
  FLASH_DEVICE void differentiate(Scores& weights, Scores& gradients, const Tile& tile, Step step) {
    const Problem& problem = params_.problem;
    const BlockOf<V> block(problem, tile, step.head, 16 * warp_, step.column);
    const auto drop = [&](Scores& values) {
      apply_dropout<V>(values, block, params_, shared_, at_.stage);
    };
    const auto finish_value_product = [&] {
      finish_products<0>(gradients);
      if constexpr (!Does::kValueGradient) shared_.value_ring.release(at_);
      if constexpr (!Does::kStreamedGradient) release_resident(step);
      drop(gradients);
      const float keep_scale = V::kGeneral ? problem.keep_scale : 1.f;
      gradients.each([&](float& dp, Slot at) { dp = fmaf(dp, keep_scale, -delta()[at]); });
    };

    const bool lane_is_extreme = has_extreme(lse());
    Scores offsets;  // only a row's worth is used
    if constexpr (kReadsStatisticsEarly<V>) offsets.each([&](float& x, Slot at) { x = lse()[at]; });
    start_scores(weights, gradients);
    const bool extreme = __any_sync(kAllLanes, lane_is_extreme);

    // The plain variant takes its exponentials under the second product. The general one waits,
    // so that it can fold the cap's derivative into dP rather than hold it in registers.
    finish_products<1>(weights);
    if constexpr (V::kGeneral) finish_value_product();
    const bool wants_logit_gradient = Does::kBiasGradient && params_.dbias.data;
    prepare_scores<V>(weights, block, params_, shared_, at_.stage, step, 16 * warp_,
                      [&](Slot at, float t) {
                        if (!wants_logit_gradient) gradients[at] *= fmaf(-t, t, 1.f);
                      });
    const auto offset = [&](Slot at) {
      return exponent_offset(kReadsStatisticsEarly<V> ? offsets[at] : lse()[at]);
    };
    recompute_softmax(weights, remaining_scale<V>(problem), lse(), offset, extreme);
    ptx::pin(weights.values);
    if constexpr (!V::kGeneral) finish_value_product();

    gradients.each([&](float& gradient, Slot at) { gradient *= weights[at]; });
    if (wants_logit_gradient) block.add_to_bias_gradient(params_.dbias, gradients);
    if constexpr (Does::kValueGradient) drop(weights);
  }

  FLASH_DEVICE void accumulate(ScoreSum& score_sum, ValueSum& value_sum, const Scores& weights,
                               const Scores& gradients, int first_streamed, Step step, bool fresh) {
    PackedFragment<V::kColumns> packed_weights;
    if constexpr (Does::kValueGradient) packed_weights = weights.template pack<Element>();
    auto packed_gradients = gradients.template pack<Element>();
    ptx::pin(packed_gradients.words);
    if constexpr (Does::kStreamedGradient) dq_.share(packed_gradients);

    if constexpr (Does::kValueGradient) {
      start_accumulating<Element>(value_sum, packed_weights,
                                  shared_.streamed_value[at_.stage].columns(), fresh);
    }
    typename decltype(dq_)::Sum piece;
    if constexpr (Does::kStreamedGradient) {
      dq_.start(piece, shared_.resident_score[resident_at_.stage]);
    }
    start_accumulating<Element>(score_sum, packed_gradients,
                                shared_.streamed_score[at_.stage].columns(), fresh);

    if constexpr (Does::kValueGradient) {
      finish_products<1 + Does::kStreamedGradient>(value_sum);
      shared_.value_ring.release(at_);
    }
    if constexpr (Does::kStreamedGradient) {
      dq_.await_writer();
      finish_products<1>(piece);
      release_resident(step);
      dq_.stage(piece, first_streamed);
    }
    finish_products<0>(score_sum);
    shared_.score_ring.release(at_);
  }

  FLASH_DEVICE void release_resident(Step step) {
    if (step.has(Step::kEndsTile)) shared_.resident_ring.release(resident_at_);
  }

  // The queries' statistics: staged with each block if they are columns, else held in registers.
  FLASH_DEVICE const auto& lse() const {
    if constexpr (V::kKeysResident) {
      return shared_.lse[at_.stage];
    } else {
      return row_lse_;
    }
  }

  FLASH_DEVICE const auto& delta() const {
    if constexpr (V::kKeysResident) {
      return shared_.delta[at_.stage];
    } else {
      return row_delta_;
    }
  }

  // A pass over queries comes first, and computes delta for the others on the way.
  FLASH_DEVICE void prepare_row_statistics(const Work& work) {
    const Problem& problem = params_.problem;
    const HeadTensor& out = params_.out.tensor;
    const auto [tile, head] = work;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row_in_tile = 16 * warp_ + lane_row() + 8 * half, row = tile.row + row_in_tile;
      const bool exists = row < tile.row_length;
      const int64_t index = problem.statistic_index(tile.batch, head, tile.row_start + row);
      const float lse = exists ? params_.lse[index] : 0.f;
      const float dlse = exists && params_.dlse ? params_.dlse[index] : 0.f;
      const Element* const outputs = static_cast<const Element*>(out.data) +
                                     out.offset(tile.batch, tile.row_start + row, head);
      uint4 chunks[V::kValueDim / 32];
#pragma unroll
      for (int i = 0; i < V::kValueDim / 32; ++i) {
        const int channel = 32 * i + 4 * lane_column();
        const bool stored = exists && channel < problem.value_dim;
        chunks[i] = stored ? *reinterpret_cast<const uint4*>(outputs + channel) : uint4{};
      }
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < V::kValueDim / 32; ++i) {
        const auto& dout = shared_.resident_value[resident_at_.stage];
        sum += dot<Element>(chunks[i], dout.chunk(row_in_tile, 32 * i + 4 * lane_column()));
      }
      row_lse_.values[half] = lse;
      row_delta_.values[half] = delta_of(quad_sum(sum), lse, dlse);
      if (lane_column() == 0 && row < tile.row_capacity) {
        params_.delta[index] = tile.poisoned ? CUDART_NAN_F : row_delta_.values[half];
      }
    }
    __syncwarp();
  }

  FLASH_DEVICE void store_gradients(ScoreSum& score_sum, ValueSum& value_sum, const Work& work) {
    const Problem& problem = params_.problem;
    ptx::wait_for_bulk_reads();
    __syncwarp();
    store<Does::kValueGradient ? V::kValueDim : 0>(
        score_sum, problem.scale, params_.resident_gradient[0], problem.head_dim, work);
    if constexpr (Does::kValueGradient) {
      store<0>(value_sum, problem.keep_scale, params_.resident_gradient[1], problem.value_dim,
               work);
    }
  }

  // By TMA if there is a staging buffer with room from kStagingColumn on.
  template <int kStagingColumn, int kChannels>
  FLASH_DEVICE void store(Fragment<kChannels>& sum, float factor, const GradientMap& to,
                          int channels, const Work& work) {
    const Problem& problem = params_.problem;
    const auto [tile, unit] = work;
    const int row = tile.row + 16 * warp_, rows = tile.row_capacity - row;
    if (tile.poisoned) factor = CUDART_NAN_F;
    sum.each([&](float& value, Slot) { value *= factor; });

    if (V::kKeysResident && to.partial_sums) {
      store_partial_sums(sum, to.partial_sums, problem, params_.schedule, tile, unit, row, rows,
                         channels);
    } else if constexpr (V::kTiling.staged_output) {
      auto& staging = reinterpret_cast<WarpTile<kChannels>&>(
          shared_.output[warp_][kStagingColumn / kPanelColumns]);
      send_rows<Element>(sum, staging, to.rounded, stored_rows(tile, unit, 16 * warp_));
    } else if constexpr (Does::kStreamedGradient &&
                         kStagingColumn + kChannels <= decltype(dq_)::kLendableColumns) {
      dq_.await_writer();
      send_rows<Element>(sum, dq_.template lend_staging<kChannels>(kStagingColumn), to.rounded,
                         stored_rows(tile, unit, 16 * warp_));
    } else if (const HeadTensor& tensor = to.rounded.tensor; tensor.data) {
      Element* const first = static_cast<Element*>(tensor.data) +
                             tensor.offset(tile.batch, tile.row_start + row, unit);
      store_rows(sum, first, tensor.row_stride, rows, channels);
    }
  }

  const BackwardParams& params_;
  BackwardShared<V>& shared_;
  const int warp_;
  const Turns<V> turns_;
  Cursor<V::kStages> at_;
  Cursor<V::kResidentStages> resident_at_;
  QueryGradient<V, BackwardShared<V>> dq_;

  RowValues<float> row_lse_, row_delta_;
};

}  // namespace flash::sm90
