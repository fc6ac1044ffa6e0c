// The scheduler warp, which finds this thread block's next piece while the last one is copied.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/split/storage.cuh"

namespace flash::sm90 {

// The two sources of pieces. All lanes of a warp use one together, and next() is false after the last.

class ListedPieces {
 public:
  FLASH_DEVICE explicit ListedPieces(const SplitParams& params)
      : params_(params), first_queue_(blockIdx.x < params.plan.counts->streaming_workers) {}

  FLASH_DEVICE bool next(Piece& piece) {
    const PiecePlan& plan = params_.plan;
    for (; emptied_ < kPieceQueues; ++emptied_) {
      const int queue = first_queue_ ^ emptied_;
      const int listed = plan.counts->listed[queue];
      if (listed == 0) continue;
      const int ticket = uniform(lane() == 0 ? atomicAdd(&plan.counts->tickets[queue], 1) : 0);
      if (ticket >= listed * params_.units.value()) continue;
      // All heads of a stream start together, and so read DRAM in whole tokens.
      const bool streams = queue == kStreamQueue;
      const auto [entry, unit] = list_place(params_.schedule, streams ? 1 : params_.schedule.chunk_tiles, listed, ticket);
      if (lane() == 0) {
        piece = plan.list[(streams ? plan.counts->listed[kComputeQueue] : 0) + entry];
        piece.unit = unit;
      }
      return true;
    }
    return false;
  }

 private:
  const SplitParams& params_;
  int first_queue_, emptied_ = 0;
};

// A lane stands for a sequence, 32 at a time.
template <int kColumns>
class TeamPieces {
 public:
  FLASH_DEVICE explicit TeamPieces(const SplitParams& params) : params_(params) {
    int length = 0;
#pragma unroll 1
    for (int sequence = lane(); sequence < params.problem.batch; sequence += 32) length += length_of(sequence);
    teams_ = Teams::for_line(params.plan.teams, __reduce_add_sync(kAllLanes, length));
    if (lane() == 0 && files_tiles()) own_split_tile().pieces = 0;
    __syncwarp();
  }

  FLASH_DEVICE bool next(Piece& piece) {
      while (!waiting_) {
        first_sequence_ += 32;
        const int start = __shfl_sync(kAllLanes, stretch_.end, 31);
        if (first_sequence_ >= params_.problem.batch) return false;
        const int length = first_sequence_ + lane() < params_.problem.batch ? length_of(first_sequence_ + lane()) : 0;
        stretch_.end = start + running_sum(length);
        stretch_.begin = stretch_.end - length;
        const Interval sharing = teams_.sharing(stretch_);
        if (__shfl_sync(kAllLanes, sharing.begin, 0) > team()) return false;
        waiting_ = __ballot_sync(kAllLanes, length > 0 && sharing.covers(team(), 1));
      }
      if (lane() == __ffs(waiting_) - 1) describe(piece);
      waiting_ &= waiting_ - 1;
      return true;
  }

 private:
  FLASH_DEVICE int team() const { return params_.members.divide(blockIdx.x).quotient; }
  FLASH_DEVICE Divisor::Result tile_and_unit() const {
    return params_.units.divide(params_.members.divide(blockIdx.x).remainder);
  }
  FLASH_DEVICE bool files_tiles() const { return params_.plan.may_split && tile_and_unit().remainder == 0; }
  FLASH_DEVICE CutTile& own_split_tile() const {
    return params_.plan.split_tiles[params_.units.divide(blockIdx.x).quotient];
  }

  FLASH_DEVICE Tile tile_of(int sequence) const {
    return SlotReader(params_.problem, params_.schedule, true, params_.cache.first_slots)
        .in_sequence(sequence, tile_and_unit().quotient);
  }

  // That any of the sequence's tiles sees.
  FLASH_DEVICE Interval blocks_of_sequence(const Tile& tile) const {
    const Band band = band_of(params_.problem, tile, false);
    const Interval blocks = blocks_of(Sight::of(band, 0, band.rows).of_any, kColumns);
    return blocks.empty() ? Interval{0, 1} : blocks;
  }

  // 0 if another kernel has the sequence.
  FLASH_DEVICE int length_of(int sequence) const {
    const Tile tile = tile_of(sequence);
    return tile.row_capacity ? Teams::length_of(blocks_of_sequence(tile)) : 0;
  }

