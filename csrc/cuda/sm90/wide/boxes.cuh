// Brings one part of a whole block of keys by TMA, in boxes that each lie within a page.
#pragma once

#include "cuda/sm90/wide/storage.cuh"

namespace flash::sm90 {

// Of a key that the tile sees. The page is unchecked.
FLASH_DEVICE Place place_in_table(const WideParams& params, const Tile& tile, int kv_head,
                                  int key) {
  const auto [entry, row] = params.page_size.divide(tile.column_start + key);
  return {params.cache.page_of(tile.batch, entry), row, kv_head};
}

// For one warp, and one stage.
template <class Config, HeadPart kPart>
class BoxCopy {
  using Element = typename Config::KeyValue;
  static constexpr int kColumns = Config::kColumns;
  static constexpr bool kHasRotary = kIsLatent<Config> && kPart == kBack;

 public:
  FLASH_DEVICE BoxCopy(const WideParams& params, WideStorage<Config>& shared, StageState<Config> at,
                       WideInput input)
      : params_(params), shared_(shared), at_(at), input_(input) {}

  // TMA reads a page that does not exist as zeros.
  FLASH_DEVICE void run(PlannedLeg<Config>& leg, int first_key, PipelineState<1>& meeting_at) {
    const int own_key = lesser(lane() * params_.box_rows, kColumns - params_.box_rows);
    own_ = place_in_table(params_, leg.tile, leg.kv_head, first_key + own_key);
    if (kPart == kMiddle && !params_.cache.has_page(own_.entry)) leg.tile.poisoned = true;
    // A part that has a stage less has no time to meet the other member.
    if (params_.is_paired && kStagesOf<Config, kPart> == Config::kStages) {
      load<true>(leg.read_once, meeting_at);
    } else {
      load<false>(leg.read_once, meeting_at);
    }
  }

 private:
  template <bool kPaired>
  FLASH_DEVICE void load(bool read_once, PipelineState<1>& meeting_at) {
    if (params_.prefetches[kPart]) {
      each_box<kPaired>([](uint32_t, const CUtensorMap& map, ptx::Corner at) {
        ptx::prefetch_box_to_l2(map, at);
      });
    }
    constexpr int kLines = kLinesOf<Element, kPart> + kHasRotary * kLinesOf<Element, kRotary>;
    const uint64_t policy = ptx::l2_policy(read_once);
    auto& pipeline = shared_.template pipeline<kPart>();
    const auto stage = at_.template of<kPart>();
    ptx::Barrier& landed = pipeline.full(stage);
    pipeline.await_empty(stage);
    pipeline.fill(stage, kLines * kColumns * kSwizzleBytes, [](ptx::Barrier&) {});
    if constexpr (kPaired) shared_.meetings[kPart].attend(meeting_at);
    each_box<kPaired>([&](uint32_t to, const CUtensorMap& map, ptx::Corner at) {
      if constexpr (kPaired) {
        ptx::load_box_for_pair(to, map, at, landed, policy);
      } else {
        ptx::load_box(to, map, at, landed, policy);
      }
    });
    if (lane() < kCopiers - 1) landed.arrive();  // for the copiers that have other parts
    __syncwarp();
  }

  // One lane calls visit(destination, map, corner). A pair's members take every other line.
  template <bool kPaired, class Visit>
  FLASH_DEVICE void each_box(Visit visit) const {
    const int first_line = kPaired ? ptx::cluster_rank() : 0;
#pragma unroll 1
    for (int box = 0, key = 0; key < kColumns; ++box, key += params_.box_rows) {
      // Unlike shuffles, these stay out of shared memory's queue.
      const int page = __reduce_or_sync(kAllLanes, lane() == box ? own_.entry : 0);
      const int row = __reduce_or_sync(kAllLanes, lane() == box ? own_.row : 0);
      const auto each_line = [&](const auto& tile, int lines, const WideSource& source,
                                 int first_channel) {
#pragma unroll
        for (int first = 0; first < lines; first += 1 + kPaired) {
          const int line = first + first_line;
          if (lines % 2 && line == lines) break;
          const int channel = first_channel + line * int{kSwizzleBytes / sizeof(Element)};
          visit(tile.address(line * kPanelsPerLine<Element>) + key * kSwizzleBytes,
                params_.maps[source.map], ptx::Corner{channel, row, own_.head, page});
        }
      };
      if (ptx::elect_one()) {
        each_line(shared_.template tile<kPart>(at_), kLinesOf<Element, kPart>,
                  params_.sources[input_], kFirstChannelOf<kPart>);
        if constexpr (kHasRotary) {
          each_line(shared_.template tile<kRotary>(at_), kLinesOf<Element, kRotary>,
                    params_.rotary_sources[input_],
                    params_.problem.has_qv ? 0 : kFirstChannelOf<kRotary>);
        }
      }
    }
    __syncwarp();
  }

  const WideParams& params_;
  WideStorage<Config>& shared_;
  const StageState<Config> at_;
  const WideInput input_;
  Place own_;  // of the box with this lane's number
};

}  // namespace flash::sm90
