// The end of a leg. The scorer has the rows' sums, and tells the summers how to scale their output.
#pragma once

#include "cuda/common/score_block.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/sm90/wide/storage.cuh"

namespace flash::sm90 {

// Where one row of a leg goes.
class LegRow {
 public:
  FLASH_DEVICE LegRow(const WideParams& params, const Leg& leg, int row)
      : params_(params), leg_(leg), row_(row) {}

  // By the scorer: stores the row's sums or its LSE.
  FLASH_DEVICE RowFactors close(RowSums sums) const {
    const Problem& problem = params_.problem;
    const Tile& tile = leg_.tile;
    RowFactors factors{1.f, 0.f};
    if (tile.poisoned) sums.sum = CUDART_NAN_F;
    if (has_carry()) {
      const JoinedRow joined = join(sums, params_.plan.sums[carry()]);
      sums = joined.sums;
      factors = {joined.shares[0], joined.shares[1]};
    }
    __syncwarp();  // before a lane overwrites the quad's carry
    if (is_partial()) {
      if (is_in_use() && lane_column() == 0) params_.plan.sums[partial()] = sums;
      return factors;
    }
    FinishedRow finished = finish_row(sums, sink_of(problem, head()));
    if (!is_in_use() && !tile.poisoned) finished = {0.f, -CUDART_INF_F};
    if (params_.lse && is_stored() && lane_column() == 0) {
      params_.lse[problem.statistic_index(tile.batch, head(), token())] = finished.lse;
    }
    return {factors.of_output * finished.normaliser, factors.of_carry * finished.normaliser};
  }

  // By a summer, whose channels begin at `first_channel`. The row is its lanes' `half`.
  template <class Element, int kChannels>
  FLASH_DEVICE void store(Fragment<kChannels>& out, int half, RowFactors factors,
                          int first_channel) const {
    const PiecePlan& plan = params_.plan;
    const auto stored_at = [&](int64_t row) {
      return plan.outputs + row * plan.output_stride + first_channel;
    };
    out.each([&](float& value, Slot at) {
      if (at.half == half) value *= factors.of_output;
    });
    if (has_carry()) {
      const float* earlier = stored_at(carry()) + lane_column();
      out.each([&](float& value, Slot at) {
        if (at.half == half) value = fmaf(earlier[at.column], factors.of_carry, value);
      });
    }
    __syncwarp();
    if (is_partial()) {
      if (is_in_use()) store_row(out, half, stored_at(partial()), kChannels);
      __syncwarp();
      return;
    }
    Element* const to = static_cast<Element*>(params_.out.data) +
                        params_.out.offset(leg_.tile.batch, token(), head()) + first_channel;
    store_row(out, half, to, is_stored() ? params_.problem.value_dim - first_channel : 0);
  }

 private:
  FLASH_DEVICE bool is_in_use() const { return row_ < rows_in_use(params_.schedule, leg_.tile); }
  FLASH_DEVICE bool is_stored() const { return row_ < rows_stored(params_.schedule, leg_.tile); }
  FLASH_DEVICE bool is_partial() const { return leg_.pauses || leg_.first_partial != kWholeTile; }
  FLASH_DEVICE bool has_carry() const { return leg_.resumes && is_in_use(); }

  // Rows of the partial results.
  FLASH_DEVICE int64_t carry() const {
    return params_.plan.first_carry + blockIdx.x * params_.plan.tile_rows + row_;
  }
  FLASH_DEVICE int64_t partial() const {
    return leg_.pauses ? carry() : (leg_.first_partial + row_) * params_.units.value() + leg_.unit;
  }

  FLASH_DEVICE PackedHeads heads() const { return {params_.packed_heads, leg_.unit}; }
  FLASH_DEVICE int head() const { return heads().head(row_); }
  FLASH_DEVICE int token() const {
    return leg_.tile.row_start + leg_.tile.row + heads().token(row_);
  }

  const WideParams& params_;
  const Leg& leg_;
  int row_;
};

}  // namespace flash::sm90
