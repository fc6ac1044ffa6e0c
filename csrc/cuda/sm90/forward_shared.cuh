// What the roles of the forward pass share.
//
//   ring      holds                      a consumer warp releases it after
//   queries   one warpgroup's rows of Q  the tile's last S
//   keys      K(j) and its Step          S(j)
//   options   bias and dropout keys      softmax j
//   values    V(j)                       P(j) V(j)
//
// The scout fills the tile ring with a Work on the board. The loader releases it to ask for the
// next.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/score_options.cuh"

namespace flash::sm90 {

template <class V>
struct ForwardShared {
  using QueryTile = SharedTile<kWarpgroupRows, V::kHeadDim>;
  using KeyTile = SharedTile<V::kColumns, V::kHeadDim>;
  using ValueTile = SharedTile<V::kColumns, V::kValueDim>;

  QueryTile q[V::kConsumers][V::kResidentStages];
  KeyTile k[V::kStages];
  ValueTile v[V::kStages];
  Optional<V::kTiling.staged_output, WarpTile<V::kValueDim>[V::kConsumerWarps]> out;
  OptionalBias<V> bias;
  OptionalValues<V> options;
  Step steps[V::kStages];
  WorkBoard work;

  Ring<1> tile_ring;
  Ring<V::kResidentStages> query_rings[V::kConsumers];
  Ring<V::kStages> key_ring, option_ring, value_ring;

  FLASH_DEVICE void init_barriers() {
    tile_ring.init(1, 1);
    for (auto& ring : query_rings) ring.init(1, 4);
    key_ring.init(1, V::kConsumerWarps + V::kGeneral);  // the clerk reads the steps too
    option_ring.init(1, V::kConsumerWarps);
    value_ring.init(1, V::kConsumerWarps);
  }
};

}  // namespace flash::sm90
