// The loader turns the schedule into a stream of steps, one for each block of scores, and posts
// them beside the data. Consumers just follow, so they hold no scheduling state in registers.
#pragma once

#include "core/alibi.h"
#include "cuda/common/step.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/shared_tile.cuh"

namespace flash::sm90 {

// The tiles in flight, by serial number. It needs no barrier: to run further ahead than this, the
// loader would need a resident buffer that the consumers have not released.
template <class Entry, int kSlots>
class Board {
 public:
  FLASH_DEVICE Entry& operator[](unsigned serial) { return slots_[serial % kSlots]; }

 private:
  Entry slots_[kSlots];
};

using WorkBoard = Board<Work, 8>;

inline constexpr int kNoUnit = -1;  // marks the end of the tiles

// Of a long tile. A whole tile has no number and no blocks.
struct PieceOfTile {
  int number = -1;
  Interval blocks{};
};

// This thread block's share of the schedule: a ticket is the number of a tile. All lanes of a warp
// use it together.
class TileScheduler {
 public:
  FLASH_DEVICE explicit TileScheduler(const PassParams& params)
      : problem_(params.problem),
        schedule_(params.schedule),
        tiles_(schedule_.list ? *schedule_.list_size
                              : schedule_.batches.size() * schedule_.tiles_per_sequence),
        ticket_(int(blockIdx.x) - int(gridDim.x)) {
    advance();
  }

  // False if the ticket at hand lies beyond the last tile.
  template <bool kCells = false>
  FLASH_DEVICE bool current(Work& work) {
    ticket_ = uniform(ticket_);
    if (ticket_ >= tiles_ * schedule_.units.size()) return false;
    work = work_of<kCells>(ticket_);
    return true;
  }

  // The same for a pass that may have LongTiles, whose pieces take the first tickets.
  FLASH_DEVICE bool current(Work& work, PieceOfTile& piece) {
    const LongTiles& cut = schedule_.long_tiles;
    const int units = schedule_.units.size();
    const int tickets = cut.capacity ? cut.verdict->pieces * units : 0;
    for (; (ticket_ = uniform(ticket_)) < tickets; advance()) {
      piece = {int(unsigned(ticket_) / units), cut.blocks[ticket_]};
      work = {cut.pieces[piece.number].tile, ticket_ - piece.number * units};
      if (!piece.blocks.empty()) return true;
    }
    piece = {};
    const int index = ticket_ - tickets;
    if (index >= tiles_ * units) return false;
    work = work_of<true>(index);
    return true;
  }

  // To be called a little ahead, to hide the atomic's latency. Far ahead would spoil the balance.
  FLASH_DEVICE void advance() {
    if (!schedule_.ticket_counter) {
      ticket_ += gridDim.x;
    } else if (lane() == 0) {
      ticket_ = atomicAdd(schedule_.ticket_counter, 1);
    }
  }

 private:
  template <bool kCells>
  FLASH_DEVICE Work work_of(int index) const {
    if (kCells && schedule_.maps.words) return masked_work(schedule_, tiles_, index);
    return schedule_.list ? listed_work(schedule_, tiles_, index)
                          : uniform_work(problem_, schedule_, index);
  }

  const Problem& problem_;
  const Schedule& schedule_;
  int tiles_;
  int ticket_;
};

FLASH_DEVICE HeadRows streamed_rows(const Tile& tile, int head, Step step) {
  return {tile.batch, head, tile.column_start + tile.column_length,
          tile.column_length - step.column};
}

// Walks the steps of one tile after another. All lanes of the loader run it together.
template <class Config>
class StepWalker {
 public:
  FLASH_DEVICE StepWalker(const PassParams& params, WorkBoard& board)
      : board_(board), problem_(params.problem), schedule_(params.schedule) {}

  // Moves to the next tile on the board.
  FLASH_DEVICE void next_tile() {
    ++serial_;
    kv_head_ = kv_head_of(work());
  }

