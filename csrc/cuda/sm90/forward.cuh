// The forward pass. Each consumer warpgroup holds 64 queries and streams blocks of keys and values.
//
// Barriers:
//
//   pipeline  holds                      filled by       released by
//   tile      the next Work              scheduler warp  the loader, to ask for another
//   queries   one warpgroup's rows of Q  loader          a consumer warp, after the tile's last S
//   keys      K(j) and its Step          loader          a consumer warp, after S(j)
//   options   bias and dropout keys      options warp    a consumer warp, after softmax j
//   values    V(j)                       loader          a consumer warp, after P(j) V(j)
#pragma once

#include "cuda/common/finish_rows.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/score_options.cuh"

namespace flash::sm90 {

// ---- Storage ----

template <class Config>
struct ForwardStorage {
  using QueryTile = SharedTile<typename Config::Query, kWarpgroupRows, Config::kHeadDim>;
  using KeyTile = SharedTile<typename Config::KeyValue, Config::kColumns, Config::kHeadDim>;
  using ValueTile = SharedTile<typename Config::KeyValue, Config::kColumns, Config::kValueDim>;
  using OutputTile = WarpTile<typename Config::Output, Config::kValueDim>;

  QueryTile q[Config::kConsumers][Config::kResidentStages];
  KeyTile k[Config::kStages];
  ValueTile v[Config::kStages];
  Optional<Config::kTiling.staged_output, OutputTile[Config::kConsumerWarps]> out;
  OptionalBias<Config> bias;
  OptionalValues<Config> options;
  Optional<Config::kGeneral, int[Config::kConsumerWarps]> coming_bias;
  Step steps[Config::kStages];
  WorkBoard work;

  Pipeline<1> tile_pipeline;
  Pipeline<Config::kResidentStages> query_pipelines[Config::kConsumers];
  Pipeline<Config::kStages> key_pipeline, option_pipeline, value_pipeline;

  FLASH_DEVICE void init_barriers() {
    if constexpr (Config::kGeneral) {
      for (int& column : coming_bias) column = WarpsBias<Config>::kNothing;
    }
    tile_pipeline.init(1, 1);
    for (auto& pipeline : query_pipelines) pipeline.init(1, 4);
    // The options warp reads the steps too.
    key_pipeline.init(1, Config::kConsumerWarps + Config::kGeneral);
    option_pipeline.init(1, Config::kConsumerWarps);
    value_pipeline.init(1, Config::kConsumerWarps);
  }
};

// ---- Producer ----

// A late load stalls the consumers, so the loader leaves all slow work to two other warps.

inline constexpr int kNoUnit = -1;  // marks the end of the tiles

// What a warp's rows of a tile stand for.
struct RowPlace {
  int token, head;  // the former counted within the tile
};

template <class Config>
FLASH_DEVICE RowPlace place_of(const ForwardParams& params, int unit, int row) {
  if constexpr (!Config::kPacksHeads) return {row, unit};
  const int heads = params.schedule.heads_per_unit;
  const auto [member, token] = params.tile_tokens.divide(row);
  return {token, unit * heads + lesser(member, heads - 1)};
}

// Calls visit(row, its rows) for each box of a consumer's queries.
template <class Config, class Visit>
FLASH_DEVICE void each_query_box(const ForwardParams& params, const Work& work, int consumer,
                                 Visit visit) {
  const int box_rows = Config::kPacksHeads ? params.query_box_rows : kWarpgroupRows;
#pragma unroll 1
  for (int row = 0; row < kWarpgroupRows; row += box_rows) {
    const auto [token, head] = place_of<Config>(params, work.unit, consumer * kWarpgroupRows + row);
    HeadRows rows = resident_rows(work.tile, head);
    rows.count -= token;
    visit(row, rows);
  }
}

// Queries come from DRAM, and their buffers are the last to come free.
template <class Config>
FLASH_DEVICE void prefetch_queries(const ForwardParams& params, const Work& work) {
  if (ptx::elect_one()) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      each_query_box<Config>(params, work, consumer, [&](int, HeadRows rows) {
        ForwardStorage<Config>::QueryTile::prefetch(params.resident[0], rows);
      });
    }
  }
  __syncwarp();
}

// What the loader and the consumers first read of a tile's Mask, which they would wait for in turn.
template <class Config>
FLASH_DEVICE void prefetch_mask(const ForwardParams& params, const Work& work) {
  constexpr int kCell = CellMask::kCell;
  const auto& [tile, head] = work;
  const BlockMaps& maps = params.schedule.maps;
  if (!Config::kCells || !maps.words) return;
  const int map = maps.index(tile.batch, head, unsigned(tile.row) / Config::kRows);
  const int block = greater(maps.summaries[map].hull.end - 1, 0);
  ptx::prefetch_to_l1(maps.words_of(map) + block / 32);
  const int down = ceil_div(params.problem.queries.rows, kCell);
  const int64_t row = int64_t{map / params.schedule.tiles_per_sequence} * down +
                      lesser(tile.row / kCell + lane() % Config::kConsumers, down - 1);
  ptx::prefetch_to_l1(params.problem.mask.cells + row * ceil_div(params.problem.keys.rows, kCell) +
                      block * Config::kColumns / kCell);
}

