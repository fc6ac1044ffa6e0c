// The forward pass. Each consumer warpgroup holds 64 queries and streams blocks of keys and values.
//
// Step j starts S(j) = Q K(j)' and O += P(j-1) V(j-1) together, and computes the softmax of S(j)
// under the other consumers' products. The loop runs straight across tile boundaries: a new tile's
// first scores overlap the old tile's last values, and storing O takes the place of rescaling it.
#pragma once

#include "cuda/finish_rows.cuh"
#include "cuda/sm90/forward_producer.cuh"
#include "cuda/store_rows.cuh"

namespace flash::sm90 {

template <class V>
class ForwardConsumer {
  using Element = typename V::Element;
  using Scores = Fragment<V::kColumns>;
  using Weights = PackedFragment<V::kColumns>;
  using Output = Fragment<V::kValueDim>;

 public:
  FLASH_DEVICE ForwardConsumer(const ForwardParams& params, ForwardShared<V>& shared, int warp)
      : params_(params), shared_(shared), consumer_(warp / 4), warp_row_(16 * warp) {}

  FLASH_DEVICE void run() {
    shared_.key_ring.await_full(at_);
    if (!open_tile()) return;
    const Turns<V> turns(consumer_);
    Scores scores;
    Output out;
    out.clear();
    float row_factors[2];

    turns.take();
    start_scores(scores);
    turns.pass();
    Step step = shared_.steps[at_.stage].read();
    finish_products<0>(scores);
    release_keys(step);
    softmax_.reset();
    Weights weights;
    weigh(weights, scores, step, row_factors, [] {});
    at_.advance();
    shared_.key_ring.await_full(at_);

    bool out_is_fresh = true;
    while (true) {
      if constexpr (V::kPlainLoop) {
#pragma unroll 1
        for (int left = step.plain_steps_after; left > 0; --left) {
          take_plain_step(scores, weights, out, out_is_fresh, turns);
          out_is_fresh = false;
        }
      }
      const bool new_tile = step.has(Step::kEndsTile);
      if (new_tile && !open_tile()) break;

      step = shared_.steps[at_.stage];
      turns.take();
      start_scores(scores);
      start_values(out, weights, out_is_fresh);
      turns.pass();
      step = step.read();

      float normalisers[2];
      if (new_tile) close_softmax(shared_.work[serial_ - 1], normalisers);
      finish_products<1>(scores);
      release_keys(step);
      const bool rescale = weigh(weights, scores, step, row_factors, [&] {
        finish_products<0>(out);
        shared_.value_ring.release(at_.previous());
      });
      at_.advance();
      shared_.key_ring.await_full(at_);

      if (new_tile) {
        store_out(out, shared_.work[serial_ - 1], normalisers);
      } else if (rescale) {
        out.scale_rows(row_factors);
      }
      out_is_fresh = new_tile;
    }

    start_values(out, weights, out_is_fresh);
    close_softmax(shared_.work[serial_], row_factors);
    finish_products<0>(out);
    store_out(out, shared_.work[serial_], row_factors);
    ptx::wait_for_bulk_reads();
    turns.end();
  }

 private:
  // Most steps have no mask, and neither begin nor end a tile. Nothing is then read from the
  // producer, and every branch is one that is seldom taken.
  FLASH_DEVICE void take_plain_step(Scores& scores, Weights& weights, Output& out,
                                    bool out_is_fresh, const Turns<V>& turns) {
    const auto previous = at_.previous();
    const bool has_values = shared_.value_ring.is_full(previous);
    turns.take();
    start_scores(scores);
    if (!has_values) shared_.value_ring.await_full(previous);
    start_accumulating<Element>(out, weights, shared_.v[previous.stage].columns(), out_is_fresh);
    turns.pass();

    finish_products<1>(scores);
    shared_.key_ring.release(at_);
    at_.advance();
    finish_products<0>(out);
    shared_.value_ring.release(previous);
    const bool has_keys = shared_.key_ring.is_full(at_);
    float correction[2];
    if (speculate(weights, scores, /*followed=*/false, correction)) out.scale_rows(correction);
    if (!has_keys) shared_.key_ring.await_full(at_);
  }

  // False if the step at hand says to stop instead.
  FLASH_DEVICE bool open_tile() {
    if (shared_.steps[at_.stage].read().has(Step::kStop)) return false;
    ++serial_;
    shared_.query_rings[consumer_].await_full(query_at_);
    return true;
  }

  FLASH_DEVICE void start_scores(Scores& scores) {
    start_product<Element, V::kHeadDim>(scores, shared_.q[consumer_][query_at_.stage].rows(),
                                        shared_.k[at_.stage].rows());
  }

  FLASH_DEVICE void release_keys(Step step) {
    shared_.key_ring.release(at_);
    if (step.has(Step::kEndsTile)) {
      shared_.query_rings[consumer_].release(query_at_);
      query_at_.advance();
    }
  }

