// The split forward's rows and epilogue, for ForwardConsumer.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/sm90/split/storage.cuh"

namespace flash::sm90 {

template <class Config>
struct SplitTiles {
  using Params = SplitParams;
  using Storage = SplitStorage<Config>;
  using Block = ScoreBlock<Config::kColumns, false, PackedHeads>;
  using Output = Fragment<Config::kValueDim>;
  static constexpr bool kMayBeIdle = true;

  struct Closed {
    RowSums rows[2];
  };

  static FLASH_DEVICE Block block(const Params& params, const Tile& tile, Step step, int warp_row) {
    return {
        params.problem, tile, {params.packed_heads, step.head}, ptx::opaque(warp_row), step.column};
  }

  static FLASH_DEVICE void prepare(Fragment<Config::kColumns>& scores, const Block& block,
                                   const Params& params, const Storage& shared, int stage,
                                   Step step, int) {
    const Problem& problem = params.problem;
    if constexpr (Config::kGeneral) {
      const float scale =
          cap_and_add_alibi(scores, block, problem, shared.options[stage], [](Slot, float) {});
      if (params.has_key_bias) {
        scores.each(
            [&](float& score, Slot at) { score = fmaf(score, scale, shared.key_bias[stage][at]); });
      } else if (problem.bias.data) {
        block.add_bias(scores, scale);
      }
    }
    mask_scores<Config>(scores, block, problem, step);
  }

  static FLASH_DEVICE Closed close(const auto& softmax, const Params& params, const Leg&, int) {
    const float scale = remaining_scale<Config>(params.problem);
    return {{softmax.sums(0, scale), softmax.sums(1, scale)}};
  }

  static FLASH_DEVICE void store(Output& out, Closed closed, const Params& params, Storage&,
                                 const Leg& leg, int warp_row) {
    const PiecePlan& plan = params.plan;
    const int rows = rows_stored(params.schedule, leg.tile);
    if (warp_row >= rows) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = ptx::opaque(warp_row) + lane_row() + 8 * half;
      const int64_t carry = plan.first_carry + blockIdx.x * Config::kRows + row;
      RowSums sums = closed.rows[half];
      if (leg.tile.poisoned) sums.sum = CUDART_NAN_F;
      if (leg.resumes) add_carry(out, half, sums, plan, carry);
      if (leg.pauses || leg.first_partial != kWholeTile) {
        const int64_t to =
            leg.pauses ? carry : (leg.first_partial + row) * params.units.value() + leg.unit;
        if (!leg.pauses && row >= rows_in_use(params.schedule, leg.tile)) continue;
        store_row(out, half, plan.outputs + to * Config::kValueDim, Config::kValueDim);
        if (lane_column() == 0) plan.sums[to] = sums;
      } else {
        store_result(out, half, sums, params, leg, row, row < rows);
      }
    }
  }

 private:
  static FLASH_DEVICE void add_carry(Output& out, int half, RowSums& sums, const PiecePlan& plan,
                                     int64_t carry) {
    const JoinedRow joined = join(sums, plan.sums[carry]);
    const float* earlier = plan.outputs + carry * Config::kValueDim + lane_column();
    sums = joined.sums;
    out.each([&](float& value, Slot at) {
      if (at.half == half)
        value = fmaf(value, joined.shares[0], earlier[at.column] * joined.shares[1]);
    });
    __syncwarp();  // before a lane overwrites the quad's sums
  }

  static FLASH_DEVICE void store_result(Output& out, int half, RowSums sums, const Params& params,
                                        const Leg& leg, int row, bool exists) {
    const Problem& problem = params.problem;
    const Tile& tile = leg.tile;
    const PackedHeads heads{params.packed_heads, leg.unit};
    const int token = tile.row + heads.token(row), head = heads.head(row);
    FinishedRow finished = finish_row(sums, sink_of(problem, head));
    if (token >= tile.row_length && !tile.poisoned) finished = {0.f, -CUDART_INF_F};
    if (params.lse && exists && lane_column() == 0) {
      params.lse[problem.statistic_index(tile.batch, head, tile.row_start + token)] = finished.lse;
    }
    const float factor = finished.normaliser * (Config::kGeneral ? problem.keep_scale : 1.f);
    out.each([&](float& value, Slot at) {
      if (at.half == half) value *= factor;
    });
    auto* const to = static_cast<typename Config::Output*>(params.out.data) +
                     params.out.offset(tile.batch, tile.row_start + token, head);
    if (Config::kUnaligned && params.alignment < kChunkBytes) {
      store_unaligned_row(out, half, to, exists ? problem.value_dim : 0);
    } else {
      store_row(out, half, to, exists ? problem.value_dim : 0);
    }
  }
};

}  // namespace flash::sm90
