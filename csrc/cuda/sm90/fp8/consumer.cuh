// The mainloop for q, k and v in e4m3. It follows the steps of either forward's producer.
//
// Tensor cores keep only 14 bits of a sum of FP8 products. So each block's P V starts from zero, a
// slice of channels at a time, and is added to the output in fp32 (Zhang et al., SageAttention2,
// 2024). Step j starts P(j-1) V(j-1) and then S(j), and adds each slice under the next GEMM. That
// leaves only the softmax for the time between a consumer's GEMMs.
#pragma once

#include "cuda/sm90/fp8/softmax.cuh"
#include "cuda/sm90/fp8/storage.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/scheduler.cuh"

namespace flash::sm90 {

// `Tiles` is as for ForwardConsumer. It also has descales().
template <class Config, class Tiles>
class Fp8Consumer {
  using Params = typename Tiles::Params;
  using Storage = Fp8Storage<Config, typename Tiles::Storage>;
  using Softmax = Fp8Softmax<Config::kColumns, Config::kFastLoop>;
  using Scores = typename Softmax::Scores;

  static constexpr int kSliceColumns = Config::kTiling.value_slice;
  static constexpr int kSlices = Config::kValueDim / kSliceColumns;
  using Slice = Fragment<kSliceColumns>;
  // Whether there are registers for the scores beside the last slice.
  static constexpr bool kScoresOverlap = Config::kValueDim <= 128;

 public:
  FLASH_DEVICE Fp8Consumer(const Params& params, Storage& storage, int warp)
      : params_(params), storage_(storage), shared_(storage.forward), warp_(warp) {}

  // Returns the position after the last step.
  FLASH_DEVICE PipelineState<Config::kStages> run() {
    shared_.key_pipeline.await_full(at_);
    if (!open_tile()) return at_;
    Scores scores;

    start_scores(scores);
    reset();
    Step step = end_step(scores);

    while (true) {
      await_values(at_.previous());
      if constexpr (Config::kFastLoop) take_fast_steps(step.fast_steps_after, scores);
      const bool new_tile = step.has(Step::kEndsTile);
      if (new_tile && !open_tile()) break;
      multiply(scores, [&] {
        if (!new_tile) return;
        store_tile(serial_ - 1);
        reset();
      });
      step = end_step(scores);
    }

    add_values</*kGroupsAfter=*/0>([] {});
    store_tile(serial_);
    ptx::wait_for_bulk_reads();
    return at_;
  }

 private:
  FLASH_DEVICE int consumer() const { return warp_ / 4; }
  FLASH_DEVICE int warp_row() const { return 16 * warp_; }

  // They have no mask, and neither begin nor end a tile. A warpgroup's GEMMs are the same
  // instructions in all its warps, so those choose a kind of step together, now and then.
  FLASH_DEVICE void take_fast_steps(int count, Scores& scores) {
    constexpr int kWovenSteps = 16;
#pragma unroll 1
    for (int done = 0; done < count;) {
      int end = count;
      if constexpr (Config::kTiling.weaves_values) {
        const bool all_bet = ptx::numbered_barrier_all(1 + consumer(), 128, softmax_.bets());
        end = lesser(done + (all_bet ? kWovenSteps : 1 + done / 2), count);
        if (all_bet) {
#pragma unroll 1
          for (; done < end; ++done) take_woven_step(scores);
        }
      }
#pragma unroll 1
      for (; done < end; ++done) take_fast_step(scores);
    }
  }

  // A warp's own chain of instructions sets the pace. Here it waits for S alone, and the last
  // step's P V runs and is added between the exponentials. That pays only if the bet is won.
  FLASH_DEVICE void take_woven_step(Scores& scores) {
    static_assert(kSlices == 2);
    constexpr int kFirstWord = 3, kSecondWord = 11;  // after which the slices are added
    const auto at = at_.previous();
    auto next = at_;
    next.advance();
    const float corrections[2] = {softmax_.correction(0), softmax_.correction(1)};
    // A zero that ptxas cannot see, or it would copy under a GEMM and serialise them all.
    auto last = weights_;
    for (uint32_t& word : last.words) word |= params_.problem.heads >> 31;
    ptx::pin(last.words);

    Slice sums = {};
    start_scores(scores);
    start_slice(sums, last, 0, /*reuses_registers=*/false);
    const bool has_keys = shared_.key_pipeline.is_full(next),
               has_values = storage_.transposed_pipeline.is_full(at_);
    softmax_.open_block();
    finish_gemms<1>(scores);
    // The branches keep ptxas from waiting for a slice any sooner.
    const bool won = softmax_.speculate(scores, weights_, [&](int word, auto pin) {
      if (word == kFirstWord) {
        pin();
        if (!has_keys) shared_.key_pipeline.await_full(next);
        finish_gemms<0>(sums);
        add_slice(sums, 0, corrections);
        start_slice(sums, last, 1, /*reuses_registers=*/true);
      } else if (word == kSecondWord) {
        pin();
        if (!has_values) await_values(at_);
        finish_gemms<0>(sums);
        add_slice(sums, 1, corrections);
        ptx::pin(last.words);
        shared_.value_pipeline.release(at);
      }
    });
    shared_.key_pipeline.release(at_);
    advance();
    if (!won) softmax_.follow(scores, weights_, [] {});
  }

