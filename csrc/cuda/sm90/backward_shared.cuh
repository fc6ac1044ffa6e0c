// What the roles of a backward pass share.
//
//   ring      the producer fills it with                a consumer warp releases it after
//   resident  the tile's rows of both tensors           the last product that reads them
//   score     Q or K, its Step, options, lse and delta  the step's last use of any of these
//   value     dO or V                                   dP, or dV if there is one
#pragma once

#include "cuda/sm90/query_gradient.cuh"
#include "cuda/sm90/relay.cuh"
#include "cuda/sm90/score_options.cuh"

namespace flash::sm90 {

template <class V>
struct Computes {
  static constexpr bool kValueGradient = V::kKeysResident;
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
  using Statistic = ColumnValues<float, V::kColumns>;
  static constexpr int kOutputPanels =
      ResidentScore::kPanels + (Does::kValueGradient ? ResidentValue::kPanels : 0);

  ResidentScore resident_score[V::kResidentStages];
  StreamedScore streamed_score[V::kStages];
  StreamedValue streamed_value[V::kStages];
  ResidentValue resident_value[V::kResidentStages];
  [[no_unique_address]] Optional<Does::kStreamedGradient, QueryGradientBuffers<V>> dq;
  [[no_unique_address]] Optional<V::kTiling.staged_output,
                                 WarpTile<kPanelColumns>[V::kConsumerWarps][kOutputPanels]> output;
  [[no_unique_address]] OptionalBias<V> bias;
  [[no_unique_address]] Optional<V::kTiling.paired, Relay<V::kColumns>[4]> relays;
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
    if constexpr (V::kTiling.paired) {
      for (auto& relay : relays) relay.init();
    }
  }
};

// Narrow products use all of shared memory's bandwidth, and a load that comes after them waits
// until they end. So where registers allow, the LSE and delta are read first.
template <class V>
inline constexpr bool kReadsStatisticsEarly = V::kKeysResident && !V::kGeneral && V::kColumns <= 64;

}  // namespace flash::sm90
