// The mainloop of the single pass: a consumer sums dK and dV for 64 keys of its own, and takes a
// piece of every step's dQ.
//
// dQ needs both consumers' dS. If each waited for the other's, they would run in step, and the
// tensor cores would idle through both softmaxes. So the leader's dQ lags by a step, and the two
// stay half a step apart. A bracket is a turn, which may also end before S:
//
//   leader     dV dK [dQ(j-1) S dP]  P dS(j+1)      dV dK [dQ(j) S dP]
//   follower         P dS(j)   dV dK [dQ(j) S dP]  P dS(j+1)
//
// A consumer publishes its dS before it takes a turn, and finishes its dQ before it passes the turn
// on. So both halves of a dS have arrived before a GEMM reads them, and both GEMMs have ended
// before the step after the next overwrites them. A consumer's own four warps need no barrier for
// that: they issue dP together, each after its wait for dQ.
#pragma once

#include "cuda/sm90/backward/differentiation.cuh"
#include "cuda/sm90/backward/epilogue.cuh"

namespace flash::sm90 {

template <class Config>
class FusedConsumer {
  static_assert(Config::kSinglePass);
  using Element = typename Config::Operand;
  using Scores = Fragment<Config::kColumns>;
  using QuerySum = typename QueryGradient<Config, BackwardStorage<Config>>::Sum;

  struct Sums {
    Fragment<Config::kHeadDim> keys;
    Fragment<Config::kValueDim> values;
  };

  struct Factors {
    PackedFragment<Config::kColumns> weights, score_gradients;
  };

 public:
  FLASH_DEVICE FusedConsumer(const BackwardParams& params, BackwardStorage<Config>& shared,
                             int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        ping_pong_(warp / 4),
        inputs_(shared, warp / 4 * kWarpgroupRows),
        dq_(shared, warp) {}

  FLASH_DEVICE void run() {
    Sums sums;
    sums.keys.clear();
    sums.values.clear();
    // Between tiles, the leader holds the turn.
    if (leads()) ping_pong_.take();
    while (inputs_.await_tile()) {
      Factors factors;
      bool ends_tile = begin_tile(factors), fresh = true;
      for (; !ends_tile; fresh = false) ends_tile = take_step(sums, factors, fresh);
      end_tile(sums, factors, fresh);
    }
    ptx::wait_for_bulk_reads();
  }

 private:
  FLASH_DEVICE bool leads() const { return warp_ < 4; }

  // This and the next two return whether the step that `factors` now belong to is the tile's last.
  FLASH_DEVICE bool begin_tile(Factors& factors) {
    Scores weights, gradients;
    if (!leads()) ping_pong_.take();
    inputs_.start_scores(weights);
    inputs_.await_value();
    inputs_.start_weight_gradients(gradients);
    ping_pong_.pass();
    dq_.begin_tile(inputs_.work().tile);
    return differentiate(factors, weights, gradients, inputs_.step());
  }

  FLASH_DEVICE bool take_step(Sums& sums, Factors& factors, bool fresh) {
    QuerySum piece;
    Scores weights, gradients;
    Step step;
    const bool has_piece = !(leads() && fresh);
    if constexpr (Config::kTiling.stages_under_sums) {
      // Narrow S and dP use all of shared memory's bandwidth. dK leaves half of it for staging.
      inputs_.start_value_sum(sums.values, factors.weights, fresh);
      take_turn_and_start(piece);
      inputs_.start_score_sum(sums.keys, factors.score_gradients, fresh);
      dq_.await_writer();
      finish_gemms<1>(sums.values, piece);
      inputs_.release_value();
      if (has_piece) dq_.stage(piece);
      ping_pong_.pass();
      finish_gemms<0>(sums.keys);
      inputs_.release_step();
      inputs_.await_step();
      step = inputs_.step();
      inputs_.start_scores(weights);
      inputs_.await_value();
      inputs_.start_weight_gradients(gradients);
    } else {
      // The softmax sets the pace, so S starts as early as the registers allow.
      start_sums(sums, piece, factors, fresh);
      inputs_.await_step();
      inputs_.start_scores(weights);
      step = inputs_.step();
      dq_.await_writer();
      finish_gemms<1>(piece);
      if (has_piece) dq_.stage(piece);
      inputs_.await_value();
      inputs_.start_weight_gradients(gradients);
      ping_pong_.pass();
    }
    return differentiate(factors, weights, gradients, step);
  }

  FLASH_DEVICE bool differentiate(Factors& factors, Scores& weights, Scores& gradients, Step step) {
    Differentiation<Config>(params_, shared_, inputs_, step, 16 * warp_)
        .run(weights, gradients, inputs_.statistics(), [] {});
    factors = {weights.template pack<Element>(), gradients.template pack<Element>()};
    dq_.share(factors.score_gradients);
    ptx::pin(factors.weights.words);
    return step.has(Step::kEndsTile);
  }

  // Takes a turn, and leaves only `piece` running.
  FLASH_DEVICE void start_sums(Sums& sums, QuerySum& piece, Factors& factors, bool fresh) {
    inputs_.start_value_sum(sums.values, factors.weights, fresh);
    inputs_.start_score_sum(sums.keys, factors.score_gradients, fresh);
    finish_gemms<1>(sums.values);
    inputs_.release_value();
    take_turn_and_start(piece);
    finish_gemms<1>(sums.keys);
    inputs_.release_step();
  }

  // In a tile's first turn the leader has no whole dS yet, and discards the GEMM. A branch
  // around it would make ptxas serialise all the others.
  FLASH_DEVICE void take_turn_and_start(QuerySum& piece) {
    ptx::publish_to_async_proxy();
    ping_pong_.take();
    dq_.start(piece, inputs_.resident_score());
  }

  FLASH_DEVICE void end_tile(Sums& sums, Factors& factors, bool fresh) {
    QuerySum piece;
    start_sums(sums, piece, factors, fresh);
    finish_gemms<0>(piece);
    ping_pong_.pass();
    if (leads()) {
      if (!fresh) stage(piece);
      take_turn_and_start(piece);
      finish_gemms<0>(piece);
    }
    inputs_.release_resident();
    stage(piece);
    store_resident_gradients<Config>(sums.keys, sums.values, params_, inputs_, 16 * warp_,
                                     dq_.lend_staging());
  }

  FLASH_DEVICE void stage(const QuerySum& piece) {
    dq_.await_writer();
    dq_.stage(piece);
  }

  const BackwardParams& params_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const PingPong<Config> ping_pong_;
  BackwardInputs<Config> inputs_;
  QueryGradient<Config, BackwardStorage<Config>> dq_;
};

}  // namespace flash::sm90
