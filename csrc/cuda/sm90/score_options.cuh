// What the producer stages for a step's score options, and how consumers apply them.
#pragma once

#include "cuda/common/score_options.cuh"
#include "cuda/ptx/matrix_copy.cuh"
#include "cuda/sm90/gathered_bias.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

template <class Config>
using BlockOf = ScoreBlock<Config::kColumns, Config::kKeysResident>;

// A block of the bias, (query, key) in either pass. It has the queries' type.
template <class Config>
struct BiasTile
    : std::conditional_t<Config::kKeysResident,
                         SharedTile<typename Config::Query, Config::kColumns, Config::kRows>,
                         SharedTile<typename Config::Query, Config::kRows, Config::kColumns>> {
  FLASH_DEVICE void load_step(const PassParams& params, const Tile& tile, Step step,
                              ptx::Barrier& landed) {
    const int query = Config::kKeysResident ? step.column : tile.row;
    const int key = Config::kKeysResident ? tile.row : step.column;
    this->load(params.bias, {key, query, step.head, tile.batch}, landed);
  }

  FLASH_DEVICE void add_to(Fragment<Config::kColumns>& logits, float scale, int warp_row) const {
    const unsigned lane = ptx::opaque(threadIdx.x) % 32;
#pragma unroll
    for (int column = 0; column < Config::kColumns; column += 16) {
      uint32_t words[4];
      if constexpr (Config::kKeysResident) {
        const int query = column + lane / 16 * 8 + lane % 8;
        ptx::load_matrices_transposed(words, this->chunk_address(query, warp_row + (lane & 8)));
      } else {
        const int key = column + lane / 16 * 8;
        ptx::load_matrices(words, this->chunk_address(warp_row + lane % 16, key));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<typename Config::Query>(words[i]);
        float* const to = logits.values + column / 2 + 2 * i;
        to[0] = fmaf(to[0], scale, pair.x);
        to[1] = fmaf(to[1], scale, pair.y);
      }
    }
  }
};

template <class Config>
using OptionalBias = Optional<Config::kTiling.staged_bias, BiasTile<Config>[Config::kStages]>;
template <class Config>
using OptionalValues =
    Optional<Config::kGeneral,
             OptionValues<Config::kColumns, Config::kKeysResident>[Config::kStages]>;

// The softcap or ALiBi in a kernel that has no other score option, and nothing in any other. It is
// made while a block's GEMM runs, which hides its loads. The results are a general kernel's, bit
// for bit.
template <class Config>
class SoleOption {
 public:
  static constexpr bool kExists = Config::kSoleSoftcap || Config::kSoleAlibi;

  template <class Block>
  FLASH_DEVICE SoleOption(const Problem& problem, const Block& block) : problem_(problem) {
    if constexpr (Config::kSoleAlibi) {
      slope_ = ptx::opaque(block.alibi_slope(0) * ptx::reciprocal(problem.scale));
      distance_ = ptx::opaque(block.alibi_distance(0));
    }
  }

  FLASH_DEVICE void apply(Fragment<Config::kColumns>& scores) const {
    if constexpr (Config::kSoleSoftcap) take_tanh<FastTanh>(scores, problem_);
    if constexpr (Config::kSoleAlibi) subtract_heads_alibi(scores, slope_, distance_);
    if constexpr (kExists) ptx::pin(scores.values);
  }

 private:
  const Problem& problem_;
  float slope_, distance_;
};

// These work on either kernel's shared memory, through its `bias` and `options`.

template <class Config>
FLASH_DEVICE uint32_t staged_bias_bytes(const PassParams& params) {
  return Config::kTiling.staged_bias && params.bias_by_tma ? BiasTile<Config>::kBytes : 0;
}

template <class Config, class Storage>
FLASH_DEVICE void load_bias(const PassParams& params, Storage& shared, int stage, const Tile& tile,
                            Step step, ptx::Barrier& landed) {
  if constexpr (Config::kTiling.staged_bias) {
    if (params.bias_by_tma) shared.bias[stage].load_step(params, tile, step, landed);
  }
}

// In a forward, a warp's share of the stages.
template <class Config>
using WarpsBias =
    GatheredBias<Config::kColumns, sizeof(OptionalBias<Config>) / Config::kConsumerWarps>;

template <class Config, class Storage>
FLASH_DEVICE void add_unstaged_bias(Fragment<Config::kColumns>& scores, float scale,
                                    const BlockOf<Config>& block, const Problem& problem,
                                    Storage& shared, Step step, int warp_row) {
  if constexpr (Config::kTiling.staged_bias && !Config::kBackward) {
    if (WarpsBias<Config>::takes(problem.bias)) {
      char* const room =
          reinterpret_cast<char*>(shared.bias) + warp_row / 16 * WarpsBias<Config>::kRoom;
      WarpsBias<Config>(problem, block.tile(), step.head, ptx::opaque(warp_row), room,
                        shared.coming_bias[warp_row / 16])
          .add_to(scores, scale, step);
      return;
    }
  }
  block.add_bias(scores, scale);
}

// Applies everything between a SoleOption and the softmax.
template <class Config, class Storage, class OnTanh>
FLASH_DEVICE void prepare_scores(Fragment<Config::kColumns>& scores, const BlockOf<Config>& block,
                                 const PassParams& params, Storage& shared, int stage, Step step,
                                 int warp_row, OnTanh on_tanh) {
  const Problem& problem = params.problem;
  if constexpr (Config::kGeneral) {
    const float scale = cap_and_add_alibi(scores, block, problem, shared.options[stage], on_tanh);
    if (staged_bias_bytes<Config>(params)) {
      if constexpr (Config::kTiling.staged_bias) shared.bias[stage].add_to(scores, scale, warp_row);
    } else if (problem.bias.data) {
      add_unstaged_bias<Config>(scores, scale, block, problem, shared, step, warp_row);
    }
  }
  mask_scores<Config>(scores, block, problem, step);
}

template <class Config, class Block, class Params, class Storage>
FLASH_DEVICE void apply_dropout(Fragment<Config::kColumns>& values, const Block& block,
                                const Params& params, const Storage& shared, int stage) {
  if constexpr (Config::kGeneral) {
    const auto& options = shared.options[stage];
    if (params.problem.rng_state) block.drop(values, options.row_stream, options.column_keys);
  }
}

}  // namespace flash::sm90