  // The same, for a tile that it puts there itself.
  FLASH_DEVICE void post_tile(const Work& next) {
    ++serial_;
    if (lane() == 0) work() = next;
    __syncwarp();
    kv_head_ = kv_head_of(next);
    is_blind_ = false;
  }

  FLASH_DEVICE int serial() const { return serial_; }
  FLASH_DEVICE Work& work() const { return board_[serial_]; }

  // Calls visit(step, is_first) for each of the tile's steps. There is at least one, perhaps wholly
  // masked, so that an empty tile needs no path of its own.
  // Calls near_end() once, when at most kNotice blocks are left. A piece has its own blocks.
  template <int kNotice, class NearEnd, class Visit>
  FLASH_DEVICE void for_each_step(NearEnd near_end, Visit visit, Interval of_piece = {}) {
    const Tile& tile = work().tile;
    const BlocksOf<Config> classifier = find_blocks<Config>(problem_, schedule_, work());
    const Interval blocks =
        Config::kTakesPieces && !of_piece.empty() ? of_piece : own_blocks(classifier.range());
    is_blind_ = Config::kCells && Config::kKeysResident && classifier.range().empty();
    const Sight warp_sight = Config::kTiling.skips_idle_warps ? sight_of_lanes_warp(tile) : Sight{};
    Interval fast = Config::kFastLoop ? fast_blocks(tile, blocks, classifier) : Interval{};
    // A unit without a block of its own takes its hidden step only for the last of its heads.
    const int run = Config::kKeysResident ? schedule_.heads_per_unit : 1;
    const int heads = Config::kTakesParts && blocks.end > classifier.range().end ? 1 : run;

    // Downwards, so that causal tiles over keys stream the same queries together.
    int block = blocks.end;
    if (Config::kKeysResident && schedule_.window_blocks) {
      block = greater(block - block % schedule_.window_blocks, blocks.begin);
    }
    // ALiBi's scores peak on the diagonal. On the way there, every block would move the pivots.
    constexpr bool kStartsOnDiagonal = Config::kSoleAlibi && !Config::kBackward;
    if constexpr (kStartsOnDiagonal) block = diagonal_end(tile, blocks);
    const int last_after_wrap = block;
    const int first_head = (run_of(work()) + 1) * run - heads,
              notice = lesser(kNotice, blocks.size());
    bool is_first = true;
    int gap = 0;  // of blocks that a Mask hides, below the one at hand
    int fast_steps = 0;
    for (int left = blocks.size(); left > 0; left -= ways() + gap) {
      block =
          (block == blocks.begin ? blocks.end : block) - (left < blocks.size() ? ways() + gap : 1);
      if (kStartsOnDiagonal && block >= last_after_wrap) {
        fast.begin = greater(fast.begin, last_after_wrap + 1);
      }
      const bool had_notice = left < notice;
      if constexpr (Config::kCells) {
        gap =
            left > 1 ? block - 1 - classifier.highest_of(schedule_, {blocks.begin + 1, block}) : 0;
      }
      if (kNotice > 1 && !had_notice && left - gap <= notice) near_end();
      uint32_t flags = classifier.classify(schedule_, tile, block);
      if (flags & kHidden && left > ways()) continue;
      flags &= ~kHidden;
      if constexpr (Config::kTiling.skips_idle_warps) {
        const bool idle = warp_sight.is_hidden(block * Config::kColumns, Config::kColumns);
        flags |= __ballot_sync(kAllLanes, idle) * Step::kFirstWarpIdle;
      }
      if constexpr (Config::kFastLoop) {
        fast_steps = Config::kCells && fast_steps > 0 ? fast_steps - 1
                     : block <= fast.end ? classifier.count_full(schedule_, {fast.begin, block})
                                         : 0;
      }
      for (int head = 0; head < heads; ++head) {
        if (left <= ways() && head == heads - 1) {
          flags |= Step::kEndsTile;
          if (kNotice == 1) near_end();
        }
        visit(Step{flags, block * Config::kColumns, first_head + head, fast_steps}, is_first);
        is_first = false;
      }
    }
  }

