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

 public:
  FLASH_DEVICE ForwardProducer(const ForwardParams& params, Shared& shared)
      : params_(params), shared_(shared), walker_(params, shared.work) {}

  // Loads in the order in which buffers come free, so that no load waits behind a later one. That
  // leaves V a step behind K.
  FLASH_DEVICE void run() {
    bool owes_values = false;
    for (Cursor<1> tile_at;; tile_at.advance()) {
      shared_.tile_ring.await_full(tile_at);
      walker_.next_tile();
      if (uniform(walker_.work().unit) == kNoUnit) break;
      const HeadRows tile_rows = walker_.streamed_rows({});
      const ptx::Corner keys = tile_rows.corner_in(params_.streamed[0]);
      const ptx::Corner values = tile_rows.corner_in(params_.streamed[1]);
      int unread_steps = 0;  // that the consumers' plain loop takes on trust
      walker_.template for_each_step<kScoutsNotice>(
          [&] { shared_.tile_ring.release(tile_at); },
          [&](Step step, bool is_first) {
            ptx::Corner key_block = keys, value_block = values;
            key_block.x1 += step.column;
            value_block.x1 += step.column;
            if (is_paged()) {
              const HeadRows rows = paged_rows(step);
              key_block = rows.corner_in(params_.streamed[0]);
              value_block = rows.corner_in(params_.streamed[1]);
            }
            shared_.key_ring.await_empty(at_);
            if (unread_steps <= 0) post(step);
            unread_steps = step.plain_steps_after;
            load(shared_.k, shared_.key_ring, at_, params_.streamed[0], key_block);
            if (owes_values) load_owed_values();
            if (is_first) load_queries();
            owed_block_ = value_block;
            owes_values = true;
            at_.advance();
          });
    }
    shared_.key_ring.await_empty(at_);
    post({Step::kStop});
    arrive_as_warp(shared_.key_ring.full(at_));
    if (owes_values) load_owed_values();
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
    Cursor<V::kStages> at;
    for (unsigned serial = 0;; at.advance()) {
      shared.key_ring.await_full(at);
      const Step step = shared.steps[at.stage].read();
      if (step.has(Step::kStop)) return;
      shared.key_ring.release(at);
      const Tile& tile = shared.work[serial].tile;
      serial += step.has(Step::kEndsTile);
      shared.option_ring.await_empty(at);
      shared.options[at.stage].prepare(params.problem, tile, step);
      shared.option_ring.fill(at, staged_bias_bytes<V>(params), [&](ptx::Barrier& landed) {
        load_bias<V>(params, shared, at.stage, tile, step, landed);
      });
      __syncwarp();
    }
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
  ptx::Corner owed_block_;
};

}  // namespace flash::sm90
