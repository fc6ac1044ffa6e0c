// Where a tile's rows lie: among the queries, in the output and in the partial results.
#pragma once

#include "cuda/common/partial.cuh"
#include "cuda/decode/plan.h"

namespace flash::cuda::decode {

// The token counts from the start of its sequence.
struct QueryRow {
  int token, head;

  static FLASH_DEVICE QueryRow of(const Plan& plan, const QueryTile& tile, int kv_head, int row) {
    const auto [token, member] = plan.group.divide(tile.first_row + row);
    return {token, kv_head * plan.group.value() + member};
  }
};

FLASH_DEVICE ResultRow result_row(const Plan& plan, const QueryTile& tile, int kv_head, int row) {
  const auto [token, head] = QueryRow::of(plan, tile, kv_head, row);
  return {tile.sequence, tile.query_start + token, head};
}

FLASH_DEVICE StoredPartials partials_of(const Plan& plan) {
  return {plan.sums, plan.outputs, plan.output_stride};
}

}  // namespace flash::cuda::decode
