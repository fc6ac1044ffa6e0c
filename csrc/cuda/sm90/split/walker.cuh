// The walker warp, which does all the waiting for indices: it draws pieces, walks their blocks and
// looks up their pages, a few steps ahead of the copies.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/split/storage.cuh"

namespace flash::sm90 {

// A worker's pieces. All lanes of a warp use it together.
class PieceSource {
 public:
  FLASH_DEVICE explicit PieceSource(const SplitParams& params)
      : params_(params), turn_(0), first_queue_(params.plan.list && blockIdx.x < params.plan.counts->streaming_workers) {}

  // Null after the last.
  FLASH_DEVICE const Piece* next(const OwnPieces& own, int& unit) {
    const PiecePlan& plan = params_.plan;
    if (!plan.list) {
      if (turn_ == own.count) return nullptr;
      unit = own.pieces[turn_].unit;
      return &own.pieces[turn_++];
    }
    for (; turn_ < kPieceQueues; ++turn_) {
      const int queue = first_queue_ ^ turn_;
      const int listed = plan.counts->listed[queue];
      if (listed == 0) continue;
      const int ticket = uniform(lane() == 0 ? atomicAdd(&plan.counts->tickets[queue], 1) : 0);
      if (ticket >= listed * params_.units.value()) continue;
      // All heads of a stream start together, and so read DRAM in whole tokens.
      const bool streams = queue == kStreamQueue;
      const ListPlace place = list_place(params_.schedule, streams ? 1 : params_.schedule.chunk_tiles, listed, ticket);
      unit = place.unit;
      return plan.list + (streams ? plan.counts->listed[kComputeQueue] : 0) + place.entry;
    }
    return nullptr;
  }

 private:
  const SplitParams& params_;
  int turn_;  // counts pieces without a list, and else emptied queues
  int first_queue_;
};

template <class Config>
class Walker {
  using Storage = SplitStorage<Config>;
  static constexpr int kColumns = Config::kColumns, kRounds = ceil_div(kColumns, 32);
  static constexpr int kLegBlocks = longest_leg(Config::kRow.types.out) / kColumns;

 public:
  FLASH_DEVICE Walker(const SplitParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void run() {
    PieceSource source(params_);
    int unit;
    while (const Piece* piece = source.next(shared_.own, unit)) {
      // Downwards, so that the masked blocks come first.
      for (int taken = 0;; taken += kLegBlocks) {
        Leg& leg = shared_.work[serial_++];
        if (lane() == 0) {
          const Piece own = *piece;
          leg = {{own.tile, own.blocks, own.first_partial, unit}, taken > 0, own.blocks.size() > taken + kLegBlocks};
        }
        __syncwarp();
        const int end = leg.blocks.end - taken;
        walk(leg, {greater(end - kLegBlocks, leg.blocks.begin), end});
        if (!leg.pauses) break;
        piece = &leg;
      }
    }
    shared_.order_pipeline.await_empty(at_);
    if (lane() == 0) shared_.orders[at_.stage].step = {Step::kStop};
    arrive_as_warp(shared_.order_pipeline.full(at_));
  }

 private:
  // There is at least one step, perhaps wholly masked.
  FLASH_DEVICE void walk(Leg& leg, Interval blocks) {
    const Problem& problem = params_.problem;
    const Schedule& schedule = params_.schedule;
    const Tile& tile = leg.tile;
    const Band band = band_of(problem, tile, false);
    const Interval seen = Sight::of(band, tile.row, schedule.tile_rows).of_any;
    TileBlocks<0, kColumns, Config::kSegments> classifier(schedule, tile, band, false);
    if (problem.tree_mask) classifier.mask_from(first_draft(problem, tile.column_length));
    const Interval visible = blocks.within(classifier.range());
    blocks = visible.empty() ? Interval{blocks.begin, blocks.begin + 1} : visible;
    const Interval full = Config::kFastLoop ? classifier.full_run(schedule) : Interval{};
    const uint32_t idle_warps = __ballot_sync(kAllLanes, 16 * lane() >= rows_in_use(schedule, tile));

    bool is_first = true;
    for (int block = blocks.end - 1; block >= blocks.begin; --block) {
      const bool is_last = block == blocks.begin;
      uint32_t flags = visible.empty() ? kCrossesBand | kMixesSegments * !!schedule.tile_segments
                                       : classifier.classify(schedule, tile, block);
      if (flags & kHidden && !is_last) continue;
      flags = (flags & ~kHidden) | is_last * Step::kEndsTile | idle_warps * Step::kFirstWarpIdle;
      const int fast_steps = block <= full.end ? block - greater(full.begin, blocks.begin + 1) : 0;
      order(leg, {flags, block * kColumns, leg.unit, Config::kFastLoop ? fast_steps : 0}, seen, is_first);
      is_first = false;
    }
  }

  // A key that the tile cannot see is read as zeros, since its slot may hold NaN and its page may
  // have been freed.
  FLASH_DEVICE void order(Leg& leg, Step step, Interval seen, bool begins_leg) {
    const CacheLayout& cache = params_.cache;
    const int first_slot = leg.tile.column_start + step.column;
    const auto is_seen = [&](int key) { return key < kColumns && seen.covers(step.column + key, 1); };
    int pages[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = 32 * round + lane();
      const int entry = params_.page_size.divide(first_slot + key).quotient;
      pages[round] = is_seen(key) ? cache.page_of(leg.tile.batch, entry) : kNoPage;
    }
    prefetch_entries(leg.tile.batch, first_slot);
    bool bad = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (cache.has_page(pages[round])) continue;
      bad |= is_seen(32 * round + lane());
      pages[round] = kNoPage;
    }
    bad = __any_sync(kAllLanes, bad);

    Order<kColumns>& order = shared_.orders[at_.stage];
    shared_.order_pipeline.await_empty(at_);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (32 * round + lane() < kColumns) order.pages[32 * round + lane()] = pages[round];
    }
    if (lane() == 0) {
      if (bad) leg.tile.poisoned = true;
      const bool lines_up = cache.table_width == 1 || first_slot % greater(params_.box_rows, 1) == 0;
      order.step = step;
      order.first_slot = first_slot;
      order.kv_head = params_.units_per_stream.divide(leg.unit).quotient;
      order.begins_leg = begins_leg;
      order.by_boxes = params_.box_rows && lines_up && !bad && seen.covers(step.column, kColumns);
      order.read_once = params_.outgrows_l2 && streams_alone(params_.schedule, leg.tile);
    }
    arrive_as_warp(shared_.order_pipeline.full(at_));
    at_.advance();
  }

  // A table's entries come from DRAM, which may take longer than a step.
  FLASH_DEVICE void prefetch_entries(int sequence, int first_slot) const {
    constexpr int kBlocksAhead = 4;
    const CacheLayout& cache = params_.cache;
    const int slot = first_slot - (lane() + 1) * (kBlocksAhead * kColumns / 32);
    if (cache.table_width == 1 || slot < 0) return;
    ptx::prefetch_line(cache.table + int64_t{sequence} * cache.table_width + params_.page_size.divide(slot).quotient);
  }

  const SplitParams& params_;
  Storage& shared_;
  PipelineState<Storage::kOrders> at_;
  unsigned serial_ = 0;
};

}  // namespace flash::sm90
