// What the roles of a backward pass share.
//
//   ring      holds                                    a consumer warp releases it after
//   resident  the tile's rows of both tensors          the last product that reads them
//   score     Q or K, its Step, options and statistics the step's last use of any of these
//   value     dO or V                                  dP, or dV if there is one
//
// The loader fills all three. `posted` tells the clerk that a step is in its slot, which is full
// once the clerk has added the small values.
#pragma once

#include "cuda/sm90/query_gradient.cuh"
#include "cuda/sm90/relay.cuh"
#include "cuda/sm90/score_options.cuh"
#include "cuda/sm90/statistics.cuh"

namespace flash::sm90 {

template <class V>
struct Computes {
  static constexpr bool kStreamedGradient = V::kPass == Pass::kAllGradients;
  static constexpr bool kBiasGradient = V::kGeneral && !kStreamedGradient;
};

template <class V>
struct BackwardShared {
  using Does = Computes<V>;
  using ResidentScore = SharedTile<V::kRows, V::kHeadDim>;
  using ResidentValue = SharedTile<V::kRows, V::kValueDim>;
  using StreamedScore = SharedTile<V::kColumns, V::kHeadDim>;
  using StreamedValue = SharedTile<V::kColumns, V::kValueDim>;
  static constexpr int kOutputPanels =
      ResidentScore::kPanels + (V::kKeysResident ? ResidentValue::kPanels : 0);
  static constexpr bool kHasClerk = V::kKeysResident || V::kGeneral;

  ResidentScore resident_score[V::kResidentStages];
  StreamedScore streamed_score[V::kStages];
  StreamedValue streamed_value[V::kValueStages];
  ResidentValue resident_value[V::kResidentStages];
  Optional<Does::kStreamedGradient, QueryGradientBuffers<V>> dq;
  Optional<V::kTiling.staged_output, WarpTile<kPanelColumns>[V::kConsumerWarps][kOutputPanels]>
      output;
  OptionalBias<V> bias;
  Optional<V::kTiling.paired, Relay<V::kColumns>[4]> relays;
  Optional<V::kKeysResident, ColumnStatistics<V>[V::kStages]> statistics;
  OptionalValues<V> options;
  Step steps[V::kStages];
  WorkBoard work;

  Ring<V::kResidentStages> resident_ring;
  Ring<V::kStages> score_ring;
  Ring<V::kValueStages> value_ring;
  ptx::Barrier posted[V::kStages];
  Ring<1> staged[V::kConsumers];  // see query_gradient.cuh

  FLASH_DEVICE void init_barriers() {
    constexpr int kWriters = Does::kStreamedGradient ? V::kConsumers : 0;
    resident_ring.init(1, V::kConsumerWarps);
    score_ring.init(1 + kHasClerk, V::kConsumerWarps + kWriters);
    value_ring.init(1, V::kConsumerWarps);
    for (auto& barrier : posted) barrier.init(1);
    if constexpr (kWriters > 0) {
      for (auto& ring : staged) ring.init(4, 1);
    }
    if constexpr (V::kTiling.paired) {
      for (auto& relay : relays) relay.init();
    }
  }
};

}  // namespace flash::sm90