  FLASH_DEVICE HeadRows resident_rows() const {
    HeadRows rows =
        sm90::resident_rows(work().tile, Config::kKeysResident ? kv_head_ : run_of(work()));
    if (Config::kCells && is_blind_) rows.count = 0;
    return rows;
  }

  FLASH_DEVICE HeadRows streamed_rows(Step step) const {
    return sm90::streamed_rows(work().tile, Config::kKeysResident ? step.head : kv_head_, step);
  }

 private:
  FLASH_DEVICE int ways() const { return Config::kTakesParts ? schedule_.ways : 1; }

  // Of heads.
  FLASH_DEVICE int run_of(const Work& work) const {
    return ways() > 1 ? unsigned(work.unit) / ways() : work.unit;
  }

  FLASH_DEVICE int kv_head_of(const Work& work) const {
    return unsigned(run_of(work) * schedule_.heads_per_unit) / problem_.group();
  }

  // Up to this unit's first. One that has none takes a block that the tile does not see.
  FLASH_DEVICE Interval own_blocks(Interval seen) const {
    if (seen.empty()) return {0, 1};
    const int end = seen.end - (work().unit - run_of(work()) * ways());
    return end > seen.begin ? Interval{seen.begin, end} : Interval{seen.end, seen.end + 1};
  }

  // Of the blocks up to the one in which the tile's last row meets ALiBi's diagonal.
  FLASH_DEVICE int diagonal_end(const Tile& tile, Interval blocks) const {
    const int64_t column = tile.row + schedule_.tile_rows -
                           alibi_origin(problem_, tile.row_length, tile.column_length);
    return clamp(ceil_div(int(clamp<int64_t>(column, 0, kMaxRows)), Config::kColumns),
                 blocks.begin + 1, blocks.end);
  }

  // The full blocks, apart from the last to be visited. A tile that leaves a whole consumer idle
  // has none.
  FLASH_DEVICE Interval fast_blocks(const Tile& tile, Interval blocks,
                                    const BlocksOf<Config>& classifier) const {
    const bool has_idle_consumer =
        (!Config::kPacksHeads || schedule_.heads_per_unit == 1) &&
        (tile.row < 0 || tile.row + Config::kRows - kWarpgroupRows >= tile.row_length);
    if (Config::kTiling.skips_idle_warps && has_idle_consumer) return {};
    const Interval full = classifier.full_run(schedule_);
    return {greater(full.begin, blocks.begin + 1), full.end};
  }

  // Of the consumer warp that has this lane's number.
  FLASH_DEVICE Sight sight_of_lanes_warp(const Tile& tile) const {
    const int row = Config::kPacksHeads ? 16u * lane() % schedule_.tile_rows : 16 * lane();
    return Sight::of(band_of(problem_, tile, Config::kKeysResident), tile.row + row, 16);
  }

  WorkBoard& board_;
  const Problem& problem_;
  const Schedule& schedule_;
  int serial_ = -1;
  int kv_head_;
  bool is_blind_ = false;  // no query sees these keys, so they are read as zeros
};

// The life of a producer warp that serves the steps. Calls await_step(at) and then
// visit(at, step, tile) for each, and returns where the stop was posted.
template <class Config, class Storage, class AwaitStep, class Visit>
FLASH_DEVICE PipelineState<Config::kStages> follow_steps(Storage& shared, AwaitStep await_step,
                                                         Visit visit) {
  PipelineState<Config::kStages> at;
  for (unsigned serial = 0;; at.advance()) {
    await_step(at);
    const Step step = shared.steps[at.stage].read();
    if (step.has(Step::kStop)) return at;
    const Tile& tile = shared.work[serial].tile;
    serial += step.has(Step::kEndsTile);
    visit(at, step, tile);
  }
}

}  // namespace flash::sm90