// The scheduler warp. Finding a tile takes about as long as a step, which the loader cannot spare.
template <class Config>
FLASH_DEVICE void schedule_tiles(const ForwardParams& params, ForwardStorage<Config>& shared) {
  TileScheduler scheduler(params);
  PipelineState<1> at;
  for (unsigned serial = 0;; ++serial) {
    Work work{.unit = kNoUnit};
    const bool found =
        params.schedule.is_unlisted()
            ? serial == 0 && find_unlisted_work(params.problem, params.schedule, work)
            : scheduler.current<Config::kCells>(work);
    if (lane() == 0) shared.work[serial] = work;
    arrive_as_warp(shared.tile_pipeline.full(at));
    if (!found) return;
    if (serial > 0) prefetch_queries<Config>(params, work);
    prefetch_mask<Config>(params, work);
    at.advance();
    shared.tile_pipeline.await_empty(at);
    scheduler.advance();
  }
}

// The options warp, which only a general kernel has.
template <class Config>
FLASH_DEVICE void load_options(const ForwardParams& params, ForwardStorage<Config>& shared) {
  const auto await_step = [&](auto at) { shared.key_pipeline.await_full(at); };
  follow_steps<Config>(shared, await_step, [&](auto at, Step step, const Tile& tile) {
    shared.key_pipeline.release(at);
    shared.option_pipeline.await_empty(at);
    shared.options[at.stage].prepare(params.problem, tile, step);
    shared.option_pipeline.fill(at, staged_bias_bytes<Config>(params), [&](ptx::Barrier& landed) {
      load_bias<Config>(params, shared, at.stage, tile, step, landed);
    });
    __syncwarp();
  });
}

template <class Config>
class ForwardLoader {
  using Storage = ForwardStorage<Config>;
  using KeyValue = typename Config::KeyValue;
  static constexpr int kNotice = 2;  // the steps that the scheduler warp gets to find a tile

  struct Blocks {
    ptx::Corner keys, values;
  };

 public:
  FLASH_DEVICE ForwardLoader(const ForwardParams& params, Storage& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  FLASH_DEVICE void run() {
    for (PipelineState<1> tile_at;; tile_at.advance()) {
      shared_.tile_pipeline.await_full(tile_at);
      walker_.next_tile();
      if (uniform(walker_.work().unit) == kNoUnit) break;
      const Blocks first = blocks_at(walker_.streamed_rows({}));
      unread_steps_ = 0;
      walker_.template for_each_step<kNotice>(
          [&] { shared_.tile_pipeline.release(tile_at); },
          [&](Step step, bool is_first) { load_step(step, is_first, blocks_of(step, first)); });
    }
    shared_.key_pipeline.await_empty(at_);
    post({Step::kStop});
    arrive_as_warp(shared_.key_pipeline.full(at_));
    if (owes_values_) load_owed_values();
  }

 private:
  // In the order in which buffers come free, so that no load waits behind a later one. That leaves
  // V a step behind K.
  FLASH_DEVICE void load_step(Step step, bool is_first, Blocks blocks) {
    shared_.key_pipeline.await_empty(at_);
    if (unread_steps_ <= 0) post(step);
    unread_steps_ = step.fast_steps_after;
    load(shared_.k, shared_.key_pipeline, at_, params_.streamed[0], blocks.keys);
    if (owes_values_) load_owed_values();
    if (is_first) load_queries();
    owed_block_ = blocks.values;
    owes_values_ = true;
    at_.advance();
  }

  FLASH_DEVICE Blocks blocks_at(HeadRows rows) const {
    return {rows.corner_in<KeyValue>(params_.streamed[0]),
            rows.corner_in<KeyValue>(params_.streamed[1])};
  }

  // `first` is where the tile's column 0 lies.
  static FLASH_DEVICE Blocks blocks_of(Step step, Blocks first) {
    first.keys.x1 += step.column;
    first.values.x1 += step.column;
    return first;
  }

  FLASH_DEVICE void post(Step step) {
    if (lane() == 0) shared_.steps[at_.stage] = step;
  }

  template <class Buffer>
  FLASH_DEVICE void load(Buffer (&buffers)[Config::kStages], Pipeline<Config::kStages>& pipeline,
                         PipelineState<Config::kStages> at, const HeadMap& source,
                         ptx::Corner block) {
    pipeline.fill(at, Buffer::kBytes,
                  [&](ptx::Barrier& landed) { buffers[at.stage].load(source.map, block, landed); });
    __syncwarp();
  }

  FLASH_DEVICE void load_owed_values() {
    const auto at = at_.previous();
    shared_.value_pipeline.await_empty(at);
    load(shared_.v, shared_.value_pipeline, at, params_.streamed[1], owed_block_);
  }

  FLASH_DEVICE void load_queries() {
    const HeadMap& source = params_.resident[0];
    const bool is_packed = Config::kPacksHeads && params_.schedule.heads_per_unit > 1;
    ptx::Corner corner = walker_.resident_rows().template corner_in<typename Config::Query>(source);
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer, corner.x1 += kWarpgroupRows) {
      auto& pipeline = shared_.query_pipelines[consumer];
      pipeline.await_empty(query_at_);
      pipeline.fill(query_at_, Storage::QueryTile::kBytes, [&](ptx::Barrier& landed) {
        auto& queries = shared_.q[consumer][query_at_.stage];
        if (!is_packed) return queries.load(source.map, corner, landed);
        each_query_box<Config>(params_, walker_.work(), consumer, [&](int row, HeadRows rows) {
          queries.load(source.map, rows.corner_in<typename Config::Query>(source), landed, row);
        });
      });
    }
    query_at_.advance();
  }

