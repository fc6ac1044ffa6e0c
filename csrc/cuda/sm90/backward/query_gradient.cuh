// dQ in a pass over keys: every tile adds dS K, summed over its keys, into fp32 sums.
//
// The sum runs across both consumers' keys, so they swap dS through shared memory, and each takes
// a piece of the result: 64 of the queries if there are 128, and else half of the channels. It
// stages the piece for a writer warp of its own, which adds it to the sums by TMA.
//
// The consumers' turns alone order the swap; fused_mainloop.cuh shows how.
#pragma once

#include "cuda/common/gradient_outputs.h"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/progress.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scheduler.cuh"

namespace flash::sm90 {

template <class Config>
struct QueryPiece {
  static constexpr int kChannels = Config::kTiling.dq_piece_channels(Config::kHeadDim);
  static constexpr bool kSplitsQueries = Config::kColumns == 2 * kWarpgroupRows;

  int first_query, panel;

  FLASH_DEVICE explicit QueryPiece(int consumer)
      : first_query(kSplitsQueries ? consumer * kWarpgroupRows : 0),
        panel(kSplitsQueries ? 0 : consumer) {}
};

template <class Config>
struct QueryGradientBuffers {
  static_assert(Config::kConsumers == 2 && Config::kConsumers == Overlap::kWriters &&
                (QueryPiece<Config>::kChannels == 32 || QueryPiece<Config>::kChannels == 64));

  SharedTile<typename Config::Operand, Config::kRows, Config::kColumns> score_gradients[2];
  float staging[Config::kConsumers][kWarpgroupRows][QueryPiece<Config>::kChannels];
};

// A consumer warp's part. `Storage` holds the buffers as `dq`, and a `staged` pipeline for each
// consumer.
template <class Config, class Storage>
class QueryGradient {
 public:
  using Sum = Fragment<QueryPiece<Config>::kChannels>;

  FLASH_DEVICE QueryGradient(Storage& shared, int warp) : shared_(shared), warp_(warp) {}

  FLASH_DEVICE void begin_tile(const Tile& tile) {
    const int channel = QuerySums::group_in_row(tile.column_start + lane_row(), 0) + lane_column();
    lane_staging_ = ptx::shared_address(&warp_staging()[lane_row()][channel]);
    ptx::wait_for_bulk_reads();  // in case the buffer was lent
    __syncwarp();
  }

  FLASH_DEVICE void share(const PackedFragment<Config::kColumns>& score_gradients) {
    shared_.dq.score_gradients[write_buffer_].put(score_gradients, 16 * warp_);
    write_buffer_ ^= 1;
  }

  // Of the earliest step that has not been staged.
  template <class KeyTile>
  FLASH_DEVICE void start(Sum& sum, const KeyTile& keys) {
    const QueryPiece<Config> piece(warp_ / 4);
    start_gemm<Config::kRows>(sum,
                              shared_.dq.score_gradients[read_buffer_].columns(piece.first_query),
                              keys.columns(piece.panel * piece.kChannels));
  }

  FLASH_DEVICE void await_writer() { shared_.staged[warp_ / 4].await_empty(staging_at_); }

  // After await_writer().
  FLASH_DEVICE void stage(const Sum& sum) {
    const uint32_t first = ptx::opaque(lane_staging_);
#pragma unroll
    for (int i = 0; i < Sum::kSize; i += 2) {
      // QuerySums::group_in_row(), on the address.
      const int group = i / 4, row = i / 2 % 2 * 8;
      const uint32_t address = (first ^ group % 4 * 32) + group / 4 * 128 + row * sizeof(Row);
      ptx::store_floats(address, sum.values[i], sum.values[i + 1]);
    }
    arrive_as_warp(shared_.staged[warp_ / 4].full(staging_at_));
    staging_at_.advance();
    read_buffer_ ^= 1;
  }

  // Between tiles, a warp may send other results through its own rows of the staging buffer.
  static constexpr int kLendablePanels =
      sizeof(float) * QueryPiece<Config>::kChannels / kSwizzleBytes;

  FLASH_DEVICE auto& lend_staging() {
    await_writer();
    return *reinterpret_cast<WarpPanel<typename Config::Operand>(*)[kLendablePanels]>(
        warp_staging());
  }

 private:
  using Row = float[QueryPiece<Config>::kChannels];

  FLASH_DEVICE Row* warp_staging() { return shared_.dq.staging[warp_ / 4] + warp_ % 4 * 16; }

  Storage& shared_;
  const int warp_;
  uint32_t lane_staging_;
  // The latter equals staging_at_.phase, which ptxas keeps out of the uniform registers.
  int write_buffer_ = 0, read_buffer_ = 0;
  PipelineState<1> staging_at_;
};

// A writer warp's whole life. It learns where each piece belongs by reading the steps too.
template <class Config, class Storage>
FLASH_DEVICE void write_query_gradients(const BackwardParams& params, Storage& shared,
                                        int consumer) {
  const QueryPiece<Config> piece(consumer);
  const QuerySums& sums = params.query_sums;
  const auto& staging = shared.dq.staging[consumer];
  Pipeline<1>& staged = shared.staged[consumer];
  PipelineState<1> staging_at;
  const auto await_step = [&](auto at) { shared.score_pipeline.await_full(at); };
  follow_steps<Config>(shared, await_step, [&](auto at, Step step, const Tile& tile) {
    const int query = step.column + piece.first_query;
    const int rows =
        piece.panel < sums.panels ? lesser(tile.column_length - query, kWarpgroupRows) : 0;
    float* const to =
        sums.in_rows(params.problem, tile.batch, step.head, piece.panel, tile.column_start + query);
    const bool reports = step.has(Step::kEndsTile) && params.overlap.finished;
    const int report = reports ? tile.batch * params.problem.heads + step.head : -1;
    shared.score_pipeline.release(at);

    staged.await_full(staging_at);
    ptx::publish_to_async_proxy();
    if (rows > 0 && ptx::elect_one()) {
      ptx::bulk_add(to, ptx::shared_address(staging), rows * sizeof(staging[0]));
      ptx::commit_bulk_writes();
      ptx::wait_for_bulk_reads();
    }
    staged.release(staging_at);
    staging_at.advance();
    if (report >= 0 && ptx::elect_one()) {
      ptx::wait_for_bulk_writes();
      ptx::count_up(params.overlap.finished + report);
    }
    __syncwarp();
  });
}

}  // namespace flash::sm90
