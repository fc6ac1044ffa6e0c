// Masks and score options on one block of scores, with either queries or keys as its rows.
#pragma once

#include "core/alibi.h"
#include "core/dropout.h"
#include "core/schedule.h"
#include "cuda/common/cell_patch.cuh"
#include "cuda/common/divisor.h"
#include "cuda/common/score_rules.cuh"

namespace flash::cuda {

// What a tile's rows stand for: the tokens of one head, ...
struct OneHead {
  int index;

  FLASH_DEVICE OneHead(int head) : index(head) {}
  FLASH_DEVICE int token(int row) const { return row; }
  FLASH_DEVICE int head(int) const { return index; }
};

// ... or each token's heads in a unit.
struct PackedHeads {
  const Divisor& heads;
  int unit;

  FLASH_DEVICE int token(int row) const { return heads.divide(row).quotient; }
  FLASH_DEVICE int head(int row) const {
    return unit * heads.value() + heads.divide(row).remainder;
  }
};

// What may hide a block's scores, beside the band.
struct MaskSources {
  bool chunks, segments, cells, tree;

  static FLASH_DEVICE MaskSources all_of(const Problem& problem) {
    return {true, bool(problem.keys.segment_ids), bool(problem.mask.cells),
            bool(problem.tree_mask)};
  }
};

template <int kColumns, bool kKeysAreRows, class Heads = OneHead>
class ScoreBlock {
 public:
  using Scores = Fragment<kColumns>;
  static constexpr bool kPacksHeads = std::is_same_v<Heads, PackedHeads>;

  // `warp_row` counts within the tile, and `first_column` within the sequence.
  FLASH_DEVICE ScoreBlock(const Problem& problem, const Tile& tile, Heads heads, int warp_row,
                          int first_column)
      : problem_(problem),
        tile_(tile),
        heads_(heads),
        row_in_tile_(warp_row + lane_row()),
        column_(first_column + lane_column()) {}

  FLASH_DEVICE const Tile& tile() const { return tile_; }

  // Sets what is hidden to -inf.
  FLASH_DEVICE void mask(Scores& scores, MaskSources by) const {
    const LaneMask<kColumns> visible = find_visible(by);
    if (by.cells) visible.spoil(scores);
    visible.apply(scores);
  }

  FLASH_DEVICE LaneMask<kColumns> find_visible(MaskSources by) const {
    const Band band = band_of(problem_, tile_, kKeysAreRows, by.chunks);
    LaneMask<kColumns> visible(column_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Interval seen = band.seen_by(row(half));
      visible.show(half, {seen.begin, row(half) < band.rows ? seen.end : 0});
    }
    if (by.segments) hide_other_segments(visible.bits);
    if (by.cells) {  // in which case a tile has one head
      const CellPatch<kColumns, kKeysAreRows> patch(problem_, tile_.batch, head(0),
                                                    row(0) - lane_row(), column_ - lane_column());
      patch.hide(visible);
    }
    if (by.tree) visible.hide_by_tree(problem_, tile_.batch, {row(0), row(1)}, tile_.column_length);
    return visible;
  }

  // The signed distance from the diagonal of this lane's first element in a row.
  FLASH_DEVICE float alibi_distance(int half) const {
    const int64_t origin = kKeysAreRows
                               ? -alibi_origin(problem_, tile_.column_length, tile_.row_length)
                               : alibi_origin(problem_, tile_.row_length, tile_.column_length);
    return origin + (column_ - row(half));
  }

  FLASH_DEVICE float alibi_slope(int half) const {
    return flash::alibi_slope(problem_, tile_.batch, head(half));
  }

  // scores * scale + bias, straight from global memory, which suits any strides and each type
  // that suits_bias().
  FLASH_DEVICE void add_bias(Scores& logits, float scale) const {
    const ScoreTensor& bias = problem_.bias;
    if (bias.dtype == DType::kFloat32) {
      add_each<float>(logits, scale, [](float value) { return value; });
    } else if (bias.dtype == DType::kBool) {
      add_each<uint8_t>(logits, scale, [](uint8_t keep) { return keep ? 0.f : -CUDART_INF_F; });
    } else if (bias.dtype == DType::kFloat16 || bias.dtype == DType::kBFloat16) {
      add_each<uint16_t>(logits, scale, [&](uint16_t bits) {
        return (bias.dtype == DType::kFloat16 ? unpack_pair<Half>(bits)
                                              : unpack_pair<BFloat16>(bits))
            .x;
      });
    }
  }

