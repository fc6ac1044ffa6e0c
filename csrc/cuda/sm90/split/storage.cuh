// The split forward's shared memory.
//
// Barriers:
//
//   pipeline  holds                       filled by     released by
//   leg       the next Leg                scheduler     each copier, to ask for another
//   queries   one warpgroup's rows of Q   query copier  a consumer warp, after the leg's last S
//   keys      K(j) and its Step           key copier    a consumer warp, after S(j)
//   options   key bias and dropout keys   query copier  a consumer warp, after softmax j
//   values    V(j)                        value copier  a consumer warp, after P(j) V(j)
#pragma once

#include "cuda/common/guessed_lengths.h"
#include "cuda/sm90/forward/storage.cuh"
#include "cuda/sm90/split/legs.cuh"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

// Between a copier and the warps that widen what it brings. See fp8/widening.cuh.
template <int kStages>
struct Landing {
  Pipeline<kStages> pipeline;  // released as the widened block is
  bool is_last[kStages];       // and so holds no block

  FLASH_DEVICE void init() {
    pipeline.init(1, 1);
    for (bool& flag : is_last) flag = false;
  }
};

inline constexpr int kWideningWarps = 2;  // for K, and as many for V

template <class Config>
struct SplitStorage {
  using QueryTile = typename ForwardStorage<Config>::QueryTile;
  using KeyTile = typename ForwardStorage<Config>::KeyTile;
  using ValueTile = typename ForwardStorage<Config>::ValueTile;

  QueryTile q[Config::kConsumers][Config::kResidentStages];
  KeyTile k[Config::kStages];
  ValueTile v[Config::kStages];
  OptionalValues<Config> options;
  Optional<Config::kGeneral, ColumnValues<float, Config::kColumns>[Config::kStages]> key_bias;
  Step steps[Config::kStages];
  // The query copier asks for a leg only once it has a buffer for the one before the last. That
  // bounds how far the scheduler runs ahead of the epilogue.
  Board<PlannedLeg<Config>, 8> work;
  GuessedLengths lengths;
  int discarded[Config::kTiling.threads() / 32];

  Pipeline<1> leg_pipeline;
  Pipeline<Config::kResidentStages> query_pipelines[Config::kConsumers];
  Pipeline<Config::kStages> key_pipeline, option_pipeline, value_pipeline;
  Optional<Config::kWidens, Landing<Config::kStages>[2]> landings;  // of K and V

  FLASH_DEVICE void init_barriers() {
    constexpr int kFillingWarps = Config::kWidens ? kWideningWarps : 1;
    leg_pipeline.init(1, kProducerWarps - 1);
    for (auto& pipeline : query_pipelines) pipeline.init(1, 4);
    key_pipeline.init(kFillingWarps, Config::kConsumerWarps);
    option_pipeline.init(1, Config::kConsumerWarps);
    value_pipeline.init(kFillingWarps, Config::kConsumerWarps);
    if constexpr (Config::kWidens) {
      for (auto& landing : landings) landing.init();
    }
  }

  FLASH_DEVICE void post(const Leg&) { arrive_as_warp(leg_pipeline.full({})); }
};

}  // namespace flash::sm90
