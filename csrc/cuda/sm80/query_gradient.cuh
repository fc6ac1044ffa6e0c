// dQ in a pass over keys: every step adds dS K, summed over the tile's keys, into fp32 sums.
//
// The product is taken transposed. That puts eight channels of a query in the same register of
// eight lanes, so each atomic addition covers whole 32-byte sectors.
#pragma once

#include "cuda/sm80/product.cuh"
#include "cuda/sm80/variant.cuh"
#include "cuda/step.cuh"

namespace flash::sm80 {

// By the whole block, whose warps take pieces in turn. `score_gradients` is (key, query).
template <class V>
FLASH_DEVICE void add_query_gradient(const Problem& problem, const QuerySums& sums,
                                     const Tile& tile, Step step,
                                     const SharedTile<V::kRows, V::kDim>& keys,
                                     const SharedTile<V::kRows, V::kColumns>& score_gradients) {
  constexpr int kPanels = V::kDim / kQueryPanelChannels;
  constexpr bool kWidePiecesAreEven =
      V::kColumns >= 32 && kPanels * V::kColumns / 32 % V::kWarps == 0;
  constexpr int kQueries = kWidePiecesAreEven ? 32 : 16, kPieces = kPanels * V::kColumns / kQueries;

#pragma unroll
  for (int first_piece = 0; first_piece < kPieces; first_piece += V::kWarps) {
    const unsigned piece = first_piece + ptx::opaque(warp_index());
    const int panel = piece % kPanels, first_query = piece / kPanels * kQueries;
    if (piece >= kPieces || panel >= sums.panels) continue;

    Fragment<kQueries> transposed[kQueryPanelChannels / 16];
    multiply<typename V::Element, V::kRows>(
        transposed, left_operand<Over::kRows>(keys, panel * kQueryPanelChannels),
        right_operand<Over::kRows>(score_gradients, first_query));

    const int query = step.column + first_query, rows = tile.column_length - query;
    const int row = tile.column_start + query + lane_column();
    float* const first = sums.row_at(problem, tile.batch, step.head, panel, row) + lane_row();
    const auto add = [&](auto exists) {
#pragma unroll
      for (int i = 0; i < kQueryPanelChannels / 16; ++i) {
        transposed[i].each([&](float sum, Slot at) {
          float* const to = first + QuerySums::group_index(row + at.column % 8, 2 * i + at.half);
          if (exists(at)) atomicAdd(to + at.column * kQueryPanelChannels, sum);
        });
      }
    };
    // ptxas gives each conditional atomic a branch of its own.
    if (rows >= kQueries) {
      add([](Slot) { return true; });
    } else {
      add([&](Slot at) { return lane_column() + at.column < rows; });
    }
  }
}

}  // namespace flash::sm80
