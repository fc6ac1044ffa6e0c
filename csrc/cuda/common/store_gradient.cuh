// Writes a resident tensor's gradient straight from registers.
#pragma once

#include "core/schedule.h"
#include "cuda/common/gradient_outputs.h"
#include "cuda/common/store_rows.cuh"

namespace flash::cuda {

// Into GradientOutput::partial_sums. `row` counts within the sequence.
template <bool kKeysResident = true, int kWidth>
FLASH_DEVICE void store_partial_sums(const Fragment<kWidth>& sum, float* sums,
                                     const Problem& problem, const Schedule& schedule,
                                     const Tile& tile, int unit, int row, int rows, int channels,
                                     int first_channel) {
  const int64_t row_stride = schedule.units.size() * channels;
  const Side& side = kKeysResident ? problem.keys : problem.queries;
  const int64_t token =
      int64_t{problem.packed() ? 0 : tile.batch} * side.rows + tile.row_start + row;
  store_rows(sum, sums + token * row_stride + unit * channels + first_channel, row_stride, rows,
             channels - first_channel);
}

// `sum` starts at (`warp_row`, `first_channel`) of the tile, whose rows have `channels` in all.
template <class Element, bool kKeysResident = true, int kWidth>
FLASH_DEVICE void store_gradient(const Fragment<kWidth>& sum, const GradientOutput& to,
                                 const Problem& problem, const Schedule& schedule, const Work& work,
                                 int warp_row, int first_channel, int channels) {
  const auto [tile, unit] = work;
  const int row = tile.row + warp_row, rows = tile.row_capacity - row;
  if (to.partial_sums) {
    store_partial_sums<kKeysResident>(sum, to.partial_sums, problem, schedule, tile, unit, row,
                                      rows, channels, first_channel);
  } else {
    Element* const first = static_cast<Element*>(to.rounded.data) +
                           to.rounded.offset(tile.batch, tile.row_start + row, unit);
    store_rows(sum, first + first_channel, to.rounded.row_stride, rows, channels - first_channel);
  }
}

}  // namespace flash::cuda
