// dQ in a pass over keys: every tile adds dS K, summed over its keys, into fp32 sums.
//
// The sum runs across both consumers' keys, so they swap dS through shared memory, and each takes
// a piece of the result: 64 of the queries if there are 128, and else half of the channels. It
// stages the piece for a writer warp of its own, which adds it to the sums by TMA.
//
//   barrier    completes when                         awaited by
//   shared     both consumers have stored their dS    both consumers, before the product
//   staged     (a ring) a consumer has staged a piece its writer, which then frees the buffer
//
// dS needs two buffers but no `empty` barrier: a consumer stores dS(j + 2) only after the other
// has stored dS(j + 1), by when that one has finished with dS(j).
//
// Readers issue the proxy fence, after the barrier. It may stand anywhere between a write and its
// reader, and there it does not delay the barrier.
#pragma once

#include "cuda/gradient_helpers.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/steps.cuh"

namespace flash::sm90 {

template <class V>
struct Piece {
  static constexpr int kChannels = V::kTiling.dq_piece_channels(V::kHeadDim);
  static constexpr bool kSplitsQueries = V::kColumns == 2 * kWarpgroupRows;

  int first_query, panel;

  FLASH_DEVICE explicit Piece(int consumer)
      : first_query(kSplitsQueries ? consumer * kWarpgroupRows : 0),
        panel(kSplitsQueries ? 0 : consumer) {}
};

template <class V>
struct QueryGradientBuffers {
  static_assert(V::kConsumers == 2 && (Piece<V>::kChannels == 32 || Piece<V>::kChannels == 64));

  SharedTile<V::kRows, V::kColumns> score_gradients[2];
  float staging[V::kConsumers][kWarpgroupRows][Piece<V>::kChannels];
};

// Apart from the buffers, whose alignment would pad them to a kilobyte.
struct QueryGradientBarriers {
  ptx::Barrier shared[2];
  Ring<1> staged[2];

  FLASH_DEVICE void init() {
    for (auto& barrier : shared) barrier.init(8);
    for (auto& ring : staged) ring.init(4, 1);
  }
};

// A consumer warp's part. `Shared` holds the two structs above as `dq` and `dq_barriers`.
template <class V, class Shared>
class QueryGradient {
 public:
  using Sum = Fragment<Piece<V>::kChannels>;

  FLASH_DEVICE QueryGradient(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  FLASH_DEVICE void share(const PackedFragment<V::kColumns>& score_gradients) {
    shared_.dq.score_gradients[at_.stage].put(score_gradients, 16 * warp_);
    arrive_as_warp(shared_.dq_barriers.shared[at_.stage]);
  }

  template <class KeyTile>
  FLASH_DEVICE void start(Sum& sum, const KeyTile& keys) {
    const Piece<V> piece(warp_ / 4);
    shared_.dq_barriers.shared[at_.stage].wait(at_.lap);
    ptx::publish_to_async_proxy();
    start_product<typename V::Element, V::kRows>(
        sum, shared_.dq.score_gradients[at_.stage].columns(piece.first_query),
        keys.columns(piece.panel * piece.kChannels));
  }

  FLASH_DEVICE void await_writer() {
    shared_.dq_barriers.staged[warp_ / 4].await_empty(staging_cursor());
  }

  // Between tiles, a warp may send other results through its own rows of the staging buffer.
  static constexpr int kLendableColumns = 2 * Piece<V>::kChannels;

  template <int kColumns>
  FLASH_DEVICE WarpTile<kColumns>& lend_staging(int first_column) {
    auto* panels =
        reinterpret_cast<WarpTile<kPanelColumns>*>(shared_.dq.staging[warp_ / 4][warp_ % 4 * 16]);
    return reinterpret_cast<WarpTile<kColumns>&>(panels[first_column / kPanelColumns]);
  }

  // After await_writer(). `first_row` is that of the step's first query, within the whole tensor.
  FLASH_DEVICE void stage(const Sum& sum, int first_row) {
    ptx::wait_for_bulk_reads();  // in case the buffer was lent
    __syncwarp();
    const auto rows = shared_.dq.staging[warp_ / 4] + warp_ % 4 * 16 + lane_row();
#pragma unroll
    for (int i = 0; i < Sum::kSize; i += 2) {
      const int channel = QuerySums::group_in_row(first_row + lane_row(), i / 4) + lane_column();
      *reinterpret_cast<float2*>(&rows[i / 2 % 2 * 8][channel]) = {sum.values[i],
                                                                   sum.values[i + 1]};
    }
    arrive_as_warp(shared_.dq_barriers.staged[warp_ / 4].full(staging_cursor()));
    at_.advance();
  }

 private:
  // The one staging buffer makes a lap for each dS buffer.
  FLASH_DEVICE Cursor<1> staging_cursor() const { return {0, uint32_t(at_.stage)}; }

  Shared& shared_;
  const int warp_;
  Cursor<2> at_;
};

// A writer warp's whole life. It learns where each piece belongs by reading the steps too.
template <class V, class Shared>
FLASH_DEVICE void write_query_gradients(const BackwardParams& params, Shared& shared,
                                        int consumer) {
  const Piece<V> piece(consumer);
  const QuerySums& sums = params.query_sums;
  const auto& staging = shared.dq.staging[consumer];
  Ring<1>& staged = shared.dq_barriers.staged[consumer];
  Cursor<V::kStages> at;
  Cursor<1> staging_at;
  for (unsigned serial = 0;; at.advance(), staging_at.advance()) {
    shared.score_ring.await_full(at);
    const Step step = shared.steps[at.stage].read();
    if (step.has(Step::kStop)) return;
    const Tile& tile = shared.work[serial].tile;
    const int query = step.column + piece.first_query;
    const int rows =
        piece.panel < sums.panels ? lesser(tile.column_length - query, kWarpgroupRows) : 0;
    float* const to =
        sums.in_rows(params.problem, tile.batch, step.head, piece.panel, tile.column_start + query);
    shared.score_ring.release(at);
    serial += step.has(Step::kEndsTile);

    staged.await_full(staging_at);
    ptx::publish_to_async_proxy();
    if (rows > 0 && ptx::elect_one()) {
      ptx::bulk_add(to, ptx::shared_address(staging), rows * sizeof(staging[0]));
      ptx::commit_bulk_writes();
      ptx::wait_for_bulk_reads();
    }
    staged.release(staging_at);
  }
}

}  // namespace flash::sm90