  const ForwardParams& params_;
  Storage& shared_;
  StepWalker<Config> walker_;
  PipelineState<Config::kStages> at_;
  PipelineState<Config::kResidentStages> query_at_;
  int unread_steps_;  // that the consumers' fast loop takes on trust
  bool owes_values_ = false;
  ptx::Corner owed_block_;
};

// ---- Mainloop ----

// Step j starts the GEMMs S(j) = Q K(j)' and O += P(j-1) V(j-1) together, and computes the softmax
// of S(j) under the other consumers' GEMMs. The loop runs straight across tile boundaries: a new
// tile's first scores overlap the old tile's last values, and the epilogue takes the place of
// rescaling O.
//
// `Tiles` says what a tile's rows are, and has the epilogue: WholeTiles below, or the split
// forward's.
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

// ---- Rows and epilogue ----

// A tile is some tokens of one head or a few, and sees all its keys.
template <class Config>
struct WholeTiles {
  using Params = ForwardParams;
  using Storage = ForwardStorage<Config>;
  static constexpr bool kMayBeIdle = false;  // a consumer, in the fast loop

  struct Closed {
    float normalisers[2];
  };

  static FLASH_DEVICE BlockOf<Config> block(const Params& params, const Tile& tile, Step step,
                                            int warp_row) {
    const auto [token, head] = place_of<Config>(params, step.head, warp_row);
    return {params.problem, tile, head, token, step.column};
  }

  static FLASH_DEVICE void prepare(Fragment<Config::kColumns>& scores, const BlockOf<Config>& block,
                                   const Params& params, Storage& shared, int stage, Step step,
                                   int warp_row) {
    prepare_scores<Config>(scores, block, params, shared, stage, step, warp_row,
                           [](Slot, float) {});
  }

  // Stores the LSE.
  static FLASH_DEVICE Closed close(const auto& softmax, const Params& params, const Work& work,
                                   const int& warp_row) {
    Closed closed;
    const RowPlace place = place_of<Config>(params, work.unit, warp_row);
    finish_rows<Config>(softmax, params, {work.tile, place.head}, place.token, closed.normalisers);
    return closed;
  }

  static FLASH_DEVICE void store(Fragment<Config::kValueDim>& out, const Closed& closed,
                                 const Params& params, Storage& shared, const Work& work,
                                 int warp_row) {
    const Tile tile = work.tile;
    const auto [token, head] = place_of<Config>(params, work.unit, warp_row);
    const int row = tile.row + token;
    if (row < 0) return;
    out.scale_rows(closed.normalisers);
    if constexpr (Config::kTiling.staged_output) {
      ptx::wait_for_bulk_reads();
      __syncwarp();
      send_rows(out, shared.out[warp_row / 16], params.out, stored_rows(tile, head, token));
    } else {
      const HeadTensor& to = params.out.tensor;
      store_rows(out,
                 static_cast<typename Config::Output*>(to.data) +
                     to.offset(tile.batch, tile.row_start + row, head),
                 to.row_stride, tile.row_capacity - row, params.problem.value_dim);
    }
  }
};

// ---- Kernel ----

// The producer's other three warps.
template <class Config>
FLASH_DEVICE void help_loader(const ForwardParams& params, ForwardStorage<Config>& shared,
                              int helper) {
  if (helper == 0) {
    schedule_tiles<Config>(params, shared);
  } else if constexpr (Config::kGeneral) {
    if (helper == 1) load_options<Config>(params, shared);
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = ptx::swizzled_shared<ForwardStorage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_pipelines(params, shared);

  if (warp < kProducerWarps) {
    ptx::shrink_registers<Config::kTiling.producer_registers()>();
    if (warp == 0) {
      ForwardLoader<Config>(params, shared).run();
    } else {
      help_loader<Config>(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    ForwardConsumer<Config, WholeTiles<Config>>(params, shared, warp - kProducerWarps).run();
  }
}

template <class Config>
Kernel describe_forward() {
  return Config::template describe<ForwardStorage<Config>>(forward_kernel<Config>);
}

}  // namespace flash::sm90
