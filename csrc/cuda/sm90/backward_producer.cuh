// The producer warps of a backward pass: a loader for the tensors, a clerk for each step's small
// values, and in a single pass two writers for dQ.
#pragma once

#include "cuda/sm90/backward_shared.cuh"

namespace flash::sm90 {

template <class V>
class BackwardProducer {
  using Shared = BackwardShared<V>;

 public:
  FLASH_DEVICE BackwardProducer(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  FLASH_DEVICE void run() {
    Tickets tickets(params_);
    for (Work work; tickets.redeem(work);) {
      walker_.post_tile(work);
      prefetch_resident();
      walker_.template for_each_step<1>([&] { tickets.draw(); },
                                        [&](Step step, bool is_first) { load(step, is_first); });
    }
    post({Step::kStop});
    arrive_as_warp(shared_.score_ring.full(score_at_));
  }

  // The warpgroup's other three warps.
  static FLASH_DEVICE void assist(const BackwardParams& params, Shared& shared, int assistant) {
    if (assistant == V::kConsumers) {
      if constexpr (Shared::kHasClerk) complete_steps(params, shared);
    } else if constexpr (Computes<V>::kStreamedGradient) {
      write_query_gradients<V>(params, shared, assistant);
    }
  }

 private:
  // The clerk waits for global memory, so that the loader never has to.
  static FLASH_DEVICE void complete_steps(const BackwardParams& params, Shared& shared) {
    const auto await_step = [&](auto at) { shared.posted[at.stage].wait(at.lap); };
    const auto end = follow_steps<V>(shared, await_step, [&](auto at, Step step, const Tile& tile) {
      if constexpr (V::kGeneral) shared.options[at.stage].prepare(params.problem, tile, step);
      if constexpr (V::kKeysResident) {
        const bool extreme = shared.statistics[at.stage].load(params, tile, step);
        if (extreme && lane() == 0) shared.steps[at.stage].flags = step.flags | Step::kExtreme;
      }
      arrive_as_warp(shared.score_ring.full(at));
    });
    arrive_as_warp(shared.score_ring.full(end));
  }

  // In the order in which the buffers come free.
  FLASH_DEVICE void load(Step step, bool is_first) {
    const HeadRows rows = walker_.streamed_rows(step);
    if constexpr (V::kValueStages == V::kStages) load_value(rows);
    load_score(step, rows);
    if constexpr (V::kValueStages < V::kStages) load_value(rows);
    if (is_first) load_resident();
  }

  FLASH_DEVICE void post(Step step) {
    shared_.score_ring.await_empty(score_at_);
    if (lane() == 0) shared_.steps[score_at_.stage] = step;
    if constexpr (Shared::kHasClerk) arrive_as_warp(shared_.posted[score_at_.stage]);
  }

  FLASH_DEVICE void load_score(Step step, HeadRows rows) {
    const uint32_t bytes = Shared::StreamedScore::kBytes + staged_bias_bytes<V>(params_);
    post(step);
    shared_.score_ring.fill(score_at_, bytes, [&](ptx::Barrier& landed) {
      shared_.streamed_score[score_at_.stage].load(params_.streamed[0], rows, landed);
      load_bias<V>(params_, shared_, score_at_.stage, walker_.work().tile, step, landed);
    });
    score_at_.advance();
  }

  FLASH_DEVICE void load_value(HeadRows rows) {
    shared_.value_ring.await_empty(value_at_);
    shared_.value_ring.fill(value_at_, Shared::StreamedValue::kBytes, [&](ptx::Barrier& landed) {
      shared_.streamed_value[value_at_.stage].load(params_.streamed[1], rows, landed);
    });
    value_at_.advance();
  }

  FLASH_DEVICE void prefetch_resident() {
    const HeadRows rows = walker_.resident_rows();
    if (!ptx::elect_one()) return;
    Shared::ResidentScore::prefetch(params_.resident[0], rows);
    if constexpr (!V::kKeysResident) Shared::ResidentValue::prefetch(params_.out, rows);
    Shared::ResidentValue::prefetch(params_.resident[1], rows);
  }

  FLASH_DEVICE void load_resident() {
    constexpr int kBytes = Shared::ResidentScore::kBytes + Shared::ResidentValue::kBytes;
    const HeadRows rows = walker_.resident_rows();
    shared_.resident_ring.await_empty(resident_at_);
    shared_.resident_ring.fill(resident_at_, kBytes, [&](ptx::Barrier& landed) {
      shared_.resident_score[resident_at_.stage].load(params_.resident[0], rows, landed);
      shared_.resident_value[resident_at_.stage].load(params_.resident[1], rows, landed);
    });
    resident_at_.advance();
  }

  const BackwardParams& params_;
  Shared& shared_;
  Walker<V> walker_;
  Cursor<V::kStages> score_at_;
  Cursor<V::kValueStages> value_at_;
  Cursor<V::kResidentStages> resident_at_;
};

}  // namespace flash::sm90
