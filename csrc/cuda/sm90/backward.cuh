// The backward passes. Each consumer warpgroup holds 64 rows of two tensors and streams two more.
//
// Passes over keys and over queries mirror each other, so they share this code. The "score"
// tensors are Q and K, whose product is S. The "value" tensors are dO and V, whose product is dP.
//
//   P = exp(S - lse)             resident score gradient (dK or dQ) += dS * streamed score tensor
//   dS = P * (dP - delta)        dV += P * dO
//
// With keys resident, S comes out transposed, which leaves P and dS in registers as left operands.
//
//   ring      the producer fills it with                a consumer warp releases it after
//   resident  the tile's rows of both tensors           the last product that reads them
//   score     Q or K, its Step, options, lse and delta  the step's last use of any of these
//   value     dO or V                                   dP, or dV if there is one
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/query_gradient.cuh"
#include "cuda/sm90/score_options.cuh"
#include "cuda/softmax.cuh"
#include "cuda/store_gradient.cuh"

namespace flash::sm90 {

template <class V>
struct Computes {
  static constexpr bool kScoreGradient = V::kPass != Pass::kValueGradient;
  static constexpr bool kValueGradient = V::kKeysResident && V::kPass != Pass::kKeyGradient;
  static constexpr bool kStreamedGradient = V::kPass == Pass::kAllGradients;
  static constexpr bool kBiasGradient = V::kGeneral && kScoreGradient && !kStreamedGradient;
};

template <class V>
struct BackwardShared {
  using Does = Computes<V>;
  using ResidentScore = SharedTile<V::kRows, V::kHeadDim>;
  using ResidentValue = SharedTile<V::kRows, V::kValueDim>;
  using StreamedScore = SharedTile<V::kColumns, V::kHeadDim>;
  using StreamedValue = SharedTile<V::kColumns, V::kValueDim>;
  using Statistic = ColumnValues<float, V::kColumns>;
  static constexpr int kOutputPanels =
      ResidentScore::kPanels + (Does::kValueGradient ? ResidentValue::kPanels : 0);

  ResidentScore resident_score[V::kResidentStages];
  StreamedScore streamed_score[V::kStages];
  StreamedValue streamed_value[V::kStages];
  [[no_unique_address]] Optional<Does::kScoreGradient, ResidentValue[V::kResidentStages]>
      resident_value;
  [[no_unique_address]] Optional<Does::kStreamedGradient, QueryGradientBuffers<V>> dq;
  [[no_unique_address]] Optional<V::kTiling.staged_output,
                                 WarpTile<kPanelColumns>[V::kConsumerWarps][kOutputPanels]> output;
  [[no_unique_address]] OptionalBias<V> bias;
  OptionalValues<V> options;
  Optional<V::kKeysResident, Statistic[V::kStages]> lse, delta;
  Step steps[V::kStages];
  WorkBoard work;

  Ring<V::kResidentStages> resident_ring;
  Ring<V::kStages> score_ring, value_ring;
  QueryGradientBarriers dq_barriers;

  FLASH_DEVICE void init_barriers() {
    resident_ring.init(1, V::kConsumerWarps);
    // Each of the producer's lanes also arrives for its share of lse and delta.
    score_ring.init(V::kKeysResident ? 1 + 32 : 1,
                    V::kConsumerWarps + (Does::kStreamedGradient ? V::kConsumers : 0));
    value_ring.init(1, V::kConsumerWarps);
    if constexpr (Does::kStreamedGradient) dq_barriers.init();
  }
};

template <class V>
class BackwardProducer {
  using Shared = BackwardShared<V>;
  using Does = Computes<V>;

