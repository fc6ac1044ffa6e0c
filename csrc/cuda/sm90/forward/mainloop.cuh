// Step j starts the GEMMs S(j) = Q K(j)' and O += P(j-1) V(j-1) together, and computes the softmax
// of S(j) under the other consumers' GEMMs. The loop runs straight across tile boundaries: a new
// tile's first scores overlap the old tile's last values, and the epilogue takes the place of
// rescaling O.
//
// `Tiles` says what a tile's rows are, and has the epilogue: WholeTiles, SplitTiles or
// WidenedTiles.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/score_options.cuh"

namespace flash::sm90 {

template <class Config, class Tiles>
class ForwardConsumer {
  using Params = typename Tiles::Params;
  using Storage = typename Tiles::Storage;
  using Operand = typename Config::Operand;
  static_assert(OnlineSoftmax::kFitsIn<Operand>);
  using Scores = Fragment<Config::kColumns>;
  using Weights = PackedFragment<Config::kColumns>;
  using Output = Fragment<Config::kValueDim>;
  // One instruction may have no more registers than the launch gave each thread.
  static constexpr int kWidestGemm = Config::kWidens ? 128 : 256;

 public:
  FLASH_DEVICE ForwardConsumer(const Params& params, Storage& shared, int warp)
      : params_(params), shared_(shared), consumer_(warp / 4), warp_row_(16 * warp) {}

  FLASH_DEVICE void run() {
    shared_.key_pipeline.await_full(at_);
    if (!open_tile()) return;
    const PingPong<Config> ping_pong(consumer_);
    Scores scores;
    Output out;
    out.clear();

    ping_pong.take();
    start_scores(scores);
    ping_pong.pass();
    Step step = shared_.steps[at_.stage].read();
    const EarlyMask<Config> first_mask(block_of(step), params_.problem, step);
    finish_gemms<0>(scores);
    release_keys(step);
    softmax_.reset();
    Weights weights;
    float unused[2];
    weigh(weights, scores, step, first_mask, unused, [] {});
    at_.advance();
    shared_.key_pipeline.await_full(at_);

    bool out_is_fresh = true;
    while (true) {
      if constexpr (Config::kFastLoop) {
        int left = step.fast_steps_after;
        if (Tiles::kMayBeIdle && step.has(Step::kFirstWarpIdle << 4 * consumer_)) {
          for (; left > 0; --left) sit_out_fast_step(ping_pong);
        }
        bool rises = false;
#pragma unroll 1
        for (; left > 0; --left) {
          step.column -= Config::kColumns;
          rises = take_fast_step(scores, weights, out, out_is_fresh, step, rises, ping_pong);
          out_is_fresh = false;
        }
      }
      const bool new_tile = step.has(Step::kEndsTile);
      const auto last_scale = scale_log2();
      if (new_tile && !open_tile()) break;

      step = shared_.steps[at_.stage];
      ping_pong.take();
      start_scores(scores);
      start_values(out, weights, out_is_fresh);
      ping_pong.pass();
      step = step.read();

      typename Tiles::Closed closed;
      if (new_tile) closed = close_softmax(serial_ - 1, last_scale);
      const EarlyMask<Config> mask(block_of(step), params_.problem, step);
      finish_gemms<1>(scores);
      release_keys(step);
      float row_factors[2] = {1.f, 1.f};  // or they would hold registers all the way round
      const bool rescale = weigh(weights, scores, step, mask, row_factors, [&] {
        finish_gemms<0>(out);
        shared_.value_pipeline.release(at_.previous());
      });
      at_.advance();
      shared_.key_pipeline.await_full(at_);

      if (new_tile) {
        store_out(out, serial_ - 1, closed);
      } else if (rescale) {
        out.scale_rows(row_factors);
      }
      out_is_fresh = new_tile;
    }

    start_values(out, weights, out_is_fresh);
    const auto closed = close_softmax(serial_, scale_log2());
    finish_gemms<0>(out);
    store_out(out, serial_, closed);
    ptx::wait_for_bulk_reads();
    ping_pong.end();
  }

