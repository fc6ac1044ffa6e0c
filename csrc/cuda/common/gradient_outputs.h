// Where the backward passes leave their results.
#pragma once

#include "core/problem.h"

namespace flash::cuda {

// The fp32 sums that blocks add dQ into, in panels of channels, and within those in groups of 8.
struct QuerySums {
  enum class Layout {
    // (batch, head, panel, row, channel), so that a run of rows is one bulk copy. A row's groups
    // are permuted by its number, which lets a warp stage it without bank conflicts.
    kRows,
    // (panel, octet of rows, group, row's parity, row, channel), so that a warp's atomic addition
    // is one cache line. Rows count as the LSE's elements do.
    kOctets,
  };
  static constexpr int kOctetGroupStride = 8 * 8;

  float* data;
  Layout layout;
  int panels, panel_channels;  // the latter is 32 or 64

  FLASH_INLINE int channels() const { return panels * panel_channels; }
  static FLASH_INLINE int64_t stored_rows(const Problem& problem) {
    return (problem.statistic_count() + 7) & ~7;
  }

  FLASH_INLINE float* in_rows(const Problem& problem, int batch, int head, int panel,
                              int row) const {
    const int64_t head_start = problem.statistic_index(batch, head, 0) * panels;
    return data + (head_start + int64_t{panel} * problem.queries.rows + row) * panel_channels;
  }
  static FLASH_INLINE int group_in_row(int row, int group) { return (group ^ (row & 3)) * 8; }

  // The row's first group.
  FLASH_INLINE float* in_octets(const Problem& problem, int panel, int64_t row) const {
    const int place = (row & 1) * 4 + (row >> 1 & 3);
    return data + (panel * stored_rows(problem) + (row & ~7)) * panel_channels + place * 8;
  }

  FLASH_INLINE float* group_at(const Problem& problem, int batch, int head, int row,
                               int channel) const {
    const int panel = channel / panel_channels, group = (channel - panel * panel_channels) / 8;
    if (layout == Layout::kRows) {
      return in_rows(problem, batch, head, panel, row) + group_in_row(row, group);
    }
    return in_octets(problem, panel, problem.statistic_index(batch, head, row)) +
           group * kOctetGroupStride;
  }
};

// Where a pass leaves the gradient of a resident tensor.
struct GradientOutput {
  HeadTensor rounded;
  // Contiguous fp32 (batch, row, unit, channel), used when several units share a head.
  float* partial_sums;
};

// Lets a pass over keys run beside its neighbours in the stream.
struct Overlap {
  // What delta holds until it is computed. No arithmetic gives this NaN.
  static constexpr uint32_t kPending = 0x7FC0DE17;
  static constexpr int kWriters = 2;

  // Whether it waits for each row's delta, and not for the kernel that computes them.
  bool awaits_delta;
  // If not null, (batch, head): how often a writer has finished a tile whose last head is this.
  int* finished;
};

// All that a backward pass may write. What is null is left out.
struct PassOutputs {
  GradientOutput resident[2];  // dK and dV, or dQ and nothing
  QuerySums query_sums;
  // For LongTiles, fp32 (piece, row in the tile, unit, channel).
  float* piece_sums[2];
  Overlap overlap;
};

}  // namespace flash::cuda
