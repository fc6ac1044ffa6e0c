// The scheduler warp, which finds this thread block's next piece while the last one is copied.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/split/legs.cuh"
#include "cuda/sm90/split/sources.cuh"

namespace flash::sm90 {

template <class Config, class Storage>
class LegScheduler {
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kLegBlocks = longest_leg(Config::kRow.types.out) / kColumns;

 public:
  FLASH_DEVICE LegScheduler(const SplitParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void run() {
    bool guesses = params_.guesses;
    if (guesses) {
      shared_.lengths.read(params_.problem, lane(), 32);
      __syncwarp();
    } else {
      ptx::follow_previous_kernel();
    }
    if (!params_.plan.teams) {
      post_legs(ListedPieces(params_), false);
      return;
    }
    const GuessedLengths* lengths = guesses ? &shared_.lengths : nullptr;
    while (!post_legs(TeamPieces<kColumns, Config::kChunks>(params_, lengths), guesses))
      guesses = false;
  }

 private:
  // False if a guess proves wrong, before anything is posted.
  template <class Source>
  FLASH_DEVICE bool post_legs(Source source, bool guesses) {
    PipelineState<1> at;
    Interval left{0, 0};  // of the piece at hand
    for (unsigned serial = 0;; ++serial, at.advance()) {
      PlannedLeg<Config>& leg = shared_.work[serial];
      shared_.leg_pipeline.await_empty(at);
      __syncwarp();
      const bool resumes = !left.empty(), exists = resumes || source.next(leg);
      if (resumes && lane() == 0) static_cast<Piece&>(leg) = shared_.work[serial - 1];
      __syncwarp();
      if (exists) {
        if (!resumes) left = leg.blocks;
        // Downwards, so that the masked blocks come first.
        const Interval blocks{greater(left.end - kLegBlocks, left.begin), left.end};
        left.end = blocks.begin;
        prefetch_table(leg.tile, blocks);
        __syncwarp();
        if (lane() == 0) plan(leg, blocks, resumes, !left.empty());
      } else if (lane() == 0) {
        leg.unit = kNoUnit;
      }
      if (guesses && serial == 0 && !confirm_guess()) return false;
      shared_.post(leg);
      if (!resumes) source.file();
      if (!exists) return true;
    }
  }

  FLASH_DEVICE bool confirm_guess() {
    ptx::follow_previous_kernel();
    const bool changed = shared_.lengths.read(params_.problem, lane(), 32);
    __syncwarp();
    return !__any_sync(kAllLanes, changed);
  }

  // There is at least one step, perhaps wholly masked.
  FLASH_DEVICE void plan(PlannedLeg<Config>& leg, Interval blocks, bool resumes,
                         bool pauses) const {
    const Problem& problem = params_.problem;
    const Schedule& schedule = params_.schedule;
    const Tile tile = leg.tile;
    const Band band = band_of(problem, tile, false, Config::kChunks);
    decltype(leg.classifier) classifier(schedule, tile, band, false, leg.unit);
    if (problem.tree_mask) classifier.mask_from(first_draft(problem, tile.column_length));
    const Interval visible = blocks.within(classifier.range());
    blocks = visible.empty() ? Interval{blocks.begin, blocks.begin + 1} : visible;
    Interval seen = Sight::of(band, tile.row, schedule.tile_rows).of_any;
    // Later tiles' keys may fill the last block, which then need not be gathered.
    if (!seen.empty())
      seen.end =
          lesser<int>(round_up<unsigned>(seen.end, kColumns), band.seen_by(band.rows - 1).end);
    // Boxes within a table's pages are a power of two.
    const bool lines_up =
        params_.cache.table_width == 1 || (tile.column_start & (params_.box_rows - 1)) == 0;

    leg.blocks = blocks;
    leg.resumes = resumes;
    leg.pauses = pauses;
    leg.read_once = params_.outgrows_l2 && streams_alone(schedule, tile);
    leg.kv_head = params_.units_per_stream.divide(leg.unit).quotient;
    leg.idle_warps =
        (~0u << ceil_div<unsigned>(rows_in_use(schedule, tile), 16)) * Step::kFirstWarpIdle;
    leg.seen = seen;
    leg.boxed = params_.box_rows && lines_up ? whole_blocks_of(seen, kColumns) : Interval{0, 0};
    leg.fast = Config::kFastLoop
                   ? classifier.full_run(schedule).within({blocks.begin + 1, kMaxRows})
                   : Interval{0, 0};
    leg.classifier = classifier;
  }

  // Its entries may come from DRAM, which can take longer than a step.
  FLASH_DEVICE void prefetch_table(const Tile& tile, Interval blocks) const {
    constexpr int kLineEntries = 32;
    const CacheLayout& cache = params_.cache;
    if (!cache.table) return;
    const auto entry_of = [&](int block) {
      return params_.page_size.divide(tile.column_start + block * kColumns).quotient;
    };
    const int32_t* row = cache.table + int64_t{tile.batch} * cache.table_width;
    const int first = entry_of(blocks.begin);
#pragma unroll 1
    for (int entry = lesser(entry_of(blocks.end), cache.table_width - 1) - kLineEntries * lane();
         entry >= first; entry -= 32 * kLineEntries) {
      ptx::prefetch_line(row + entry);
    }
  }

  const SplitParams& params_;
  Storage& shared_;
};

}  // namespace flash::sm90