  // Zeroes what dropout drops.
  FLASH_DEVICE void drop(Scores& values, DropoutStream row_stream,
                         const ColumnValues<uint32_t, kColumns>& column_keys) const {
    const uint32_t row_keys[2] = {row_stream.key(row(0)), row_stream.key(row(1))};
    values.each([&](float& value, Slot at) {
      if (!dropout_keeps(row_keys[at.half], column_keys[at], problem_.dropout_threshold))
        value = 0.f;
    });
  }

 private:
  using Bits = typename LaneMask<kColumns>::Bits;

  // Lane b loads the IDs behind bit b of all four lanes of a quad, so that a ballot is a finished
  // mask. It takes one round for each distinct ID among the warp's rows, which is usually one.
  FLASH_DEVICE void hide_other_segments(Bits (&visible)[2]) const {
    const int64_t* row_ids = rows().segment_ids + int64_t{tile_.batch} * rows().rows;
    // Lane r has that of the warp's row r.
    const int own_row = tile_.row + heads_.token(row_in_tile_ - lane_row() + lane() % 16);
    const int64_t own_id = row_ids[lesser(own_row, rows().rows - 1)];
    const int first = column_ - lane_column() + lane() / 2 * 8 + lane() % 2;
    const int64_t* ids = columns().segment_ids + (int64_t{tile_.batch} * columns().rows + first);
    int64_t seen[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) seen[i] = 2 * i < columns().rows - first ? ids[2 * i] : 0;

    for (uint32_t open = kAllLanes; open;) {
      const int64_t id = __shfl_sync(kAllLanes, own_id, __ffs(open) - 1);
      const uint32_t with_id = __ballot_sync(kAllLanes, own_id == id);
      Bits matches = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Bits ballot = __ballot_sync(kAllLanes, seen[i] == id);
        if (lane() % 4 == i) matches = ballot;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (with_id >> (lane_row() + 8 * half) & 1) visible[half] &= matches;
      }
      open &= ~with_id;
    }
  }

  template <class T, class ToFloat>
  FLASH_DEVICE void add_each(Scores& logits, float scale, ToFloat to_float) const {
    each_element<T>(problem_.bias, logits, [&](float& logit, T* from) {
      // Not __ldg: the kernel that writes the bias may have overlapped this one's start.
      logit = fmaf(logit, scale, to_float(*from));
    });
  }

  // Calls visit(value, address) for the lane's elements, in runs that have no branch inside. The
  // branch between them keeps ptxas from computing every address first, which spills.
  template <class T, class Visit>
  FLASH_DEVICE void each_element(const ScoreTensor& tensor, Scores& values, Visit visit) const {
    constexpr int kRun = kColumns / 2;
    T* const rows[2] = {row_of<T>(tensor, 0), row_of<T>(tensor, 1)};
    const int first = ptx::opaque(column_);
#pragma unroll
    for (int run = 0; run < kColumns; run += kRun) {
      if (run > 0 && __all_sync(kAllLanes, first + run >= tile_.column_length)) break;
      values.each([&](float& value, Slot at) {
        if (at.column / kRun * kRun != run) return;
        visit(value, rows[at.half] + stored_column(first + at.column) * column_stride(tensor));
      });
    }
  }

  template <class T>
  FLASH_DEVICE T* row_of(const ScoreTensor& tensor, int half) const {
    const int64_t row_stride = kKeysAreRows ? tensor.key_stride : tensor.query_stride;
    return static_cast<T*>(tensor.data) + tile_.batch * tensor.batch_stride +
           head(half) * tensor.head_stride + stored_row(half) * row_stride;
  }

  static FLASH_DEVICE int64_t column_stride(const ScoreTensor& tensor) {
    return kKeysAreRows ? tensor.query_stride : tensor.key_stride;
  }

  FLASH_DEVICE const Side& rows() const { return kKeysAreRows ? problem_.keys : problem_.queries; }
  FLASH_DEVICE const Side& columns() const {
    return kKeysAreRows ? problem_.queries : problem_.keys;
  }
  FLASH_DEVICE int row(int half) const { return tile_.row + heads_.token(row_in_tile_ + 8 * half); }
  FLASH_DEVICE int head(int half) const { return heads_.head(row_in_tile_ + 8 * half); }

  // Positions past the end are masked anyway, so they may read the last one's value.
  FLASH_DEVICE int stored_row(int half) const { return lesser(row(half), rows().rows - 1); }
  FLASH_DEVICE int stored_column(int column) const { return lesser(column, columns().rows - 1); }

  const Problem& problem_;
  const Tile& tile_;
  Heads heads_;
  int row_in_tile_, column_;  // this lane's first
};

}  // namespace flash::cuda