 public:
  FLASH_DEVICE BackwardProducer(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  FLASH_DEVICE void run() {
    while (walker_.next_tile()) {
      prefetch_resident();
      walker_.for_each_step([&](Step step, bool is_first) {
        load_streamed(step);
        if (is_first) load_resident();
      });
    }
    shared_.score_ring.await_empty(at_);
    post({Step::kStop}, 0, [](ptx::Barrier&) {});
  }

  // The warpgroup's other three warps.
  static FLASH_DEVICE void assist(const BackwardParams& params, Shared& shared, int assistant) {
    if constexpr (Does::kStreamedGradient) {
      if (assistant < V::kConsumers) write_query_gradients<V>(params, shared, assistant);
    }
  }

 private:
  template <class StartCopies>
  FLASH_DEVICE void post(Step step, uint32_t bytes, StartCopies start_copies) {
    if (lane() == 0) shared_.steps[at_.stage] = step;
    if constexpr (V::kKeysResident) shared_.score_ring.full(at_).arrive_after_copies();
    shared_.score_ring.fill(at_, bytes, start_copies);
  }

  FLASH_DEVICE void load_streamed(Step step) {
    const HeadRows rows = walker_.streamed_rows(step);
    const auto load_value = [&] {
      shared_.value_ring.await_empty(at_);
      shared_.value_ring.fill(at_, Shared::StreamedValue::kBytes, [&](ptx::Barrier& landed) {
        shared_.streamed_value[at_.stage].load(params_.streamed[1], rows, landed);
      });
    };
    // Whichever buffer comes free first is loaded first.
    if constexpr (Does::kScoreGradient) load_value();
    load_score(step, rows);
    if constexpr (!Does::kScoreGradient) load_value();
    at_.advance();
  }

  FLASH_DEVICE void load_score(Step step, HeadRows rows) {
    const Tile& tile = walker_.work().tile;
    shared_.score_ring.await_empty(at_);
    if constexpr (V::kKeysResident) load_statistics(tile, step);
    if constexpr (V::kGeneral) shared_.options[at_.stage].prepare(params_.problem, tile, step);
    const uint32_t bytes = Shared::StreamedScore::kBytes + staged_bias_bytes<V>(params_);
    post(step, bytes, [&](ptx::Barrier& landed) {
      shared_.streamed_score[at_.stage].load(params_.streamed[0], rows, landed);
      load_bias<V>(params_, shared_, at_.stage, tile, step, landed);
    });
  }

  FLASH_DEVICE void load_statistics(const Tile& tile, Step step) {
    const int64_t first =
        params_.problem.statistic_index(tile.batch, step.head, tile.column_start + step.column);
    for (int i = lane(); i < V::kColumns; i += 32) {
      const bool exists = step.column + i < tile.column_length;
      const int64_t index = exists ? first + i : 0;
      ptx::copy_float(&shared_.lse[at_.stage].values[i], params_.lse + index, exists);
      ptx::copy_float(&shared_.delta[at_.stage].values[i], params_.delta + index, exists);
    }
  }

  FLASH_DEVICE void prefetch_resident() {
    const HeadRows rows = walker_.resident_rows();
    if (!ptx::elect_one()) return;
    Shared::ResidentScore::prefetch(params_.resident[0], rows);
    if constexpr (!V::kKeysResident) Shared::ResidentValue::prefetch(params_.out, rows);
    if constexpr (Does::kScoreGradient) Shared::ResidentValue::prefetch(params_.resident[1], rows);
  }

  FLASH_DEVICE void load_resident() {
    constexpr int kBytes =
        Shared::ResidentScore::kBytes + (Does::kScoreGradient ? Shared::ResidentValue::kBytes : 0);
    const HeadRows rows = walker_.resident_rows();
    shared_.resident_ring.await_empty(resident_at_);
    shared_.resident_ring.fill(resident_at_, kBytes, [&](ptx::Barrier& landed) {
      shared_.resident_score[resident_at_.stage].load(params_.resident[0], rows, landed);
      if constexpr (Does::kScoreGradient) {
        shared_.resident_value[resident_at_.stage].load(params_.resident[1], rows, landed);
      }
    });
    resident_at_.advance();
  }

  const BackwardParams& params_;
  Shared& shared_;
  Walker<V> walker_;
  Cursor<V::kStages> at_;
  Cursor<V::kResidentStages> resident_at_;
};

template <class V>
class BackwardConsumer {
  using Element = typename V::Element;
  using Does = Computes<V>;
  using Scores = Fragment<V::kColumns>;
  using ScoreSum = Fragment<V::kHeadDim>;
  using ValueSum = Fragment<V::kValueDim>;

  // Narrow products use all of shared memory's bandwidth, and a load that comes after them waits
  // until they end. So where registers allow, the LSE is read first.
  static constexpr bool kReadsLseEarly = V::kKeysResident && !V::kGeneral && V::kColumns <= 80;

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
    if constexpr (Does::kScoreGradient) {
      shared_.value_ring.await_full(at_);
      start_product<Element, V::kValueDim>(
          gradients, shared_.resident_value[resident_at_.stage].rows(first_row),
          shared_.streamed_value[at_.stage].rows());
    }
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
      if constexpr (Does::kScoreGradient) finish_products<0>(gradients);
      if constexpr (!Does::kValueGradient) shared_.value_ring.release(at_);
      if constexpr (!Does::kStreamedGradient) release_resident(step);
      if constexpr (Does::kScoreGradient) {
        drop(gradients);
        const float keep_scale = V::kGeneral ? problem.keep_scale : 1.f;
        gradients.each([&](float& dp, Slot at) { dp = fmaf(dp, keep_scale, -delta()[at]); });
      }
    };