  FLASH_DEVICE bool is_idle(Step step) const {
    return V::kTiling.skips_idle_warps && step.has(Step::kFirstWarpIdle << warp_row_ / 16);
  }

  static FLASH_DEVICE void round(Weights& weights, const Scores& exact) {
    weights = exact.template pack<Element>();
    ptx::pin(weights.words);  // so that the rounding interleaves with the exponentials
  }

  FLASH_DEVICE bool speculate(Weights& weights, Scores& scores, bool followed,
                              float (&correction)[2]) {
    return softmax_.speculate(scores, scale_log2<V>(params_), followed, correction,
                              [&](const Scores& exact) { round(weights, exact); });
  }

  // Turns any step's scores into weights. Returns whether the output so far needs `correction`.
  template <class AwaitWeights>
  FLASH_DEVICE bool weigh(Weights& weights, Scores& scores, Step step, float (&correction)[2],
                          AwaitWeights await_free_weights) {
    if (is_idle(step)) {
      await_free_weights();
      // Zeros that the compiler cannot see, or it would set them before the branch.
#pragma unroll
      for (uint32_t& word : weights.words) word = step.flags & Step::kStop;
      return false;
    }
    const float scale = scale_log2<V>(params_);
    if constexpr (V::kGeneral) shared_.option_ring.await_full(at_);
    prepare_scores<V>(scores, block_of(step), params_, shared_, at_.stage, step, warp_row_,
                      [](Slot, float) {});
    constexpr bool kSpeculates = V::kTiling.speculates && !V::kPlainLoop;
    const bool drops = V::kGeneral && params_.problem.rng_state;
    const bool follows = !kSpeculates || drops || !softmax_.is_settled();
    bool moved = follows && softmax_.follow(scores, scale, correction);
    await_free_weights();

    // Each branch has its own exponentials, so that they interleave with what follows them.
    if (drops) {
      softmax_.exponentiate(scores, ptx::opaque(scale));  // or the branches are merged
      apply_dropout<V>(scores, block_of(step), params_, shared_, at_.stage);
      round(weights, scores);
      softmax_.pin_sums();
    } else if constexpr (kSpeculates) {
      moved |= speculate(weights, scores, follows, correction);
    } else {
      softmax_.exponentiate(scores, scale);
      round(weights, scores);
    }
    if constexpr (V::kGeneral) shared_.option_ring.release(at_);
    return moved;
  }

  FLASH_DEVICE BlockOf<V> block_of(Step step) const {
    return {params_.problem, shared_.work[serial_].tile, step.head, warp_row_, step.column};
  }

  FLASH_DEVICE void start_values(Output& out, Weights& weights, bool out_is_fresh) {
    const auto at = at_.previous();
    shared_.value_ring.await_full(at);
    start_accumulating<Element>(out, weights, shared_.v[at.stage].columns(), out_is_fresh);
  }

  // Stores the tile's LSE and readies the softmax for the next tile.
  FLASH_DEVICE void close_softmax(const Work& work, float (&normalisers)[2]) {
    finish_rows<V>(softmax_, params_, work, warp_row_, normalisers);
    softmax_.reset();
    __syncwarp();
  }

  FLASH_DEVICE void store_out(Output& out, const Work& work, const float (&normalisers)[2]) {
    const auto [tile, head] = work;
    const int row = tile.row + warp_row_;
    if (row < 0) return;
    out.scale_rows(normalisers);
    if constexpr (V::kTiling.staged_output) {
      ptx::wait_for_bulk_reads();
      __syncwarp();
      send_rows<Element>(out, shared_.out[warp_row_ / 16], params_.out,
                         stored_rows(tile, head, warp_row_));
    } else {
      const HeadTensor& to = params_.out.tensor;
      store_rows(out,
                 static_cast<Element*>(to.data) + to.offset(tile.batch, tile.row_start + row, head),
                 to.row_stride, tile.row_capacity - row, params_.problem.value_dim);
    }
    __syncwarp();
  }

  const ForwardParams& params_;
  ForwardShared<V>& shared_;
  const int consumer_, warp_row_;
  Cursor<V::kStages> at_;
  Cursor<V::kResidentStages> query_at_;
  int serial_ = -1;  // of the tile whose scores are at hand
  OnlineSoftmax softmax_;
};

template <class V>
__global__ void __launch_bounds__(V::kTiling.threads(), 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  run_roles<V, ForwardShared<V>, ForwardProducer, ForwardConsumer>(params);
}

template <class V>
Kernel describe_forward(const char* name) {
  return V::template describe<ForwardShared<V>>(name,
                                                reinterpret_cast<const void*>(forward_kernel<V>));
}

}  // namespace flash::sm90