 private:
  // Most steps have no mask, and neither begin nor end a tile. Nothing is then read from the
  // producer, and every branch is one that is seldom taken. Returns whether the pivots moved: while
  // scores keep rising, each bet on them would be lost.
  FLASH_DEVICE bool take_fast_step(Scores& scores, Weights& weights, Output& out, bool out_is_fresh,
                                   Step step, bool rises, const PingPong<Config>& ping_pong) {
    const auto previous = at_.previous();
    const bool has_values = shared_.value_pipeline.is_full(previous);
    ping_pong.take();
    start_scores(scores);
    if (!has_values) shared_.value_pipeline.await_full(previous);
    start_accumulating<kWidestGemm>(out, weights, shared_.v[previous.stage].columns(),
                                    out_is_fresh);
    ping_pong.pass();

    const SoleOption<Config> option(params_.problem, block_of(step));
    // Under the GEMMs. A branch after them would keep the exponentials from starting early.
    if (rises) return end_fast_step<true>(scores, weights, out, option);
    return end_fast_step<false>(scores, weights, out, option);
  }

  template <bool kFollows>
  FLASH_DEVICE bool end_fast_step(Scores& scores, Weights& weights, Output& out,
                                  const SoleOption<Config>& option) {
    const auto previous = at_.previous();
    finish_gemms<1>(scores);
    shared_.key_pipeline.release(at_);
    at_.advance();
    const bool has_keys = shared_.key_pipeline.is_full(at_);
    option.apply(scores);
    // Its branch keeps all before it under the second GEMM.
    const auto await_free_weights = [&] {
      if (!has_keys) shared_.key_pipeline.await_full(at_);
      finish_gemms<0>(out);
      shared_.value_pipeline.release(previous);
    };
    float correction[2] = {1.f, 1.f};
    bool moved;
    if constexpr (kFollows) {
      moved = softmax_.follow(scores, scale_log2(), correction);
      await_free_weights();
      softmax_.exponentiate(scores, scale_log2());
      round(weights, scores);
    } else {
      constexpr int kEarly = SoleOption<Config>::kExists ? 0 : Config::kTiling.early_exponentials;
      moved =
          speculate<kEarly>(weights, scores, /*followed=*/false, correction, await_free_weights);
    }
    if (moved) out.scale_rows(correction);
    return moved;
  }

  // A consumer without rows leaves the tensor cores to the others.
  FLASH_DEVICE void sit_out_fast_step(const PingPong<Config>& ping_pong) {
    ping_pong.take();
    ping_pong.pass();
    shared_.key_pipeline.release(at_);
    shared_.value_pipeline.await_full(at_.previous());
    shared_.value_pipeline.release(at_.previous());
    at_.advance();
    shared_.key_pipeline.await_full(at_);
  }

  // False if the step at hand says to stop instead.
  FLASH_DEVICE bool open_tile() {
    if (shared_.steps[at_.stage].read().has(Step::kStop)) return false;
    ++serial_;
    shared_.query_pipelines[consumer_].await_full(query_at_);
    if constexpr (Config::kWidens) {
      row_scales_ =
          Tiles::open(shared_.q[consumer_][query_at_.stage], params_, shared_.work[serial_]);
    }
    return true;
  }

  FLASH_DEVICE auto scale_log2() const {
    if constexpr (Config::kWidens) {
      return row_scales_;
    } else {
      return params_.scale_log2;
    }
  }

  FLASH_DEVICE void start_scores(Scores& scores) {
    start_gemm<Config::kHeadDim>(scores, shared_.q[consumer_][query_at_.stage].rows(),
                                 shared_.k[at_.stage].rows());
  }

  FLASH_DEVICE void release_keys(Step step) {
    shared_.key_pipeline.release(at_);
    if (step.has(Step::kEndsTile)) {
      shared_.query_pipelines[consumer_].release(query_at_);
      query_at_.advance();
    }
  }

  FLASH_DEVICE bool is_idle(Step step) const {
    return Config::kTiling.skips_idle_warps && step.has(Step::kFirstWarpIdle << warp_row_ / 16);
  }

