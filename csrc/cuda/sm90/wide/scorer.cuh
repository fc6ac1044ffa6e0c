// The warpgroup that takes S = Q K' and the softmax, and leaves P in shared memory.
//
// It keeps the front and the middle of Q in registers. That makes room for a third stage, and
// spares shared memory a third of what S would read there.
#pragma once

#include "cuda/sm90/wide/epilogue.cuh"
#include "cuda/sm90/wide/gemm.cuh"

namespace flash::sm90 {

template <class Config>
class Scorer {
  using Storage = WideStorage<Config>;
  using Operand = typename Config::Operand;
  static_assert(OnlineSoftmax::kFitsIn<Operand>);
  static constexpr int kColumns = Config::kColumns;
  using Scores = Fragment<kColumns>;

  struct Queries {
    PackedFragment<kChannelsOf<kFront>> front;
    PackedFragment<kChannelsOf<kMiddle>> middle;
  };

 public:
  FLASH_DEVICE Scorer(const WideParams& params, Storage& shared, int warp)
      : params_(params), shared_(shared), warp_row_(16 * warp) {}

  FLASH_DEVICE void run() {
    for (unsigned serial = 0;; ++serial) {
      shared_.template await<kMiddle>(at_);
      const PlannedLeg<Config>& leg = shared_.work[serial];
      if (uniform(leg.unit) == kNoUnit) break;
      take_blocks(load_queries(), leg);
      close(leg);
    }
    post([](RowFactors*) {});  // after which the summers find no more work either
  }

 private:
  FLASH_DEVICE Queries load_queries() {
    shared_.back_queries.put(load_part<kBack>(), warp_row_);
    if constexpr (kIsLatent<Config>) shared_.rotary_queries.put(load_part<kRotary>(), warp_row_);
    ptx::publish_to_async_proxy();
    const Queries queries{load_part<kFront>(), load_part<kMiddle>()};
    release_stage();
    at_.advance();
    meet_scorer_warps();
    return queries;
  }

  // The warp's rows.
  template <HeadPart kPart>
  FLASH_DEVICE PackedFragment<kChannelsOf<kPart>> load_part() {
    const int own = ptx::opaque(lane()), row = warp_row_ + own % 16, column = own / 16 * 8;
    PackedFragment<kChannelsOf<kPart>> part;
    shared_.template await<kPart>(at_);
#pragma unroll
    for (int first = 0; first < kChannelsOf<kPart>; first += 16) {
      ptx::load_matrices(part.words + first / 4,
                         shared_.template tile<kPart>(at_).chunk_address(row, first + column));
    }
    return part;
  }

  // One that the summers do not read.
  FLASH_DEVICE void release_stage() {
    shared_.template release<kFront, kSummersOf<Config, kFront>>(at_);
    shared_.template release<kMiddle, kSummersOf<Config, kMiddle>>(at_);
    shared_.template release<kBack, kSummersOf<Config, kBack>>(at_);
  }

  FLASH_DEVICE void take_blocks(const Queries& queries, const PlannedLeg<Config>& leg) {
    const int first = uniform(leg.blocks.end) - 1, last = uniform(leg.blocks.begin);
    const Interval run = leg.classifier.full_run(params_.schedule);
    const Interval full{uniform(run.begin), uniform(run.end)};
    const float descale = Config::kWidens ? descale_of(params_.k_descale, leg) : 1.f;
    if constexpr (Config::kWidens) post([](RowFactors*) {});  // the summers begin the leg
    softmax_.reset();
#pragma unroll 1
    for (int block = first; block >= last; --block) {
      Scores scores;
      start_scores(scores, queries, /*owes_turn=*/block != first);
      const uint2 chosen = shared_.chosen[at_.template of<kMiddle>().stage].read();
      finish_gemms<0>(scores);
      if constexpr (kIsLatent<Config>) {
        meet_scorer_warps();  // P takes the place of keys that all four warps read
      } else {
        release_stage();
      }
      if constexpr (Config::kWidens) scores.scale_rows({descale, descale});  // it may be negative
      if (params_.problem.has_indices) {
        hide_unchosen(scores, chosen);
      } else if (!full.covers(block, 1)) {
        const ScoreBlock<kColumns, false, PackedHeads> all(
            params_.problem, leg.tile, {params_.packed_heads, 0},
            first_own_row() + ptx::opaque(warp_row_), block * kColumns);
        all.mask(scores, {.segments = Config::kSegments && params_.problem.keys.segment_ids});
        if (params_.problem.tree_mask) hide_by_tree(scores, leg.tile, block);
      }
      weigh(scores);
      at_.advance();
      widened_at_.advance();
      if (!kIsLatent<Config> && block != first) at_.advance();
    }
    give_turn();
    if (!kIsLatent<Config>) at_.advance();
  }