  FLASH_DEVICE void describe(Piece& piece) const {
    const Tile tile = tile_of(first_sequence_ + lane());
    const Interval sharing = teams_.sharing(stretch_);
    const auto [tile_index, unit] = tile_and_unit();
    const int first_partial = teams_.first_place(tile_index, sharing) * params_.plan.tile_rows;
    const int own_partial = first_partial + (team() - sharing.begin) * rows_in_use(params_.schedule, tile);
    piece = {tile, teams_.part(team(), sharing, stretch_, blocks_of_sequence(tile)),
             sharing.size() > 1 ? own_partial : kWholeTile, unit};
    if (sharing.size() > 1 && team() == sharing.begin && files_tiles()) {
      own_split_tile() = {tile, {}, first_partial, sharing.size()};
    }
  }

  const SplitParams& params_;
  Teams teams_;
  int first_sequence_ = -32;
  Interval stretch_ = {0, 0};
  uint32_t waiting_ = 0;  // lanes with a piece for this team
};

template <class Config>
class LegScheduler {
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kLegBlocks = longest_leg(Config::kRow.types.out) / kColumns;

 public:
  FLASH_DEVICE LegScheduler(const SplitParams& params, SplitStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  template <class Source>
  FLASH_DEVICE void run(Source source) {
    PipelineState<1> at;
    Interval left{0, 0};  // of the piece at hand
    for (unsigned serial = 0;; ++serial, at.advance()) {
      PlannedLeg<Config>& leg = shared_.work[serial];
      shared_.leg_pipeline.await_empty(at);
      __syncwarp();
      const bool resumes = !left.empty();
      if (resumes) {
        if (lane() == 0) static_cast<Piece&>(leg) = shared_.work[serial - 1];
      } else if (source.next(leg)) {
        __syncwarp();
        left = leg.blocks;
      } else {
        if (lane() == 0) leg.unit = kNoUnit;
        return arrive_as_warp(shared_.leg_pipeline.full(at));
      }
      __syncwarp();
      // Downwards, so that the masked blocks come first.
      const Interval blocks{greater(left.end - kLegBlocks, left.begin), left.end};
      left.end = blocks.begin;
      prefetch_table(leg.tile, blocks);
      if (lane() == 0) plan(leg, blocks, resumes, !left.empty());
      arrive_as_warp(shared_.leg_pipeline.full(at));
    }
  }

 private:
  // There is at least one step, perhaps wholly masked.
  FLASH_DEVICE void plan(PlannedLeg<Config>& leg, Interval blocks, bool resumes, bool pauses) const {
    const Problem& problem = params_.problem;
    const Schedule& schedule = params_.schedule;
    const Tile tile = leg.tile;
    const Band band = band_of(problem, tile, false);
    decltype(leg.classifier) classifier(schedule, tile, band, false);
    if (problem.tree_mask) classifier.mask_from(first_draft(problem, tile.column_length));
    const Interval visible = blocks.within(classifier.range());
    blocks = visible.empty() ? Interval{blocks.begin, blocks.begin + 1} : visible;
    const Interval seen = Sight::of(band, tile.row, schedule.tile_rows).of_any;
    // Boxes within a table's pages are a power of two.
    const bool lines_up = params_.cache.table_width == 1 || (tile.column_start & (params_.box_rows - 1)) == 0;

    leg.blocks = blocks;
    leg.resumes = resumes;
    leg.pauses = pauses;
    leg.read_once = params_.outgrows_l2 && streams_alone(schedule, tile);
    leg.kv_head = params_.units_per_stream.divide(leg.unit).quotient;
    leg.idle_warps = (~0u << ceil_div<unsigned>(rows_in_use(schedule, tile), 16)) * Step::kFirstWarpIdle;
    leg.seen = seen;
    leg.boxed = params_.box_rows && lines_up ? whole_blocks_of(seen, kColumns) : Interval{0, 0};
    leg.fast = Config::kFastLoop ? classifier.full_run(schedule).within({blocks.begin + 1, kMaxRows}) : Interval{0, 0};
    leg.classifier = classifier;
  }

  // Its entries may come from DRAM, which can take longer than a step.
  FLASH_DEVICE void prefetch_table(const Tile& tile, Interval blocks) const {
    constexpr int kLineEntries = 32;
    const CacheLayout& cache = params_.cache;
    if (!cache.table) return;
    const auto entry_of = [&](int block) { return params_.page_size.divide(tile.column_start + block * kColumns).quotient; };
    const int32_t* row = cache.table + int64_t{tile.batch} * cache.table_width;
    const int first = entry_of(blocks.begin);
#pragma unroll 1
    for (int entry = lesser(entry_of(blocks.end), cache.table_width - 1) - kLineEntries * lane(); entry >= first; entry -= 32 * kLineEntries) {
      ptx::prefetch_line(row + entry);
    }
  }

  const SplitParams& params_;
  SplitStorage<Config>& shared_;
};

}  // namespace flash::sm90
