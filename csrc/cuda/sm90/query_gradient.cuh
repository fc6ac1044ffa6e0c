// dQ in a pass over keys: every tile adds dS K, summed over its keys, into fp32 sums.
//
// The sum runs across both consumers' keys, so they swap dS through shared memory, and each takes
// half of the result: 64 of the queries if there are 128, and else half of the channels.
#pragma once

#include "cuda/gradient_helpers.h"
#include "cuda/ptx/matrix_copy.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/shared_tile.cuh"
#include "cuda/sm90/steps.cuh"

namespace flash::sm90 {

// Two buffers suffice without an `empty` barrier: a consumer writes dS(j + 2) only after the other
// has written dS(j + 1), by when that one has finished with dS(j).
template <class V>
struct QueryGradientBuffers {
  static constexpr int kPiece = V::kTiling.dq_piece_channels(V::kHeadDim);
  static_assert(V::kConsumers == 2 && (kPiece == 32 || kPiece == 64));

  SharedTile<V::kRows, V::kColumns> score_gradients[2];
  float staging[V::kConsumerWarps][16][kPiece];
};

// `Shared` holds the buffers as `dq`, and a barrier for each dS buffer as `dq_written`.
template <class V, class Shared>
class QueryGradient {
  static constexpr int kPiece = V::kTiling.dq_piece_channels(V::kHeadDim);
  static constexpr bool kSplitsQueries = V::kColumns == 2 * kWarpgroupRows;

 public:
  using Piece = Fragment<kPiece>;

  FLASH_DEVICE QueryGradient(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  FLASH_DEVICE void share(const PackedFragment<V::kColumns>& score_gradients) {
    const auto& tile = shared_.dq.score_gradients[at_.stage];
#pragma unroll
    for (int column = 0; column < V::kColumns; column += 16) {
      ptx::store_matrices(tile.chunk_address(16 * warp_ + lane() % 16, column + lane() / 16 * 8),
                          score_gradients.words + column / 4);
    }
    ptx::publish_to_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) shared_.dq_written[at_.stage].arrive();
  }

  template <class KeyTile>
  FLASH_DEVICE void start(Piece& piece, const KeyTile& keys) {
    shared_.dq_written[at_.stage].wait(at_.lap);
    start_product<typename V::Element, V::kRows>(
        piece, shared_.dq.score_gradients[at_.stage].columns(first_query()), keys.columns(panel() * kPiece));
    at_.advance();
  }

  FLASH_DEVICE void add_to_sums(const Piece& piece, const BackwardParams& params,
                                const Tile& tile, Step step) {
    const int query = step.column + first_query() + warp_ % 4 * 16;
    const int first_row = tile.column_start + query;
    const int rows = lesser(tile.column_length - query, 16);
    auto& staging = shared_.dq.staging[warp_];

    drain();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPiece / 2; i += 2) {
      const int row = lane_row() + i / 2 % 2 * 8;
      const int channel = QuerySums::group_index(first_row + lane_row(), i / 4) + lane_column();
      *reinterpret_cast<float2*>(&staging[row][channel]) = {piece.values[i], piece.values[i + 1]};
    }
    ptx::publish_to_async_proxy();
    __syncwarp();
    const QuerySums& sums = params.query_sums;
    float* const to = sums.row_at(params.problem, tile.batch, step.head, panel(), first_row);
    if (ptx::elect_one() && rows > 0 && panel() < sums.panels) {
      ptx::bulk_add(to, ptx::shared_address(staging), rows * sizeof(staging[0]));
    }
  }

  // Waits until the staging rows may be overwritten, or the block may exit.
  FLASH_DEVICE void drain() const {
    ptx::wait_for_bulk_reads();
  }

 private:
  FLASH_DEVICE int first_query() const { return kSplitsQueries ? warp_ / 4 * kWarpgroupRows : 0; }
  FLASH_DEVICE int panel() const { return kSplitsQueries ? 0 : warp_ / 4; }

  Shared& shared_;
  const int warp_;
  Cursor<2> at_;
};

}  // namespace flash::sm90
