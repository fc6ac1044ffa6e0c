// The three producer warps that copy: one for each part of a head.
//
// A whole block of keys comes by TMA, in boxes that each lie within a page. Queries, chosen keys,
// small pages and the blocks at a sequence's ends are gathered row by row. A copier finds a block's
// rows before it waits for the block's buffer, which hides the latency of that.
#pragma once

#include "cuda/sm90/split/copiers.cuh"
#include "cuda/sm90/wide/storage.cuh"

namespace flash::sm90 {

template <class Config, HeadPart kPart>
class PartCopier {
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kNotice = 3;  // the stages that the scheduler gets to find a piece
  // The scorer waits for this part first. So its copier also reports bad indices and which entries
  // are keys, and says when the work is over.
  static constexpr bool kLeads = kPart == kMiddle;
  static constexpr bool kHasRotary = kIsLatent<Config> && kPart == kBack;

  // A row of a source. It is read as zeros if its `entry` is kNoRow.
  struct Place {
    int entry, row, head;
  };

 public:
  FLASH_DEVICE PartCopier(const WideParams& params, WideStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void run() {
    follow_legs(shared_, [&](PlannedLeg<Config>& leg, auto ask_for_next) {
      copy_queries(leg);
      const int stages = uniform(leg.blocks.size()) * (kIsLatent<Config> ? 1 : 2);
#pragma unroll 1
      for (int i = 0; i < stages; ++i, at_.advance()) {
        if (i == greater(stages - kNotice, 0)) ask_for_next();
        const bool are_values = !kIsLatent<Config> && (i == stages - 1 || (i > 0 && i % 2 == 0));
        const int step = kIsLatent<Config> ? i : are_values ? (i - 1) / 2 : (i + 1) / 2;
        const int block = leg.blocks.end - 1 - step;
        if (uniform(leg.boxed.covers(block, 1))) {
          copy_boxes(leg, block * kColumns, are_values ? kOfValues : kOfKeys);
        } else {
          copy_rows(leg, block * kColumns, are_values ? kOfValues : kOfKeys);
        }
      }
    });
    if constexpr (kLeads) {
      await_buffer();
      arrive_as_warp(landed());
    }
  }

 private:
  FLASH_DEVICE auto& pipeline() const { return shared_.template pipeline<kPart>(); }
  FLASH_DEVICE void await_buffer() const { pipeline().await_empty(at_.template of<kPart>()); }
  FLASH_DEVICE ptx::Barrier& landed() const { return pipeline().full(at_.template of<kPart>()); }

  // Calls visit(tile, source) for what this warp copies of an input.
  template <class Visit>
  FLASH_DEVICE void each_tile(WideInput input, Visit visit) const {
    visit(shared_.template tile<kPart>(at_), params_.sources[kPart][input]);
    if constexpr (kHasRotary) {
      visit(shared_.template tile<kRotary>(at_), params_.sources[kRotary][input]);
    }
  }

  FLASH_DEVICE void copy_queries(Leg& leg) {
    const Tile& tile = leg.tile;
    const int32_t* ends = params_.appended_ends;
    if (kLeads && ends && tile.row < tile.row_length && ends[tile.batch] < 0) {
      leg.tile.poisoned = true;
    }
    await_buffer();
#pragma unroll 1
    for (int first = 0; first < Config::kRows; first += 32) {
      const PackedHeads heads{params_.packed_heads, leg.unit};
      const int row = first_own_row() + first + lane();
      gather(kOfQueries, first,
             {row < rows_in_use(params_.schedule, tile) ? tile.batch : kNoRow,
              tile.row_start + tile.row + heads.token(row), heads.head(row)});
    }
    arrive_after_gathering(landed());
    at_.advance();
  }

  // The page and row of a key that the tile sees. The page is unchecked.
  FLASH_DEVICE Place place_in_table(const PlannedLeg<Config>& leg, int key) const {
    const auto [entry, row] = params_.page_size.divide(leg.tile.column_start + key);
    return {params_.cache.page_of(leg.tile.batch, entry), row, leg.kv_head};
  }

  // TMA reads a page that does not exist as zeros.
  FLASH_DEVICE void copy_boxes(PlannedLeg<Config>& leg, int first_key, WideInput input) {
    const int own_key = lesser(lane() * params_.box_rows, kColumns - params_.box_rows);
    const Place own = place_in_table(leg, first_key + own_key);
    if (kLeads && !params_.cache.has_page(own.entry)) leg.tile.poisoned = true;
    // A part that has a stage less has no time to meet the other member.
    if (params_.is_paired && kStagesOf<Config, kPart> == Config::kStages) {
      load_boxes<true>(input, own, leg.read_once);
    } else {
      load_boxes<false>(input, own, leg.read_once);
    }
  }

  // Lane b has the place of box b.
  template <bool kPaired>
  FLASH_DEVICE void load_boxes(WideInput input, Place own, bool read_once) {
    if (params_.prefetches[kPart]) {
      each_box<kPaired>(input, own, [](uint32_t, const CUtensorMap& map, ptx::Corner at) {
        ptx::prefetch_box_to_l2(map, at);
      });
    }
    const uint64_t policy = ptx::l2_policy(read_once);
    constexpr int kBytes =
        PartTile<Config, kPart>::kBytes + kHasRotary * PartTile<Config, kRotary>::kBytes;
    await_buffer();
    pipeline().fill(at_.template of<kPart>(), kBytes, [](ptx::Barrier&) {});
    if constexpr (kPaired) shared_.meetings[kPart].attend(meeting_at_);
    each_box<kPaired>(input, own, [&](uint32_t to, const CUtensorMap& map, ptx::Corner at) {
      if constexpr (kPaired) {
        ptx::load_box_for_pair(to, map, at, landed(), policy);
      } else {
        ptx::load_box(to, map, at, landed(), policy);
      }
    });
  }

  // One lane calls visit(destination, map, corner). A pair's members take every other panel.
  template <bool kPaired, class Visit>
  FLASH_DEVICE void each_box(WideInput input, Place own, Visit visit) const {
    const int first_panel = kPaired ? ptx::cluster_rank() : 0;
#pragma unroll 1
    for (int box = 0, key = 0; key < kColumns; ++box, key += params_.box_rows) {
      // Unlike shuffles, these stay out of shared memory's queue.
      const int page = __reduce_or_sync(kAllLanes, lane() == box ? own.entry : 0);
      const int row = __reduce_or_sync(kAllLanes, lane() == box ? own.row : 0);
      if (!ptx::elect_one()) continue;
      each_tile(input, [&](auto& tile, const PartSource& source) {
#pragma unroll
        for (int first = 0; first < tile.kPanels; first += 1 + kPaired) {
          const int panel = first + first_panel;
          if (tile.kPanels % 2 && panel == tile.kPanels) break;
          visit(
              tile.address(panel) + key * kSwizzleBytes, params_.maps[source.map],
              ptx::Corner{source.first_channel + panel * tile.kPanelColumns, row, own.head, page});
        }
      });
    }
    __syncwarp();
  }

  FLASH_DEVICE void copy_rows(PlannedLeg<Config>& leg, int first_key, WideInput input) {
    Place places[2];
    find_rows(leg, first_key + lane(), places);
    if (params_.prefetches[kPart]) {
      for (const Place& place : places) prefetch(input, place);
    }
    await_buffer();
#pragma unroll 1
    for (int first = 0; first < kColumns; first += 32, places[0] = places[1]) {
      if constexpr (kLeads) {
        const uint32_t keys = __ballot_sync(kAllLanes, places[0].entry != kNoRow);
        if (lane() == 0) shared_.chosen[at_.template of<kPart>().stage][first / 32] = keys;
      }
      gather(input, first, places[0]);
    }
    arrive_after_gathering(landed());
  }

  // Of a key and the one 32 after it. One that the tile cannot see is read as zeros, since its slot
  // may hold NaN and its page may have been freed.
  FLASH_DEVICE void find_rows(PlannedLeg<Config>& leg, int key, Place (&places)[2]) const {
    const Problem& problem = params_.problem;
    const Tile& tile = leg.tile;
    bool are_keys[2] = {leg.seen.covers(key, 1), leg.seen.covers(key + 32, 1)};
    if (problem.has_indices) {
      const int64_t token =
          (problem.packed() ? tile.row_start : int64_t{tile.batch} * problem.queries.rows) +
          tile.row;
      const int32_t* entries = params_.indices + (token * problem.keys.rows + key);
      const int slots[2] = {are_keys[0] ? entries[0] : -1, are_keys[1] ? entries[32] : -1};
      if (key >= kColumns) ptx::prefetch_to_l1(entries - kColumns + lane());  // the next block's
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Divisor::Result slot = params_.page_size.divide(slots[i]);
        places[i] = {slots[i] < 0 ? kNoRow : slot.quotient, slot.remainder, leg.kv_head};
        are_keys[i] = slots[i] != -1;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        places[i] = are_keys[i] ? place_in_table(leg, key + 32 * i) : Place{kNoRow, 0, leg.kv_head};
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = params_.cache.has_page(places[i].entry);
      if (kLeads && are_keys[i] && !exists) leg.tile.poisoned = true;
      if (!exists) places[i].entry = kNoRow;
    }
    __syncwarp();
  }

  // Only in a compact source.
  static FLASH_DEVICE const char* address_of(const PartSource& source, Place place) {
    return ptx::advanced<kChunkBytes>(static_cast<const char*>(source.tensor.data),
                                      source.strides.offset(place.entry, place.row, place.head));
  }

  FLASH_DEVICE void prefetch(WideInput input, Place place) const {
    each_tile(input, [&](auto& tile, const PartSource& source) {
      const char* const row = address_of(source, place);
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        if (source.has_whole_lines && place.entry != kNoRow)
          ptx::prefetch_line(row + panel * kSwizzleBytes);
      }
    });
  }

  // 32 rows, one from each lane's `place`.
  FLASH_DEVICE void gather(WideInput input, int first_row, Place place) const {
    const bool exists = place.entry != kNoRow, all_exist = __all_sync(kAllLanes, exists);
    each_tile(input, [&](auto& tile, const PartSource& source) {
      if (source.has_whole_lines && all_exist) {
        gather_lines(tile, first_row, address_of(source, place));
        return;
      }
      const RowSource rows{source.tensor.data, source.channels, kChunkBytes, params_.is_compact,
                           chunks_within(tile, source.channels)};
      const int chunk =
          rows.is_compact ? source.strides.offset(place.entry, place.row, place.head) : 0;
      gather_rows<Config>(tile, first_row, rows, exists ? chunk : kNoRow, [&](int) {
        return source.tensor.offset(place.entry, place.row, place.head);
      });
    });
  }

  const WideParams& params_;
  WideStorage<Config>& shared_;
  StageState<Config> at_;
  PipelineState<1> meeting_at_;
};

}  // namespace flash::sm90