    const bool lane_is_extreme = has_extreme_lse();
    Scores offsets;  // only a row's worth is used
    if constexpr (kReadsLseEarly) offsets.each([&](float& x, Slot at) { x = lse()[at]; });
    start_scores(weights, gradients);
    const bool extreme = __any_sync(kAllLanes, lane_is_extreme);

    // The plain variant takes its exponentials under the second product. The general one waits,
    // so that it can fold the cap's derivative into dP rather than hold it in registers.
    finish_products<Does::kScoreGradient ? 1 : 0>(weights);
    if constexpr (V::kGeneral) finish_value_product();
    const bool wants_logit_gradient = Does::kBiasGradient && params_.dbias.data;
    prepare_scores<V>(weights, block, params_, shared_, at_.stage, step, 16 * warp_,
                      [&](Slot at, float t) {
                        if (Does::kScoreGradient && !wants_logit_gradient)
                          gradients[at] *= fmaf(-t, t, 1.f);
                      });
    const auto offset = [&](Slot at) {
      return exponent_offset(kReadsLseEarly ? offsets[at] : lse()[at]);
    };
    recompute_softmax(weights, remaining_scale<V>(problem), lse(), offset, extreme);
    ptx::pin(weights.values);
    if constexpr (!V::kGeneral) finish_value_product();

    if constexpr (Does::kScoreGradient) {
      gradients.each([&](float& gradient, Slot at) { gradient *= weights[at]; });
      if (wants_logit_gradient) block.add_to_bias_gradient(params_.dbias, gradients);
    }
    if constexpr (Does::kValueGradient) drop(weights);
  }

  FLASH_DEVICE void accumulate(ScoreSum& score_sum, ValueSum& value_sum, const Scores& weights,
                               const Scores& gradients, int first_streamed, Step step, bool fresh) {
    PackedFragment<V::kColumns> packed_weights, packed_gradients;
    if constexpr (Does::kValueGradient) packed_weights = weights.template pack<Element>();
    if constexpr (Does::kScoreGradient) {
      packed_gradients = gradients.template pack<Element>();
      ptx::pin(packed_gradients.words);
    } else {
      shared_.score_ring.release(at_);
      shared_.value_ring.await_full(at_);
    }
    if constexpr (Does::kStreamedGradient) dq_.share(packed_gradients);

    if constexpr (Does::kValueGradient) {
      start_accumulating<Element>(value_sum, packed_weights,
                                  shared_.streamed_value[at_.stage].columns(), fresh);
    }
    typename decltype(dq_)::Sum piece;
    if constexpr (Does::kStreamedGradient) {
      dq_.start(piece, shared_.resident_score[resident_at_.stage]);
    }
    if constexpr (Does::kScoreGradient) {
      start_accumulating<Element>(score_sum, packed_gradients,
                                  shared_.streamed_score[at_.stage].columns(), fresh);
    }

    if constexpr (Does::kValueGradient) {
      finish_products<Does::kScoreGradient + Does::kStreamedGradient>(value_sum);
      shared_.value_ring.release(at_);
    }
    if constexpr (Does::kStreamedGradient) {
      dq_.await_writer();
      finish_products<1>(piece);
      release_resident(step);
      dq_.stage(piece, first_streamed);
    }
    if constexpr (Does::kScoreGradient) {
      finish_products<0>(score_sum);
      shared_.score_ring.release(at_);
    }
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

  FLASH_DEVICE bool has_extreme_lse() const {
    bool extreme = false;
    if constexpr (V::kKeysResident) {
#pragma unroll
      for (int first = 0; first < V::kColumns; first += 32) {
        extreme |= is_extreme(lse().values[lesser(first + lane(), V::kColumns - 1)]);
      }
    } else {
      extreme = is_extreme(row_lse_.values[0]) || is_extreme(row_lse_.values[1]);
    }
    return extreme;
  }

  FLASH_DEVICE void store_gradients(ScoreSum& score_sum, ValueSum& value_sum, const Work& work) {
    const Problem& problem = params_.problem;
    ptx::wait_for_bulk_reads();
    __syncwarp();
    if constexpr (Does::kScoreGradient) {
      store<Does::kValueGradient ? V::kValueDim : 0>(
          score_sum, problem.scale, params_.resident_gradient[0], problem.head_dim, work);
    }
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

template <class V>
__global__ void __launch_bounds__(V::kTiling.threads(), 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  run_roles<V, BackwardShared<V>, BackwardProducer, BackwardConsumer>(params);
}

template <class V>
Kernel describe_backward(const char* name) {
  return V::template describe<BackwardShared<V>>(name,
                                                 reinterpret_cast<const void*>(backward_kernel<V>));
}

}  // namespace flash::sm90
