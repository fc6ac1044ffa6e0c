// A Mask's cells, whichever side is resident: empty ones are skipped, and only partial ones are
// masked. docs/masks.md has the format.
#pragma once

#include "hip/schedule.h"

namespace flash::hip {

// What one query head's workgroup sees of them. Its functions are only for a call with a Mask.
template <class C, class Work>
class Cells {
  static constexpr unsigned kCell = CellMask::kCell, kWord = 32;
  static_assert(!C::kHasEveryOption || (kWord % C::kStreamedRows == 0 && kWord % C::kWaveRows == 0),
                "a tile lies in one word of a bitmap, and a wave's rows fit one");

 public:
  FLASH_DEVICE Cells(const Problem& problem, const Work& work, int head)
      : problem_(problem),
        mask_(problem.mask),
        work_(work),
        slice_((mask_.batch > 1 ? work.sequence * mask_.heads : 0) + (mask_.heads > 1 ? head : 0)) {
  }

  // See Mask::next(). A wave looks at as many cells at a time as it has lanes.
  FLASH_DEVICE int next(int first, int end) {
    for (; first < end; first = (scouted_ + kLanes) * kCell) {
      const int cell = first / kCell;
      if (cell >= scouted_ + kLanes) {
        scouted_ = cell;
        seen_ = seen_from(cell);
      }
      if (const uint64_t ahead = seen_ >> (cell - scouted_)) {
        return clamp<int>((cell + __builtin_ctzll(ahead)) * kCell, first, end);
      }
    }
    return end;
  }

  // For a wave that has rows.
  FLASH_DEVICE uint32_t classify(int first) const {
    const int32_t code = own_code(first);
    return code == CellMask::kEmpty ? kHidden : code == CellMask::kFull ? 0 : kCrossesCells;
  }

  FLASH_DEVICE void mask(Scores<C>& scores, int first) const {
    if (mask_.bitmaps) {
      mask_by_bitmap(scores, first);
    } else if constexpr (C::kKeysResident) {
      mask_rows(scores, [&](int key) { return queries_of(key, first); });
    } else {
      mask_columns(scores, queries_of(first + lane_index() % kWord, work_.wave_first));
    }
  }

 private:
  static FLASH_DEVICE unsigned cells_of(const Side& side) {
    return ceil_div<unsigned>(side.rows, kCell);
  }

  FLASH_DEVICE const int32_t* code_at(unsigned resident_row, unsigned streamed_cell) const {
    const unsigned own_cell = resident_row / kCell;
    const uint64_t row = uint64_t{slice_} * cells_of(problem_.queries) +
                         (C::kKeysResident ? streamed_cell : own_cell);
    return mask_.cells + row * cells_of(problem_.keys) +
           (C::kKeysResident ? own_cell : streamed_cell);
  }

  // Bit i is set unless cell `first + i` is empty for the whole workgroup, which has rows.
  FLASH_DEVICE uint64_t seen_from(int first) const {
    const unsigned cell =
        lesser<unsigned>(first + lane_index(), cells_of(streamed_side<C>(problem_)) - 1);
    int32_t codes = CellMask::kEmpty;
    FLASH_UNROLL
    for (int row = 0; row < C::kResidentRows; row += kCell) {
      codes |= *code_at(lesser(work_.tile_first + row, work_.resident.length - 1), cell);
    }
    return ballot(codes != CellMask::kEmpty);
  }

  FLASH_DEVICE int32_t own_code(unsigned first) const {
    return dialect::scalar_load(code_at(work_.wave_first, first / kCell));
  }

  FLASH_DEVICE void mask_by_bitmap(Scores<C>& scores, unsigned first) const {
    const unsigned code = own_code(first);
    if (code >= unsigned(mask_.bitmap_count)) {
      scores.for_each([&](int block, int slot) { scores.values[block][slot] = kNaN; });
      return;
    }
    const uint32_t* words = mask_.bitmaps + (uint64_t{code} * 2 + C::kKeysResident) * kCell * 2;
    mask_rows(scores, [&](unsigned row) {
      return words[row % kCell * 2 + first / kWord % 2] >> first % kWord;
    });
  }

  // A bit for each query from `first` on that sees `key`. The band hides keys that do not exist.
  FLASH_DEVICE uint32_t queries_of(int key, int first) const {
    const int64_t row = int64_t{slice_} * problem_.keys.rows + lesser(key, problem_.keys.rows - 1);
    const auto* intervals = reinterpret_cast<const Interval*>(mask_.intervals);
    const auto before = [&](int query) {
      return uint32_t((uint64_t{1} << (clamp<int>(query, first, first + kWord) - first)) - 1);
    };
    uint32_t bits = 0;
#pragma nounroll
    for (int i = 0; i < mask_.interval_count; ++i) {
      const Interval queries = intervals[row * mask_.interval_count + i];
      bits |= before(queries.end) & ~before(queries.begin);
    }
    return bits;
  }

  // kept_by(row) has a bit for each of the tile's streamed rows.
  template <class KeptBy>
  FLASH_DEVICE void mask_rows(Scores<C>& scores, KeptBy kept_by) const {
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      const uint32_t kept = kept_by(work_.token(block)) >> scores.streamed_row(0);
      FLASH_UNROLL
      for (int slot = 0; slot < scores.kSlots; ++slot) {
        if (!(kept >> scores.streamed_row(slot, 0) & 1)) scores.values[block][slot] = -kInfinity;
      }
    }
  }

  // Lane i brings a bit for each of the wave's rows, which says whether it keeps streamed row i.
  FLASH_DEVICE void mask_columns(Scores<C>& scores, uint32_t keeping) const {
    FLASH_UNROLL
    for (int slot = 0; slot < scores.kSlots; ++slot) {
      const uint32_t rows = read_lane(keeping, scores.streamed_row(slot)) >> lane_in_group();
      FLASH_UNROLL
      for (int block = 0; block < C::kBlocks; ++block) {
        if (!(rows >> block * kBlock & 1)) scores.values[block][slot] = -kInfinity;
      }
    }
  }

  const Problem& problem_;
  const CellMask& mask_;
  const Work& work_;
  unsigned slice_;
  int scouted_ = -kLanes;  // the first of the cells that `seen_` has a bit for
  uint64_t seen_ = 0;
};

}  // namespace flash::hip
