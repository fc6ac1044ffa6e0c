// The producer warps of a backward pass: a loader for the tensors, and a statistics warp for each
// step's small values. query_gradient.cuh has the single pass's two dQ writers, and
// quarters.cuh the two copiers of the widest heads.
#pragma once

#include "cuda/sm90/backward/quarters.cuh"

namespace flash::sm90 {

template <class Config>
class BackwardLoader {
  using Storage = BackwardStorage<Config>;
  static constexpr bool kHasCopiers = Config::kTiling.quartered;

 public:
  FLASH_DEVICE BackwardLoader(const BackwardParams& params, Storage& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  FLASH_DEVICE void run() {
    TileScheduler scheduler(params_);
    Work work;
    PieceOfTile piece;
    while (Config::kTakesPieces ? scheduler.current(work, piece)
                                : scheduler.current<Config::kCells>(work)) {
      walker_.post_tile(work);
      if constexpr (Config::kTakesPieces) {
        if (lane() == 0) shared_.pieces[walker_.serial()] = piece.number;
      }
      prefetch_resident();
      walker_.template for_each_step<1>([&] { scheduler.advance(); },
                                        [&](Step step, bool is_first) { load(step, is_first); },
                                        piece.blocks);
    }
    post({Step::kStop});
    arrive_as_warp(shared_.score_pipeline.full(score_at_));
  }

 private:
  // In the order in which the buffers come free.
  FLASH_DEVICE void load(Step step, bool is_first) {
    const HeadRows rows = walker_.streamed_rows(step);
    if constexpr (kHasCopiers) {
      prefetch_quarter<Config>(params_, walker_.work(), rows);
      post(step);
      arrive_as_warp(shared_.score_pipeline.full(score_at_));
      score_at_.advance();
    } else {
      if constexpr (Config::kValueStages == Config::kStages) load_value(rows);
      load_score(step, rows);
      if constexpr (Config::kValueStages < Config::kStages) load_value(rows);
    }
    if (is_first) load_resident();
  }

  FLASH_DEVICE void post(Step step) {
    shared_.score_pipeline.await_empty(score_at_);
    if (lane() == 0) shared_.steps[score_at_.stage] = step;
    if constexpr (Storage::kHasStatisticsWarp || kHasCopiers) {
      arrive_as_warp(shared_.posted[score_at_.stage]);
    }
  }

  FLASH_DEVICE void load_score(Step step, HeadRows rows) {
    const uint32_t bytes = Storage::StreamedScore::kBytes + staged_bias_bytes<Config>(params_);
    post(step);
    shared_.score_pipeline.fill(score_at_, bytes, [&](ptx::Barrier& landed) {
      shared_.streamed_score[score_at_.stage].load(params_.streamed[0], rows, landed);
      load_bias<Config>(params_, shared_, score_at_.stage, walker_.work().tile, step, landed);
    });
    score_at_.advance();
  }

  FLASH_DEVICE void load_value(HeadRows rows) {
    shared_.value_pipeline.await_empty(value_at_);
    shared_.value_pipeline.fill(
        value_at_, Storage::StreamedValue::kBytes, [&](ptx::Barrier& landed) {
          shared_.streamed_value[value_at_.stage].load(params_.streamed[1], rows, landed);
        });
    value_at_.advance();
  }

  FLASH_DEVICE void prefetch_resident() {
    const HeadRows rows = walker_.resident_rows();
    if (!ptx::elect_one()) return;
    Storage::ResidentScore::prefetch(params_.resident[0], rows);
    if constexpr (!Config::kKeysResident && !kHasCopiers) {
      Storage::ResidentValue::prefetch(params_.out, rows);
    }
    if constexpr (Config::kPass != Pass::kValueGradient) {
      Storage::ResidentValue::prefetch(params_.resident[1], rows);
    }
  }

  FLASH_DEVICE void load_resident() {
    const HeadRows rows = walker_.resident_rows();
    shared_.resident_pipeline.await_empty(resident_at_);
    shared_.resident_pipeline.fill(
        resident_at_, Storage::kResidentBytes, [&](ptx::Barrier& landed) {
          if constexpr (kHasCopiers) {
            load_resident_quarters(params_, shared_, rows, landed);
          } else {
            shared_.resident_score[resident_at_.stage].load(params_.resident[0], rows, landed);
            shared_.resident_value[resident_at_.stage].load(params_.resident[1], rows, landed);
          }
        });
    resident_at_.advance();
  }

  const BackwardParams& params_;
  Storage& shared_;
  StepWalker<Config> walker_;
  PipelineState<Config::kStages> score_at_;
  PipelineState<Config::kValueStages> value_at_;
  PipelineState<Config::kResidentStages> resident_at_;
};

// The statistics warp, which also prepares the options. It waits for global memory, so that the
// loader never has to.
template <class Config>
FLASH_DEVICE void complete_steps(const BackwardParams& params, BackwardStorage<Config>& shared) {
  const auto await_step = [&](auto at) { shared.posted[at.stage].wait(at.phase); };
  const auto end =
      follow_steps<Config>(shared, await_step, [&](auto at, Step step, const Tile& tile) {
        if constexpr (Config::kGeneral)
          shared.options[at.stage].prepare(params.problem, tile, step);
        if constexpr (Config::kKeysResident) {
          const bool extreme = shared.statistics[at.stage].load(params, tile, step);
          if constexpr (Config::kTiling.quartered) {  // whose copiers may be reading the step
            if (lane() == 0) shared.is_extreme[at.stage] = extreme;
          } else if (extreme) {
            __syncwarp();  // every lane has read it
            if (lane() == 0) shared.steps[at.stage].flags = step.flags | Step::kExtreme;
          }
        }
        arrive_as_warp(shared.score_pipeline.full(at));
      });
  arrive_as_warp(shared.score_pipeline.full(end));
}

}  // namespace flash::sm90
