// The three producer warps that copy.
//
// They divide a whole block of keys by its parts, which come by TMA. They divide queries, chosen
// keys, small pages and the blocks at a sequence's ends by rows. Either way, a stage's rows are
// found before its buffers are awaited, which hides the latency of that.
#pragma once

#include "cuda/common/score_block.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/wide/boxes.cuh"
#include "cuda/sm90/wide/rows.cuh"

namespace flash::sm90 {

template <class Config>
class WideCopier {
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kNotice = 3;  // the stages that the scheduler gets to find a piece

 public:
  // A copier's number is also that of its HeadPart.
  FLASH_DEVICE WideCopier(const WideParams& params, WideStorage<Config>& shared, int copier)
      : params_(params), shared_(shared), copier_(copier) {}

  FLASH_DEVICE void run() {
    follow_legs(shared_, [&](PlannedLeg<Config>& leg, auto ask_for_next) {
      const int stages = uniform(leg.blocks.size()) * (kIsLatent<Config> ? 1 : 2);
      // The queries are stage -1.
#pragma unroll 1
      for (int i = -1; i < stages; ++i, at_.advance()) {
        if (i == greater(stages - kNotice, 0)) ask_for_next();
        const bool are_values = !kIsLatent<Config> && (i == stages - 1 || (i > 0 && i % 2 == 0));
        const int step = kIsLatent<Config> ? i : are_values ? (i - 1) / 2 : (i + 1) / 2;
        copy_stage(leg, leg.blocks.end - 1 - step,
                   i < 0        ? kOfQueries
                   : are_values ? kOfValues
                                : kOfKeys);
      }
    });
    // A stage with nothing in it, at which the scorer finds that there is no more work.
    rejoin();
    const auto stage = at_.template of<kMiddle>();
    shared_.middle_pipeline.await_empty(stage);
    arrive_as_warp(shared_.middle_pipeline.full(stage));
  }

 private:
  FLASH_DEVICE void copy_stage(PlannedLeg<Config>& leg, int block, WideInput input) {
    if (input == kOfQueries || !params_.box_rows || !uniform(leg.boxed.covers(block, 1))) {
      const int row = copier_ * kCopierRows + lane();
      const bool is_own = lane() < kCopierRows && row < kColumns;
      const Place place = !is_own               ? Place{kNoRow}
                          : input == kOfQueries ? find_query(leg, first_own_row() + row)
                                                : find_key(leg, block * kColumns + row);
      __syncwarp();
      rejoin();
      if (Config::kWidens && input == kOfQueries) {
        RowCopy<Config, typename Config::Query>(params_, shared_, at_, copier_, place).run(input);
      } else {
        RowCopy<Config, typename Config::KeyValue>(params_, shared_, at_, copier_, place)
            .run(input);
      }
      return;
    }
    is_apart_ = true;
    if (copier_ == kFront) {
      BoxCopy<Config, kFront>(params_, shared_, at_, input).run(leg, block * kColumns, meeting_at_);
    } else if (copier_ == kMiddle) {
      BoxCopy<Config, kMiddle>(params_, shared_, at_, input)
          .run(leg, block * kColumns, meeting_at_);
    } else {
      BoxCopy<Config, kBack>(params_, shared_, at_, input).run(leg, block * kColumns, meeting_at_);
    }
  }

  // Before it waits for the others' parts again. It could be a whole phase ahead of them.
  FLASH_DEVICE void rejoin() {
    if (is_apart_) meet_copiers();
    is_apart_ = false;
  }

  // Rows without a query are zeros, or they would sway the warp's pivots.
  FLASH_DEVICE Place find_query(Leg& leg, int row) const {
    const Tile& tile = leg.tile;
    const int32_t* ends = params_.appended_ends;
    if (ends && tile.row < tile.row_length && ends[tile.batch] < 0) leg.tile.poisoned = true;
    const PackedHeads heads{params_.packed_heads, leg.unit};
    return {row < rows_in_use(params_.schedule, tile) ? tile.batch : kNoRow,
            tile.row_start + tile.row + heads.token(row), heads.head(row)};
  }

  // One that the tile cannot see is read as zeros, since its slot may hold NaN and its page may
  // have been freed.
  FLASH_DEVICE Place find_key(PlannedLeg<Config>& leg, int key) const {
    // All at once, since shared memory is slow to answer beside wgmma.
    const Tile tile = leg.tile;
    const Interval seen = leg.seen;
    const int kv_head = leg.kv_head;
    if (!seen.covers(key, 1)) return {kNoRow};
    Place place;
    if (params_.problem.has_indices) {
      const int slot = chosen_slot(tile, key);
      if (slot == -1) return {kNoRow};
      const Divisor::Result paged = params_.page_size.divide(slot);
      place = {slot < 0 ? kNoRow : paged.quotient, paged.remainder, kv_head};
    } else {
      place = place_in_table(params_, tile, kv_head, key);
    }
    if (params_.cache.has_page(place.entry)) return place;
    leg.tile.poisoned = true;
    return {kNoRow};
  }

  FLASH_DEVICE int chosen_slot(const Tile& tile, int key) const {
    const Problem& problem = params_.problem;
    const int64_t first_token =
        problem.packed() ? tile.row_start : int64_t{tile.batch} * problem.queries.rows;
    const int32_t* entry = params_.indices + (first_token + tile.row) * problem.keys.rows + key;
    if (key >= kColumns) ptx::prefetch_to_l1(entry - kColumns);  // the next block's
    return *entry;
  }

  const WideParams& params_;
  WideStorage<Config>& shared_;
  const int copier_;
  StageState<Config> at_;
  PipelineState<1> meeting_at_;
  bool is_apart_ = false;  // whether the last stage came by TMA
};

}  // namespace flash::sm90
