// The producer warps of the forward pass: a loader for the tensors, a scout that finds the next
// tile meanwhile, and in the general variant a clerk for the options.
#pragma once

#include "cuda/sm90/forward_shared.cuh"

namespace flash::sm90 {

template <class V>
class ForwardProducer {
  using Shared = ForwardShared<V>;
  static constexpr int kNoUnit = -1;       // marks the end of the tiles
  static constexpr int kScoutsNotice = 2;  // in steps

  struct Blocks {
    ptx::Corner keys, values;
  };

 public:
  FLASH_DEVICE ForwardProducer(const ForwardParams& params, Shared& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  FLASH_DEVICE void run() {
    for (Cursor<1> tile_at;; tile_at.advance()) {
      shared_.tile_ring.await_full(tile_at);
      walker_.next_tile();
      if (uniform(walker_.work().unit) == kNoUnit) break;
      const Blocks first = blocks_at(walker_.streamed_rows({}));
      unread_steps_ = 0;
      walker_.template for_each_step<kScoutsNotice>(
          [&] { shared_.tile_ring.release(tile_at); },
          [&](Step step, bool is_first) { load_step(step, is_first, blocks_of(step, first)); });
    }
    shared_.key_ring.await_empty(at_);
    post({Step::kStop});
    arrive_as_warp(shared_.key_ring.full(at_));
    if (owes_values_) load_owed_values();
  }

  // The warpgroup's other three warps.
  static FLASH_DEVICE void assist(const ForwardParams& params, Shared& shared, int assistant) {
    if (assistant == 0) {
      find_tiles(params, shared);
    } else if constexpr (V::kGeneral) {
      if (assistant == 1) load_options(params, shared);
    }
  }

 private:
  // The scout. Finding a tile takes about as long as a step, which the loader cannot spare.
  static FLASH_DEVICE void find_tiles(const ForwardParams& params, Shared& shared) {
    Tickets tickets(params);
    Cursor<1> at;
    for (unsigned serial = 0;; ++serial) {
      Work work{.unit = kNoUnit};
      const bool found = tickets.redeem(work);
      if (lane() == 0) shared.work[serial] = work;
      arrive_as_warp(shared.tile_ring.full(at));
      if (!found) return;
      if (serial > 0) prefetch_queries(params, work);
      at.advance();
      shared.tile_ring.await_empty(at);
      tickets.draw();
    }
  }

  // Queries come from DRAM, and their buffers are the last to come free.
  static FLASH_DEVICE void prefetch_queries(const ForwardParams& params, const Work& work) {
    HeadRows rows = resident_rows(work.tile, work.unit);
    if (ptx::elect_one()) {
      for (int consumer = 0; consumer < V::kConsumers; ++consumer, rows.count -= kWarpgroupRows) {
        Shared::QueryTile::prefetch(params.resident[0], rows);
      }
    }
    __syncwarp();
  }

  // The clerk.
  static FLASH_DEVICE void load_options(const ForwardParams& params, Shared& shared) {
    const auto await_step = [&](auto at) { shared.key_ring.await_full(at); };
    follow_steps<V>(shared, await_step, [&](auto at, Step step, const Tile& tile) {
      shared.key_ring.release(at);
      shared.option_ring.await_empty(at);
      shared.options[at.stage].prepare(params.problem, tile, step);
      shared.option_ring.fill(at, staged_bias_bytes<V>(params), [&](ptx::Barrier& landed) {
        load_bias<V>(params, shared, at.stage, tile, step, landed);
      });
      __syncwarp();
    });
  }

  // In the order in which buffers come free, so that no load waits behind a later one. That leaves
  // V a step behind K.
  FLASH_DEVICE void load_step(Step step, bool is_first, Blocks blocks) {
    shared_.key_ring.await_empty(at_);
    if (unread_steps_ <= 0) post(step);
    unread_steps_ = step.plain_steps_after;
    load(shared_.k, shared_.key_ring, at_, params_.streamed[0], blocks.keys);
    if (owes_values_) load_owed_values();
    if (is_first) load_queries();
    owed_block_ = blocks.values;
    owes_values_ = true;
    at_.advance();
  }

  FLASH_DEVICE Blocks blocks_at(HeadRows rows) const {
    return {rows.corner_in(params_.streamed[0]), rows.corner_in(params_.streamed[1])};
  }

  // `first` is where the tile's column 0 lies.
  FLASH_DEVICE Blocks blocks_of(Step step, Blocks first) {
    first.keys.x1 += step.column;
    first.values.x1 += step.column;
    return is_paged() ? blocks_at(paged_rows(step)) : first;
  }

  FLASH_DEVICE void post(Step step) {
    if (lane() == 0) shared_.steps[at_.stage] = step;
  }

  template <class Buffer>
  FLASH_DEVICE void load(Buffer (&buffers)[V::kStages], Ring<V::kStages>& ring,
                         Cursor<V::kStages> at, const HeadMap& source, ptx::Corner block) {
    ring.fill(at, Buffer::kBytes, [&](ptx::Barrier& landed) {
      if (!is_paged()) buffers[at.stage].load(source.map, block, landed);
    });
    if (is_paged() && lane() * source.rows < V::kColumns) {
      buffers[at.stage].load(source.map, block, ring.full(at), lane() * source.rows);
    }
    __syncwarp();
  }

  FLASH_DEVICE bool is_paged() const { return V::kGeneral && params_.cache.table; }

  // A paged block comes in boxes that each lie within a page, one for each lane. A box that the
  // tile cannot see is read as zeros, since its page may have been freed.
  FLASH_DEVICE HeadRows paged_rows(Step step) {
    const CacheLayout& cache = params_.cache;
    Tile& tile = walker_.work().tile;
    const int box_rows = params_.streamed[0].rows, slot = step.column + lane() * box_rows;
    const Interval seen = band_of(params_.problem, tile, false).seen_by_any(tile.row, V::kRows);
    const HeadRows nothing{0, 0, box_rows, 0};
    if (lane() * box_rows >= V::kColumns || seen.within({slot, slot + box_rows}).empty())
      return nothing;

    const int entry = unsigned(slot) / cache.page_size, page = cache.page_of(tile.batch, entry);
    if (!cache.has_page(page)) {
      tile.poisoned = true;
      return nothing;
    }
    const int count = lesser(tile.column_length - slot, box_rows);
    return {page, walker_.streamed_rows(step).head, slot - entry * cache.page_size + count, count};
  }

  FLASH_DEVICE void load_owed_values() {
    const auto at = at_.previous();
    shared_.value_ring.await_empty(at);
    load(shared_.v, shared_.value_ring, at, params_.streamed[1], owed_block_);
  }

  FLASH_DEVICE void load_queries() {
    ptx::Corner corner = walker_.resident_rows().corner_in(params_.resident[0]);
    for (int consumer = 0; consumer < V::kConsumers; ++consumer, corner.x1 += kWarpgroupRows) {
      auto& ring = shared_.query_rings[consumer];
      ring.await_empty(query_at_);
      ring.fill(query_at_, Shared::QueryTile::kBytes, [&](ptx::Barrier& landed) {
        shared_.q[consumer][query_at_.stage].load(params_.resident[0].map, corner, landed);
      });
    }
    query_at_.advance();
  }

  const ForwardParams& params_;
  Shared& shared_;
  Walker<V> walker_;
  Cursor<V::kStages> at_;
  Cursor<V::kResidentStages> query_at_;
  int unread_steps_;  // that the consumers' plain loop takes on trust
  bool owes_values_ = false;
  ptx::Corner owed_block_;
};

}  // namespace flash::sm90
