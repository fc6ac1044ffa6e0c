// What both passes compute on a warp's 16 rows of a task.
#pragma once

#include "cuda/short/tasks.cuh"

namespace flash::short_keys {

// One of a task's rows of scores.
struct QueryRow {
  int token, head;
  bool is_used, is_stored;  // a row that is only stored is padding
  int64_t statistic;        // its index in the LSE

  template <class Config>
  FLASH_DEVICE QueryRow(const PassParams& params, const Task<Config>& task, int row) {
    const auto [quotient, member] = params.group.divide(task.first_row + row);
    token = quotient;
    head = task.slice().kv_head * params.group.value() + member;
    is_used = token < task.sequence().row_length;
    is_stored = token < task.sequence().row_capacity;
    statistic =
        task.slice().first_statistic + unsigned(member * params.problem.queries.rows + token);
  }
};

// Of the two rows that a quad shares, each lane does the bookkeeping of one.
FLASH_DEVICE int own_half() { return lane() % 2; }
FLASH_DEVICE int own_row() { return warp_row() + lane_row() + 8 * own_half(); }
FLASH_DEVICE bool writes_own_row() { return lane() % 4 < 2; }
FLASH_DEVICE float own(RowValues<float> both) {
  return own_half() ? both.values[1] : both.values[0];
}

// The values of both rows, from that of each lane's own.
template <class T>
FLASH_DEVICE RowValues<T> of_both_rows(T own) {
  return {{__shfl_sync(kAllLanes, own, 0, 4), __shfl_sync(kAllLanes, own, 1, 4)}};
}

// Puts `factors` * `weights` * `keys` in a warp's rows of `result`: the output, or dQ. It takes a
// few channels at a time, which keeps registers free for more warps.
template <class Config>
FLASH_DEVICE void put_product(typename Config::HeadTile& result, RowValues<float> factors,
                              const PackedFragment<Config::kKeys>& weights,
                              const typename Config::HeadTile& keys) {
  using Element = typename Config::Operand;
  constexpr int kChannels = 32;
  const sm80::RegisterOperand<1, Config::kKeys> left{{weights}};
  __syncwarp();  // every lane has read what `result` held
#pragma unroll
  for (int channel = 0; channel < Config::kDim; channel += kChannels) {
    Fragment<kChannels> product[1];
    sm80::multiply<Element, Config::kKeys>(product, left,
                                           right_operand<Over::kRows>(keys, channel));
    product[0].scale_rows(factors.values);
    result.put(product[0].template pack<Element>(), warp_row(), channel);
  }
}

// The products of a warp's rows of `left` with kColumns rows of `right`.
template <class Config, int kColumns = Config::kKeys>
FLASH_DEVICE Fragment<kColumns> dot_products(const typename Config::HeadTile& left,
                                             const typename Config::HeadTile& right,
                                             int first_column = 0) {
  Fragment<kColumns> result[1];
  sm80::multiply<typename Config::Operand, Config::kDim>(
      result, left_operand<Over::kColumns>(left, warp_row()),
      right_operand<Over::kColumns>(right, first_column));
  return result[0];
}

// Over each of a lane's two rows.
template <int kColumns>
FLASH_DEVICE RowValues<float> row_maxima(Fragment<kColumns>& scores) {
  float largest[2] = {-CUDART_INF_F, -CUDART_INF_F};
  scores.each([&](float score, Slot at) { largest[at.half] = fmaxf(largest[at.half], score); });
  return {{quad_max(largest[0]), quad_max(largest[1])}};
}

// Over the lane's own row, from the lane's sums in both.
FLASH_DEVICE float own_row_sum(const float (&sums)[2]) {
  const float pair = (own_half() ? sums[1] : sums[0]) +
                     __shfl_xor_sync(kAllLanes, own_half() ? sums[0] : sums[1], 1);
  return pair + __shfl_xor_sync(kAllLanes, pair, 2);
}

}  // namespace flash::short_keys
