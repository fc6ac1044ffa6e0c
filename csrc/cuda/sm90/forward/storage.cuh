// The forward's shared memory, and what the rows of a tile stand for.
//
// Barriers:
//
//   pipeline  holds                      filled by       released by
//   tile      the next Work              scheduler warp  the loader, to ask for another
//   queries   one warpgroup's rows of Q  loader          a consumer warp, after the tile's last S
//   keys      K(j) and its Step          loader          a consumer warp, after S(j)
//   options   bias and dropout keys      options warp    a consumer warp, after softmax j
//   values    V(j)                       loader          a consumer warp, after P(j) V(j)
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/score_options.cuh"

namespace flash::sm90 {

template <class Config>
struct ForwardStorage {
  using QueryTile = SharedTile<typename Config::Query, kWarpgroupRows, Config::kHeadDim>;
  using KeyTile = SharedTile<typename Config::KeyValue, Config::kColumns, Config::kHeadDim>;
  using ValueTile = SharedTile<typename Config::KeyValue, Config::kColumns, Config::kValueDim>;
  using OutputTile = WarpTile<typename Config::Output, Config::kValueDim>;

  QueryTile q[Config::kConsumers][Config::kResidentStages];
  KeyTile k[Config::kStages];
  ValueTile v[Config::kStages];
  Optional<Config::kTiling.staged_output, OutputTile[Config::kConsumerWarps]> out;
  OptionalBias<Config> bias;
  OptionalValues<Config> options;
  Optional<Config::kGeneral, int[Config::kConsumerWarps]> coming_bias;
  Step steps[Config::kStages];
  WorkBoard work;

  Pipeline<1> tile_pipeline;
  Pipeline<Config::kResidentStages> query_pipelines[Config::kConsumers];
  Pipeline<Config::kStages> key_pipeline, option_pipeline, value_pipeline;

  FLASH_DEVICE void init_barriers() {
    if constexpr (Config::kGeneral) {
      for (int& column : coming_bias) column = WarpsBias<Config>::kNothing;
    }
    tile_pipeline.init(1, 1);
    for (auto& pipeline : query_pipelines) pipeline.init(1, 4);
    // The options warp reads the steps too.
    key_pipeline.init(1, Config::kConsumerWarps + Config::kGeneral);
    option_pipeline.init(1, Config::kConsumerWarps);
    value_pipeline.init(1, Config::kConsumerWarps);
  }
};

// What a warp's rows of a tile stand for.
struct RowPlace {
  int token, head;  // the former counted within the tile
};

template <class Config>
FLASH_DEVICE RowPlace place_of(const ForwardParams& params, int unit, int row) {
  if constexpr (!Config::kPacksHeads) return {row, unit};
  const int heads = params.schedule.heads_per_unit;
  const auto [member, token] = params.tile_tokens.divide(row);
  return {token, unit * heads + lesser(member, heads - 1)};
}

}  // namespace flash::sm90
