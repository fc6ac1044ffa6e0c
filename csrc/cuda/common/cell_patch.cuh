// What a Mask keeps of a warp's 16 rows of a block. docs/masks.md has the format.
#pragma once

#include "cuda/common/score_rules.cuh"

namespace flash::cuda {

// Past the last row or column it reads that one again. The band hides those.
template <int kColumns, bool kKeysAreRows>
class CellPatch {
  using Visible = LaneMask<kColumns>;
  using Bits = typename Visible::Bits;
  static constexpr int kCell = CellMask::kCell;

 public:
  // `first_column` is a multiple of kColumns. Rows beyond the cell of `first_row` get any bits.
  FLASH_DEVICE CellPatch(const Problem& problem, int batch, int head, int first_row,
                         int first_column)
      : problem_(problem),
        mask_(problem.mask),
        slice_((mask_.batch > 1 ? batch * mask_.heads : 0) + (mask_.heads > 1 ? head : 0)),
        first_row_(first_row),
        first_column_(first_column) {}

  FLASH_DEVICE void hide(Visible& visible) const {
    if (mask_.bitmaps) {
      hide_by_bitmaps(visible);
    } else if constexpr (kKeysAreRows) {
      hide_by_rows_intervals(visible);
    } else {
      hide_by_columns_intervals(visible);
    }
  }

 private:
  // A lane's two bits in each eight of 32 columns, side by side. The product's terms never meet.
  static FLASH_DEVICE uint32_t own_bits(uint32_t word) {
    return (word >> lane_column() & 0x03030303) * 0x01041040 >> 24;
  }

  FLASH_DEVICE void hide_by_bitmaps(Visible& visible) const {
    // A line of a bitmap comes at once if the block is whole cells, and else in halves.
    constexpr int kRun = kColumns % kCell ? 32 : kCell;
    struct alignas(kRun / 8) Run {
      uint32_t words[kRun / 32];
    };
    const int early_columns = kColumns % 32 ? first_column_ % 32 : 0;
    Bits kept[2] = {}, lost = 0;
#pragma unroll
    for (int first = 0; first < kColumns; first += kRun) {
      const unsigned column = first_column_ - early_columns + first;
      const unsigned code = code_at(column);
      const bool exists = code < unsigned(mask_.bitmap_count);
      const uint64_t bitmap = exists ? code : CellMask::kFull;
      const Run* const runs = reinterpret_cast<const Run*>(mask_.bitmaps) +
                              ((2 * bitmap + kKeysAreRows) * kCell * kCell + column % kCell) / kRun;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Run run = runs[unsigned(row_of(half)) % kCell * (kCell / kRun)];
#pragma unroll
        for (int word = 0; word < kRun / 32; ++word)
          kept[half] |= own_bits(run.words[word]) << (first / 4 + 8 * word);
      }
      if (!exists) lost |= ((1u << kRun / 4) - 1) << first / 4;
    }
    visible.bits[0] &= kept[0] >> early_columns / 4;
    visible.bits[1] &= kept[1] >> early_columns / 4;
    visible.spoilt = lost >> early_columns / 4;
  }

  FLASH_DEVICE unsigned code_at(unsigned column) const {
    const unsigned query_cells = ceil_div<unsigned>(problem_.queries.rows, kCell),
                   key_cells = ceil_div<unsigned>(problem_.keys.rows, kCell);
    const unsigned query = lesser((kKeysAreRows ? column : first_row_) / kCell, query_cells - 1),
                   key = lesser((kKeysAreRows ? first_row_ : column) / kCell, key_cells - 1);
    return mask_.cells[(uint64_t{unsigned(slice_)} * query_cells + query) * key_cells + key];
  }

  FLASH_DEVICE void hide_by_rows_intervals(Visible& visible) const {
    const Interval* const intervals[2] = {intervals_of(row_of(0)), intervals_of(row_of(1))};
    Bits kept[2] = {};
#pragma unroll 1
    for (int i = 0; i < mask_.interval_count; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        kept[half] |= visible.bits_within(in_range(intervals[half][i]));
    }
    visible.bits[0] &= kept[0];
    visible.bits[1] &= kept[1];
  }

  // Each lane finds the rows that see two columns, and then fetches those of its own columns.
  FLASH_DEVICE void hide_by_columns_intervals(Visible& visible) const {
    Bits kept[2] = {};
#pragma unroll
    for (int first = 0; first < kColumns; first += 64) {
      const int key = first_column_ + first + 2 * lane(), last_key = problem_.keys.rows - 1;
      const Interval* const intervals[2] = {intervals_of(lesser(key, last_key)),
                                            intervals_of(lesser(key + 1, last_key))};
      uint32_t seeing = 0;
#pragma unroll 1
      for (int i = 0; i < mask_.interval_count; ++i) {
        seeing |= rows_within(intervals[0][i]) | rows_within(intervals[1][i]) << 16;
      }
#pragma unroll
      for (int column = 0; column < 64 && first + column < kColumns; column += 8) {
        const uint32_t pair = __shfl_sync(kAllLanes, seeing, column / 2 + lane() % 4) >> lane_row();
        const uint32_t side_by_side = (pair & 0x101) | (pair >> 15 & 0x202);
        kept[0] |= (side_by_side & 3) << (first + column) / 4;
        kept[1] |= side_by_side >> 8 << (first + column) / 4;
      }
    }
    visible.bits[0] &= kept[0];
    visible.bits[1] &= kept[1];
  }

  // A bit for each of the warp's rows.
  FLASH_DEVICE uint32_t rows_within(Interval queries) const {
    const auto before = [&](int row) {
      return (1u << (clamp(row, first_row_, first_row_ + 16) - first_row_)) - 1;
    };
    return before(queries.end) & ~before(queries.begin);
  }

  // Nobody has checked them.
  static FLASH_DEVICE Interval in_range(Interval queries) {
    return {clamp(queries.begin, 0, kMaxRows), clamp(queries.end, 0, kMaxRows)};
  }

  FLASH_DEVICE const Interval* intervals_of(int key) const {
    const int64_t first = (int64_t{slice_} * problem_.keys.rows + key) * mask_.interval_count;
    return reinterpret_cast<const Interval*>(mask_.intervals) + first;
  }

  FLASH_DEVICE int row_of(int half) const {
    const Side& rows = kKeysAreRows ? problem_.keys : problem_.queries;
    return lesser(first_row_ + lane_row() + 8 * half, rows.rows - 1);
  }

  const Problem& problem_;
  const CellMask& mask_;
  const int slice_, first_row_, first_column_;
};

}  // namespace flash::cuda
