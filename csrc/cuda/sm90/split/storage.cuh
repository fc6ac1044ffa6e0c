// The split forward's shared memory.
//
// Barriers:
//
//   pipeline  holds                       filled by     released by
//   orders    a Step and its keys' pages  walker        each of the other three producer warps
//   queries   one warpgroup's rows of Q   query warp    a consumer warp, after the leg's last S
//   keys      K(j) and its Step           key copier    a consumer warp, after S(j)
//   options   key bias and dropout keys   query warp    a consumer warp, after softmax j
//   values    V(j)                        value copier  a consumer warp, after P(j) V(j)
#pragma once

#include <bit>

#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/split/unlisted.cuh"

namespace flash::sm90 {

// What the consumers take for a tile: a piece, or up to longest_leg() keys of one.
struct Leg : Piece {
  bool resumes;  // an earlier leg has left its sums
  bool pauses;   // a later one follows
};

inline constexpr int kNoPage = -1;  // for a key that is read as zeros

// The walker's word to the other producer warps.
template <int kColumns>
struct Order {
  Step step;
  int first_slot, kv_head;
  bool begins_leg;
  bool by_boxes;   // every key exists, and the boxes line up with the pages
  bool read_once;  // the keys will not be wanted again while they could still be in L2
  int pages[kColumns];
};

template <class Config>
struct SplitStorage {
  using QueryTile = typename ForwardStorage<Config>::QueryTile;
  using KeyTile = typename ForwardStorage<Config>::KeyTile;
  using ValueTile = typename ForwardStorage<Config>::ValueTile;
  static constexpr int kOrders = greater(Config::kStages, 3);
  // The query warp holds a leg's first order until it has a buffer for the leg. That bounds how far
  // the walker runs ahead of the epilogue.
  static constexpr int kLegs = std::bit_ceil<unsigned>(kOrders + Config::kResidentStages + 3);

  QueryTile q[Config::kConsumers][Config::kResidentStages];
  KeyTile k[Config::kStages];
  ValueTile v[Config::kStages];
  OptionalValues<Config> options;
  Optional<Config::kGeneral, ColumnValues<float, Config::kColumns>[Config::kStages]> key_bias;
  Step steps[Config::kStages];
  Order<Config::kColumns> orders[kOrders];
  Board<Leg, kLegs> work;
  OwnPieces own;

  Pipeline<kOrders> order_pipeline;
  Pipeline<Config::kResidentStages> query_pipelines[Config::kConsumers];
  Pipeline<Config::kStages> key_pipeline, option_pipeline, value_pipeline;

  FLASH_DEVICE void init_barriers() {
    order_pipeline.init(1, kProducerWarps - 1);
    for (auto& pipeline : query_pipelines) pipeline.init(1, 4);
    key_pipeline.init(1, Config::kConsumerWarps);
    option_pipeline.init(1, Config::kConsumerWarps);
    value_pipeline.init(1, Config::kConsumerWarps);
  }
};

}  // namespace flash::sm90