  FLASH_DEVICE void take_fast_step(Scores& scores) {
    auto next = at_;
    next.advance();
    const bool has_keys = kScoresOverlap || shared_.key_pipeline.is_full(next);
    multiply(scores, [&] {
      // Its branch keeps the additions from sinking.
      if (!has_keys) shared_.key_pipeline.await_full(next);
    });
    softmax_.open_block();
    // Under the GEMM, so that the next step can begin as soon as the softmax ends.
    if constexpr (kScoresOverlap) shared_.key_pipeline.await_full(next);
    await_values(at_);
    finish_gemms<0>(scores);
    shared_.key_pipeline.release(at_);
    advance();
    if (!softmax_.speculate(scores, weights_)) softmax_.follow(scores, weights_, [] {});
  }

  // Of any other step, once its S has started.
  FLASH_DEVICE Step end_step(Scores& scores) {
    const Step step = shared_.steps[at_.stage].read();
    softmax_.open_block();
    finish_gemms<0>(scores);
    shared_.key_pipeline.release(at_);
    if (step.has(Step::kEndsTile)) {
      shared_.query_pipelines[consumer()].release(query_at_);
      query_at_.advance();
    }
    softmax_.follow(scores, weights_, [&] {
      const auto block = Tiles::block(params_, shared_.work[serial_].tile, step, warp_row());
      Tiles::prepare(scores, block, params_, shared_, at_.stage, step, warp_row());
    });
    advance();
    shared_.key_pipeline.await_full(at_);
    return step;
  }

  // Adds the last step's P V to the output, and starts this step's S. It calls use_output() under
  // that GEMM if there are registers for both, and else before it.
  template <class UseOutput>
  FLASH_DEVICE void multiply(Scores& scores, UseOutput use_output) {
    if constexpr (kScoresOverlap) {
      add_values</*kGroupsAfter=*/1>([&] { start_scores(scores); });
      use_output();
    } else {
      add_values</*kGroupsAfter=*/0>([] {});
      use_output();
      start_scores(scores);
    }
  }

  // Two slices are in flight. before_last() is called where a further one would start, and starts
  // kGroupsAfter GEMMs.
  template <int kGroupsAfter, class BeforeLast>
  FLASH_DEVICE void add_values(BeforeLast before_last) {
    const auto at = at_.previous();
    Slice slices[2] = {};
    const auto start = [&](int slice) {
      start_slice(slices[slice % 2], weights_, slice, /*reuses_registers=*/slice >= 2);
    };
    start(0);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Slice& sums = slices[slice % 2];
      if (slice + 1 < kSlices) {
        start(slice + 1);
        finish_gemms<1>(sums);
      } else {
        before_last();
        finish_gemms<kGroupsAfter>(sums);
        shared_.value_pipeline.release(at);
      }
      add_slice(sums, slice, {softmax_.correction(0), softmax_.correction(1)});
    }
  }

  FLASH_DEVICE void start_slice(Slice& sums, const typename Softmax::Weights& weights, int slice,
                                bool reuses_registers) {
    // The panels' rows follow each other, as the channels do.
    const auto values = values_.from(slice * kSliceColumns);
    // Always true. If ptxas knew that, it would put off the additions from this slice's registers,
    // take others, and spill.
    const bool fresh = !reuses_registers || params_.problem.heads > 0;
    start_fp8_gemm<Config::kColumns>(sums, weights, values, fresh);
  }

  FLASH_DEVICE void add_slice(Slice& sums, int slice, const float (&corrections)[2]) {
    sums.each([&](float sum, Slot slot) {
      float& total = out_.values[slice * Slice::kSize + slot.index];
      total = fmaf(total, corrections[slot.half], sum);
    });
    ptx::pin(out_.values);
  }

  FLASH_DEVICE void advance() {
    values_ = shared_.v[at_.stage].rows();
    at_.advance();
  }

  FLASH_DEVICE void await_values(PipelineState<Config::kStages> at) {
    storage_.transposed_pipeline.await_full(at);
  }

  // False if the step at hand says to stop instead.
  FLASH_DEVICE bool open_tile() {
    if (shared_.steps[at_.stage].read().has(Step::kStop)) return false;
    ++serial_;
    shared_.query_pipelines[consumer()].await_full(query_at_);
    return true;
  }

  FLASH_DEVICE void start_scores(Scores& scores) {
    scores = {};
    const auto queries = shared_.q[consumer()][query_at_.stage].rows();
    start_fp8_gemm<Config::kHeadDim>(scores, queries, shared_.k[at_.stage].rows(), /*fresh=*/true);
  }

  FLASH_DEVICE void reset() {
    out_.clear();
    const auto descales = Tiles::descales(params_, shared_.work[serial_]);
    softmax_.reset(params_.scale_log2 * descales.of_scores());
  }

  FLASH_DEVICE void store_tile(int serial) {
    const auto& work = shared_.work[serial];
    const float descale = Tiles::descales(params_, work).of_values();
    const auto closed = Tiles::close(softmax_, params_, work, warp_row());
    __syncwarp();
    out_.scale_rows({descale * softmax_.unit(0), descale * softmax_.unit(1)});
    Tiles::store(out_, closed, params_, shared_, work, warp_row());
    __syncwarp();
  }

  const Params& params_;
  Storage& storage_;
  typename Tiles::Storage& shared_;
  const int warp_;
  PipelineState<Config::kStages> at_;
  PipelineState<Config::kResidentStages> query_at_;
  int serial_ = -1;  // of the tile whose scores are at hand
  // Of the last step. Working it out from `at_` would delay a step's first GEMM.
  decltype(shared_.v[0].rows()) values_;
  Softmax softmax_;
  typename Softmax::Weights weights_;
  Fragment<Config::kValueDim> out_;
};

}  // namespace flash::sm90
