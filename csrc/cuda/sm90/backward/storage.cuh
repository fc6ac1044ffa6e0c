// What the roles of a backward pass share.
//
//   pipeline  holds                                    a consumer warp releases it after
//   resident  the tile's rows of both tensors          the last GEMM that reads them
//   score     Q or K, its Step, options and statistics the step's last use of any of these
//   value     dO or V                                  dP, or dV if there is one
//
// The loader fills all three. `posted` tells the statistics warp that a step is in its stage, which
// is full once that warp has added the small values.
#pragma once

#include "cuda/sm90/backward/query_gradient.cuh"
#include "cuda/sm90/backward/relay.cuh"
#include "cuda/sm90/backward/statistics.cuh"
#include "cuda/sm90/score_options.cuh"

namespace flash::sm90 {

template <class Config>
struct BackwardStorage {
  using Element = typename Config::Operand;
  using ResidentScore = SharedTile<Element, Config::kRows, Config::kHeadDim>;
  using ResidentValue = SharedTile<Element, Config::kRows, Config::kValueDim>;
  using StreamedScore = SharedTile<Element, Config::kColumns, Config::kHeadDim>;
  using StreamedValue = SharedTile<Element, Config::kColumns, Config::kValueDim>;
  static constexpr int kResidentBytes = ResidentScore::kBytes + ResidentValue::kBytes;
  static constexpr int kOutputPanels =
      ResidentScore::kPanels + (Config::kKeysResident ? ResidentValue::kPanels : 0);
  static constexpr bool kHasStatisticsWarp = Config::kKeysResident || Config::kGeneral;

  ResidentScore resident_score[Config::kResidentStages];
  StreamedScore streamed_score[Config::kStages];
  StreamedValue streamed_value[Config::kValueStages];
  ResidentValue resident_value[Config::kResidentStages];
  Optional<Config::kSinglePass, QueryGradientBuffers<Config>> dq;
  Optional<Config::kTiling.staged_output, WarpPanel<Element>[Config::kConsumerWarps][kOutputPanels]>
      output;
  OptionalBias<Config> bias;
  Optional<Config::kTiling.paired, Relay<Config::kColumns>[4]> relays;
  Optional<Config::kKeysResident, ColumnStatistics<Config>[Config::kStages]> statistics;
  OptionalValues<Config> options;
  Step steps[Config::kStages];
  WorkBoard work;
  Optional<Config::kTakesPieces, Board<int, 8>> pieces;  // each one's PieceOfTile::number

  Pipeline<Config::kResidentStages> resident_pipeline;
  Pipeline<Config::kStages> score_pipeline;
  Pipeline<Config::kValueStages> value_pipeline;
  ptx::Barrier posted[Config::kStages];
  Pipeline<1> staged[Config::kConsumers];  // see query_gradient.cuh

  FLASH_DEVICE void init_barriers() {
    constexpr int kWriters = Config::kSinglePass ? Config::kConsumers : 0;
    resident_pipeline.init(1, Config::kConsumerWarps);
    score_pipeline.init(1 + kHasStatisticsWarp, Config::kConsumerWarps + kWriters);
    value_pipeline.init(1, Config::kConsumerWarps);
    for (auto& barrier : posted) barrier.init(1);
    if constexpr (kWriters > 0) {
      for (auto& pipeline : staged) pipeline.init(4, 1);
    }
    if constexpr (Config::kTiling.paired) {
      for (auto& relay : relays) relay.init();
    }
  }
};

}  // namespace flash::sm90
