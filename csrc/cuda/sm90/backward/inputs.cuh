// A consumer warp's place in the three pipelines, and the GEMMs that read them.
#pragma once

#include "cuda/sm90/backward/storage.cuh"

namespace flash::sm90 {

template <class Config>
class BackwardInputs {
  using Scores = Fragment<Config::kColumns>;
  using Packed = PackedFragment<Config::kColumns>;

 public:
  // `first_row` is the consumer's, within a tile.
  FLASH_DEVICE BackwardInputs(BackwardStorage<Config>& shared, int first_row)
      : shared_(shared), first_row_(first_row) {}

  // Awaits the tile's first step and its resident rows. False if there is no more work.
  FLASH_DEVICE bool await_tile() {
    await_step();
    if (step().has(Step::kStop)) return false;
    ++serial_;
    shared_.resident_pipeline.await_full(resident_at_);
    return true;
  }
  FLASH_DEVICE void await_step() { shared_.score_pipeline.await_full(score_at_); }
  FLASH_DEVICE void await_value() { shared_.value_pipeline.await_full(value_at_); }

  // Each of these also moves on to the pipeline's next stage.
  FLASH_DEVICE void release_resident() { release(shared_.resident_pipeline, resident_at_); }
  FLASH_DEVICE void release_step() { release(shared_.score_pipeline, score_at_); }
  FLASH_DEVICE void release_value() { release(shared_.value_pipeline, value_at_); }

  FLASH_DEVICE const Work& work() const { return shared_.work[serial_]; }
  FLASH_DEVICE int piece() const {
    if constexpr (Config::kTakesPieces) {
      return shared_.pieces[serial_];
    } else {
      return PieceOfTile{}.number;
    }
  }
  FLASH_DEVICE int stage() const { return score_at_.stage; }
  FLASH_DEVICE Step step() const { return shared_.steps[stage()].read(); }
  FLASH_DEVICE const auto& statistics() const { return shared_.statistics[stage()]; }
  FLASH_DEVICE const auto& resident_score() const {
    return shared_.resident_score[resident_at_.stage];
  }
  FLASH_DEVICE const auto& resident_value() const {
    return shared_.resident_value[resident_at_.stage];
  }

  // S, less the LSE if that is folded.
  FLASH_DEVICE void start_scores(Scores& scores) const {
    open_gemm<Config::kHeadDim>(scores, resident_score().rows(first_row_),
                                shared_.streamed_score[stage()].rows());
    if constexpr (Config::kFoldsLse) subtract(scores, statistics().offset, minus_halves_);
    ptx::wgmma_commit();
  }

  // dP, less delta if that is folded.
  FLASH_DEVICE void start_weight_gradients(Scores& gradients) const {
    open_gemm<Config::kValueDim>(gradients, resident_value().rows(first_row_),
                                 shared_.streamed_value[value_at_.stage].rows());
    if constexpr (Config::kFoldsDelta) subtract(gradients, statistics().delta, minus_halves_);
    ptx::wgmma_commit();
  }

  FLASH_DEVICE void start_value_sum(Fragment<Config::kValueDim>& sum, Packed& weights,
                                    bool fresh) const {
    start_accumulating(sum, weights, shared_.streamed_value[value_at_.stage].columns(), fresh);
  }

  FLASH_DEVICE void start_score_sum(Fragment<Config::kHeadDim>& sum, Packed& score_gradients,
                                    bool fresh) const {
    start_accumulating(sum, score_gradients, shared_.streamed_score[stage()].columns(), fresh);
  }

 private:
  template <int kStages>
  static FLASH_DEVICE void release(Pipeline<kStages>& pipeline, PipelineState<kStages>& at) {
    pipeline.release(at);
    at.advance();
  }

  BackwardStorage<Config>& shared_;
  const int first_row_;
  int serial_ = -1;
  PipelineState<Config::kResidentStages> resident_at_;
  PipelineState<Config::kStages> score_at_;
  PipelineState<Config::kValueStages> value_at_;
  const PackedFragment<16> minus_halves_ = minus_halves();
};

}  // namespace flash::sm90