  static FLASH_DEVICE void round(Weights& weights, const Scores& exact) {
    weights = exact.template pack<Operand>();
    ptx::pin(weights.words);  // so that the rounding interleaves with the exponentials
  }

  template <int kEarly, class Pause>
  FLASH_DEVICE bool speculate(Weights& weights, Scores& scores, bool followed,
                              float (&correction)[2], Pause pause) {
    return softmax_.speculate<kEarly>(scores, scale_log2(), followed, correction, pause,
                                      [&](const Scores& exact) { round(weights, exact); });
  }

  // Turns any step's scores into weights. Returns whether the output so far needs `correction`.
  template <class AwaitWeights>
  FLASH_DEVICE bool weigh(Weights& weights, Scores& scores, Step step,
                          const EarlyMask<Config>& mask, float (&correction)[2],
                          AwaitWeights await_free_weights) {
    if constexpr (Config::kGeneral) shared_.option_pipeline.await_full(at_);
    if (is_idle(step)) {
      if constexpr (Config::kGeneral) shared_.option_pipeline.release(at_);
      await_free_weights();
      // Zeros that the compiler cannot see, or it would set them before the branch.
#pragma unroll
      for (uint32_t& word : weights.words) word = step.flags & Step::kStop;
      return false;
    }
    const auto scale = scale_log2();
    SoleOption<Config>(params_.problem, block_of(step)).apply(scores);
    if constexpr (EarlyMask<Config>::kExists) {
      mask.apply(scores, step);
    } else {
      Tiles::prepare(scores, block_of(step), params_, shared_, at_.stage, step, warp_row_);
    }
    constexpr bool kSpeculates = Config::kTiling.speculates && !Config::kFastLoop;
    const bool drops = Config::kGeneral && params_.problem.rng_state;
    const bool follows = !kSpeculates || drops || !softmax_.is_settled();
    bool moved = follows && softmax_.follow(scores, scale, correction);
    await_free_weights();

    // Each branch has its own exponentials, so that they interleave with what follows them.
    if (drops) {
      softmax_.exponentiate(scores, ptx::opaque(of_row(scale, 0)));  // or the branches are merged
      apply_dropout<Config>(scores, block_of(step), params_, shared_, at_.stage);
      round(weights, scores);
      softmax_.pin_sums();
    } else if constexpr (kSpeculates) {
      moved |= speculate<0>(weights, scores, follows, correction, [] {});
    } else {
      softmax_.exponentiate(scores, scale);
      round(weights, scores);
    }
    if constexpr (Config::kGeneral) shared_.option_pipeline.release(at_);
    return moved;
  }

  FLASH_DEVICE auto block_of(Step step) const {
    return Tiles::block(params_, shared_.work[serial_].tile, step, warp_row_);
  }

  FLASH_DEVICE void start_values(Output& out, Weights& weights, bool out_is_fresh) {
    const auto at = at_.previous();
    shared_.value_pipeline.await_full(at);
    start_accumulating<kWidestGemm>(out, weights, shared_.v[at.stage].columns(), out_is_fresh);
  }

  // The first half of the epilogue, which readies the softmax for the next tile.
  FLASH_DEVICE auto close_softmax(int serial, auto scale) {
    typename Tiles::Closed closed;
    if constexpr (Config::kWidens) {
      closed = Tiles::close(softmax_, scale);
    } else {
      closed = Tiles::close(softmax_, params_, shared_.work[serial], warp_row_);
    }
    softmax_.reset();
    __syncwarp();
    return closed;
  }

  FLASH_DEVICE void store_out(Output& out, int serial, const typename Tiles::Closed& closed) {
    Tiles::store(out, closed, params_, shared_, shared_.work[serial], warp_row_);
    __syncwarp();
  }

  const Params& params_;
  Storage& shared_;
  const int consumer_, warp_row_;
  PipelineState<Config::kStages> at_;
  PipelineState<Config::kResidentStages> query_at_;
  int serial_ = -1;  // of the tile whose scores are at hand
  OnlineSoftmax softmax_;
  RowValues<float> row_scales_;  // over an e4m3 cache
};

}  // namespace flash::sm90
