// The rows and the epilogue of a forward that does not split its keys.
#pragma once

#include "cuda/common/finish_rows.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/sm90/forward/storage.cuh"

namespace flash::sm90 {

// A tile is some tokens of one head or a few, and sees all its keys.
template <class Config>
struct WholeTiles {
  using Params = ForwardParams;
  using Storage = ForwardStorage<Config>;
  static constexpr bool kMayBeIdle = false;  // a consumer, in the fast loop

  struct Closed {
    float normalisers[2];
  };

  static FLASH_DEVICE BlockOf<Config> block(const Params& params, const Tile& tile, Step step,
                                            int warp_row) {
    const auto [token, head] = place_of<Config>(params, step.head, warp_row);
    return {params.problem, tile, head, token, step.column};
  }

  static FLASH_DEVICE void prepare(Fragment<Config::kColumns>& scores, const BlockOf<Config>& block,
                                   const Params& params, Storage& shared, int stage, Step step,
                                   int warp_row) {
    prepare_scores<Config>(scores, block, params, shared, stage, step, warp_row,
                           [](Slot, float) {});
  }

  // Stores the LSE.
  static FLASH_DEVICE Closed close(const auto& softmax, const Params& params, const Work& work,
                                   const int& warp_row) {
    Closed closed;
    const RowPlace place = place_of<Config>(params, work.unit, warp_row);
    finish_rows<Config>(softmax, params, {work.tile, place.head}, place.token, closed.normalisers);
    return closed;
  }

  static FLASH_DEVICE void store(Fragment<Config::kValueDim>& out, const Closed& closed,
                                 const Params& params, Storage& shared, const Work& work,
                                 int warp_row) {
    const Tile tile = work.tile;
    const auto [token, head] = place_of<Config>(params, work.unit, warp_row);
    const int row = tile.row + token;
    if (row < 0) return;
    out.scale_rows(closed.normalisers);
    if constexpr (Config::kTiling.staged_output) {
      ptx::wait_for_bulk_reads();
      __syncwarp();
      send_rows(out, shared.out[warp_row / 16], params.out, stored_rows(tile, head, token));
    } else {
      const HeadTensor& to = params.out.tensor;
      store_rows(out,
                 static_cast<typename Config::Output*>(to.data) +
                     to.offset(tile.batch, tile.row_start + row, head),
                 to.row_stride, tile.row_capacity - row, params.problem.value_dim);
    }
  }
};

}  // namespace flash::sm90
