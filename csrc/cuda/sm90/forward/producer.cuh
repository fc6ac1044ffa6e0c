// The forward's producer. A late load stalls the consumers, so the loader leaves all slow work to
// two other warps.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/forward/storage.cuh"

namespace flash::sm90 {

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

}  // namespace flash::sm90