  // Each part's products start as soon as it has landed. No other warpgroup would fill a gap
  // between them, so the barriers are tested a part ahead.
  FLASH_DEVICE void start_scores(Scores& scores, const Queries& queries, bool owes_turn) {
    const bool has_back = has_keys<kBack>();
    start_adding(scores, queries.middle, keys<kMiddle>(false), /*fresh=*/true);
    const bool has_front = has_keys<kFront>();
    start_adding<kChannelsOf<kBack>>(scores, shared_.back_queries.rows(), keys<kBack>(has_back));
    if constexpr (kIsLatent<Config>) {
      start_adding<kChannelsOf<kRotary>>(scores, shared_.rotary_queries.rows(),
                                         keys<kRotary>(true));
    }
    if (owes_turn && !has_front) give_turn();  // rather than let the tensor cores wait
    start_adding(scores, queries.front, keys<kFront>(has_front), /*fresh=*/false);
    if (owes_turn && has_front) give_turn();
  }

  template <HeadPart kPart>
  FLASH_DEVICE ptx::Barrier& key_barrier() {
    if constexpr (Config::kWidens) {
      return shared_.widened[kPart][widened_at_.stage];
    } else {
      return shared_.template pipeline<kPart>().full(at_.template of<kPart>());
    }
  }
  template <HeadPart kPart>
  FLASH_DEVICE uint32_t key_phase() const {
    return Config::kWidens ? widened_at_.phase : at_.template of<kPart>().phase;
  }
  template <HeadPart kPart>
  FLASH_DEVICE bool has_keys() {
    return key_barrier<kPart>().is_complete(key_phase<kPart>());
  }

  template <HeadPart kPart>
  FLASH_DEVICE auto keys(bool have_landed) {
    if constexpr (kPart != kRotary) {
      if (!have_landed) key_barrier<kPart>().wait(key_phase<kPart>());
    }
    return shared_.template tile<kPart>(at_).rows();
  }

  // A tile that only pads the call may have no sequence.
  static FLASH_DEVICE float descale_of(const Descale& descale, const PlannedLeg<Config>& leg) {
    return leg.seen.empty() ? 1.f : descale.of(leg.tile.batch, leg.kv_head);
  }

  // For the latest P.
  FLASH_DEVICE void give_turn() const { Turn{kLeftSummer, factors_at_.previous().stage}.give(); }

  // A score at a time, as there are no registers for ScoreBlock's way.
  FLASH_DEVICE void hide_by_tree(Scores& scores, const Tile& tile, int block) const {
    const int first =
        block * kColumns + lane_column() - first_draft(params_.problem, tile.column_length);
    uint32_t kept = 0;
#pragma unroll 1
    for (int index = 0; index < scores.kSize; ++index) {
      const int row = first_own_row() + warp_row_ + lane_row() + 4 * (index & 2);
      const int query = tile.row + params_.packed_heads.divide(row).quotient;
      kept |= uint32_t{tree_keeps(params_.problem, tile.batch, query,
                                  first + index / 4 * 8 + index % 2)}
              << index;
    }
    scores.each([&](float& score, Slot at) {
      if (!(kept >> at.index & 1)) score = -CUDART_INF_F;
    });
  }

  static FLASH_DEVICE void hide_unchosen(Scores& scores, uint2 chosen) {
    if (__all_sync(kAllLanes, (chosen.x & chosen.y) == ~0u)) return;
    const uint32_t own[] = {chosen.x >> lane_column(), chosen.y >> lane_column()};
    scores.each([&](float& score, Slot at) {
      if (!(own[at.column / 32] >> at.column % 32 & 1)) score = -CUDART_INF_F;
    });
  }

  FLASH_DEVICE void weigh(Scores& scores) {
    float correction[2] = {1.f, 1.f};
    softmax_.follow(scores, params_.scale_log2, correction);
    post([&](RowFactors* rows) {
      rows[0].of_output = correction[0];
      rows[8].of_output = correction[1];
      softmax_.exponentiate(scores, params_.scale_log2);
      shared_.weights(at_, factors_at_).put(scores.template pack<Operand>(), warp_row_);
      ptx::publish_to_async_proxy();
    });
  }

  FLASH_DEVICE void close(const PlannedLeg<Config>& leg) {
    const float descale = Config::kWidens ? descale_of(params_.v_descale, leg) : 1.f;
    const int row = first_own_row() + ptx::opaque(warp_row_) + lane_row();
    RowFactors factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] =
          LegRow(params_, leg, row + 8 * half).close(softmax_.sums(half, params_.problem.scale));
      factors[half].of_output *= descale;
    }
    post([&](RowFactors* rows) { rows[0] = factors[0], rows[8] = factors[1]; });
  }

  // write(rows) gets the lane's upper row. A quad's lanes write the same.
  template <class Write>
  FLASH_DEVICE void post(Write write) {
    shared_.factor_pipeline.await_empty(factors_at_);
    write(shared_.factors[factors_at_.stage] + warp_row_ + lane_row());
    arrive_as_warp(shared_.factor_pipeline.full(factors_at_));
    factors_at_.advance();
  }

  const WideParams& params_;
  Storage& shared_;
  const int warp_row_;
  // It skips the stages of V. That is safe, as a stage's turn comes again only after post() has
  // waited for the summers to be done with it.
  StageState<Config> at_;
  PipelineState<Storage::kFactorStages> factors_at_;
  PipelineState<Storage::kWideningLead> widened_at_;
  OnlineSoftmax softmax_;
};

}  // namespace flash::sm90
