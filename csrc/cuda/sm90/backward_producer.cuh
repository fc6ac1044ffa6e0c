// The warp that loads a backward pass's tensors.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/backward_shared.cuh"

namespace flash::sm90 {

template <class V>
class BackwardProducer {
  using Shared = BackwardShared<V>;
  using Does = Computes<V>;

 public:
  FLASH_DEVICE BackwardProducer(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  FLASH_DEVICE void run() {
    while (walker_.next_tile()) {
      prefetch_resident();
      walker_.for_each_step([&](Step step, bool is_first) {
        load_streamed(step);
        if (is_first) load_resident();
      });
    }
    shared_.score_ring.await_empty(at_);
    post({Step::kStop}, 0, [](ptx::Barrier&) {});
  }

  // The warpgroup's other three warps.
  static FLASH_DEVICE void assist(const BackwardParams& params, Shared& shared, int assistant) {
    if constexpr (Does::kStreamedGradient) {
      if (assistant < V::kConsumers) write_query_gradients<V>(params, shared, assistant);
    }
  }

 private:
  template <class StartCopies>
  FLASH_DEVICE void post(Step step, uint32_t bytes, StartCopies start_copies) {
    if (lane() == 0) shared_.steps[at_.stage] = step;
    if constexpr (V::kKeysResident) shared_.score_ring.full(at_).arrive_after_copies();
    shared_.score_ring.fill(at_, bytes, start_copies);
  }

  FLASH_DEVICE void load_streamed(Step step) {
    const HeadRows rows = walker_.streamed_rows(step);
    // The value buffer comes free first.
    shared_.value_ring.await_empty(at_);
    shared_.value_ring.fill(at_, Shared::StreamedValue::kBytes, [&](ptx::Barrier& landed) {
      shared_.streamed_value[at_.stage].load(params_.streamed[1], rows, landed);
    });
    load_score(step, rows);
    at_.advance();
  }

  FLASH_DEVICE void load_score(Step step, HeadRows rows) {
    const Tile& tile = walker_.work().tile;
    shared_.score_ring.await_empty(at_);
    if constexpr (V::kKeysResident) load_statistics(tile, step);
    if constexpr (V::kGeneral) shared_.options[at_.stage].prepare(params_.problem, tile, step);
    const uint32_t bytes = Shared::StreamedScore::kBytes + staged_bias_bytes<V>(params_);
    post(step, bytes, [&](ptx::Barrier& landed) {
      shared_.streamed_score[at_.stage].load(params_.streamed[0], rows, landed);
      load_bias<V>(params_, shared_, at_.stage, tile, step, landed);
    });
  }

  FLASH_DEVICE void load_statistics(const Tile& tile, Step step) {
    const int64_t first =
        params_.problem.statistic_index(tile.batch, step.head, tile.column_start + step.column);
    for (int i = lane(); i < V::kColumns; i += 32) {
      const bool exists = step.column + i < tile.column_length;
      const int64_t index = exists ? first + i : 0;
      ptx::copy_float(&shared_.lse[at_.stage].values[i], params_.lse + index, exists);
      ptx::copy_float(&shared_.delta[at_.stage].values[i], params_.delta + index, exists);
    }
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
  Cursor<V::kStages> at_;
  Cursor<V::kResidentStages> resident_at_;
};

}  // namespace flash::sm90
