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
#include "cuda/sm90/forward/kernel.cuh"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

// What the consumers take for a tile: a piece, or up to longest_leg() keys of one.
struct Leg : Piece {
  bool resumes;  // an earlier leg has left its sums
  bool pauses;   // a later one follows
};

// With all that its copiers would otherwise have to work out.
template <class Config>
struct PlannedLeg : Leg {
  bool read_once;  // its keys will not be wanted again while they could still be in L2
  int kv_head;
  uint32_t idle_warps;  // as flags of a Step
  Interval seen;        // keys that may be read
  Interval boxed;       // blocks that can come by TMA
  Interval fast;        // blocks that the fast loop takes
  TileBlocks<0, Config::kColumns, Config::kSegments, Config::kCells> classifier;
};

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
  FLASH_DEVICE void post(const Leg&) { arrive_as_warp(leg_pipeline.full({})); }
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
};

}  // namespace flash::sm90
