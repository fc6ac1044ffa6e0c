// The whole backward for sequences whose keys fit one tile. A task has two halves, with a barrier
// between them:
//
//   by rows  A warp takes 16 rows. It has all of their keys, so it finishes their delta, residues
//            and dQ, and leaves P = exp(S - lse) and dS = P * (dP - delta) in shared memory.
//   by keys  A warp takes 16 keys, and adds dS' Q to their dK and P' dO to their dV. It stores both
//            after the slice's last task.
//
// Every element of dQ, dK and dV has one writer, so they are deterministic.
#pragma once

#include "cuda/common/residue.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/short/copies.cuh"
#include "cuda/short/score_options.cuh"

namespace flash::short_keys {

// dQ leaves through the tile of `out`, and dK and dV through those of K and V.
template <class Config>
struct BackwardStorage {
  using HeadTile = typename Config::HeadTile;

  struct QuerySide {
    HeadTile q, out, dout;
    float lse_then_dlse[2 * Config::kRows];
  };

  QuerySide queries[Config::kStages];
  HeadTile k[Config::kStages], v[Config::kStages];
  sm80::SharedTile<typename Config::Operand, Config::kRows, Config::kKeys> weights, gradients;
  SliceTable<Config> table;
};

// An operand that is summed over its rows, from one of them on.
template <class Operand>
struct FromRow {
  Operand operand;
  int first;

  FLASH_DEVICE void load(uint32_t (&words)[4], int outer, int depth) const {
    operand.load(words, outer, first + depth);
  }
};

template <class Config>
class Backward {
  using Element = typename Config::Operand;
  using Storage = BackwardStorage<Config>;
  using QuerySide = typename Storage::QuerySide;
  using Scores = Fragment<Config::kKeys>;
  using KeySums = Fragment<Config::kDim>[1];

 public:
  FLASH_DEVICE Backward(const BackwardParams& params, Storage& shared)
      : params_(params), problem_(params.problem), shared_(shared), options_(params) {}

  FLASH_DEVICE void start(const Task<Config>& task) {
    QuerySide& side = shared_.queries[task.query_stage];
    load_tile<kQ>(side.q, params_, task);
    load_tile<kOut>(side.out, params_, task);
    load_tile<kDout>(side.dout, params_, task);

    static_assert(Config::kThreads == 2 * Config::kRows);
    const QueryRow row(params_, task, threadIdx.x % Config::kRows);
    const float* const from = threadIdx.x < Config::kRows ? params_.lse : params_.dlse;
    const bool exists = row.is_used && from;
    ptx::copy_or_zero<4>(ptx::shared_address(side.lse_then_dlse + threadIdx.x),
                         exists ? from + row.statistic : params_.lse, exists);

    if (!task.opens_slice) return;
    load_tile<kK>(shared_.k[task.key_stage], params_, task);
    load_tile<kV>(shared_.v[task.key_stage], params_, task);
  }

  FLASH_DEVICE void run(const Task<Config>& task, const Task<Config>& next, bool has_next) {
    options_.prepare(task);
    sm80::await_tiles();  // and every warp has left the task before
    if (Config::kStages == 2 && has_next) start(next);
    if (warp_has_row_before(task.stored_rows())) by_rows(task);
    __syncthreads();
    if (warp_has_row_before(task.sequence().column_length)) by_keys(task);
    if (task.ends_slice()) {
      store_key_sums<kDk>(dk_[0], problem_.scale, shared_.k[task.key_stage], warp_row(), params_,
                          task);
      store_key_sums<kDv>(dv_[0], options_.keep_scale(), shared_.v[task.key_stage], warp_row(),
                          params_, task);
    }
    if (Config::kStages == 1 && has_next) {
      __syncthreads();
      start(next);
    }
  }

  // After the last task.
  FLASH_DEVICE void store_bias_sums() const {
    if (!Config::kGeneral || !params_.bias_sums) return;
    const int64_t row = int64_t{blockIdx.x} * Config::kRows + warp_row();
    store_rows(dbias_, params_.bias_sums + row * Config::kKeys, Config::kKeys, 16, Config::kKeys);
  }

 private:
  FLASH_DEVICE void by_rows(const Task<Config>& task) {
    QuerySide& side = shared_.queries[task.query_stage];
    const auto& keys = shared_.k[task.key_stage];
    const QueryRow row(params_, task, own_row());
    const DropoutMask<Config> dropout(problem_, task, row);
    const float lse = side.lse_then_dlse[own_row()];

    Scores gradients;  // dP - delta, and then dS
    const auto start_gradients = [&] {
      const RowValues<float> delta = of_both_rows(find_delta(side, row, lse));
      gradients = dot_products<Config>(side.dout, shared_.v[task.key_stage]);
      dropout.apply(gradients);
      gradients.each([&](float& dp, Slot at) { dp = fmaf(dp, options_.keep_scale(), -delta[at]); });
    };

    // The plain variant takes its exponentials under the second GEMM. The general one needs dP
    // first, to fold the softcap's derivative into it.
    Scores weights = dot_products<Config>(side.q, keys);
    if constexpr (Config::kGeneral) start_gradients();
    options_.apply(weights, task, [&](Slot at, float t) { gradients[at] *= cap_derivative(t); });
    recompute_softmax(weights, lse, row.head);
    if constexpr (!Config::kGeneral) start_gradients();
    gradients.each([&](float& gradient, Slot at) { gradient *= weights[at]; });
    if (Config::kGeneral && params_.bias_sums) {
      dbias_.each([&](float& sum, Slot at) { sum += gradients[at]; });
    }
    dropout.apply(weights);

    const auto rounded = gradients.template pack<Element>();
    shared_.weights.put(weights.template pack<Element>(), warp_row(), 0);
    shared_.gradients.put(rounded, warp_row(), 0);
    put_product<Config>(side.out, gradient_factors(task, problem_.scale), rounded, keys);
    store_warp_rows<kDq>(side.out, warp_row(), params_, task, task.first_row);
  }

  // Also stores it. It lies on the diagonal of dO O', and wasting the rest of that square takes
  // fewer instructions than converting both to fp32.
  FLASH_DEVICE float find_delta(const QuerySide& side, const QueryRow& row, float lse) const {
    const auto square = dot_products<Config, 16>(side.dout, side.out, warp_row());
    const auto diagonal = [&](int first) {
      const float pair[] = {square.values[first], square.values[first + 1]};
      return __shfl_sync(kAllLanes, lane_row() % 2 ? pair[1] : pair[0], lane_row() / 2, 4);
    };
    const float dlse = side.lse_then_dlse[Config::kRows + own_row()];
    const float delta = delta_of(own({{diagonal(0), diagonal(6)}}), lse, dlse);
    if (row.is_stored && writes_own_row()) params_.delta[row.statistic] = delta;
    return delta;
  }

  FLASH_DEVICE void recompute_softmax(Scores& scores, float own_lse, int own_head) const {
    const bool extreme = __any_sync(kAllLanes, is_extreme(own_lse));
    RowValues<float> residues{};
    if (extreme) residues = of_both_rows(find_residue(scores, own_lse, own_head));
    SoftmaxRecomputation<Config::kKeys> softmax;
    softmax.prepare(
        scores, options_.scale(), of_both_rows(own_lse), [&](Slot at) { return residues[at]; },
        extreme);
    scores.each([&](float& score, Slot at) { score = softmax.probability(scores, at); });
  }

  FLASH_DEVICE float find_residue(Scores& scores, float own_lse, int own_head) const {
    const float scale = options_.scale();
    RowValues<float> largest = row_maxima(scores);
    for (float& max : largest.values) max = rounded_logit(max, scale);
    float sums[2] = {};
    scores.each([&](float score, Slot at) {
      sums[at.half] += weight_of(rounded_logit(score, scale), largest[at]);
    });
    const RowSums keys{own(largest), own_row_sum(sums)};
    return residue_of(own_lse, join(keys, {sink_of(problem_, own_head), 1.f}).sums);
  }

  FLASH_DEVICE void by_keys(const Task<Config>& task) {
    const QuerySide& side = shared_.queries[task.query_stage];
    const auto add = [](KeySums& sums, const auto& factors, const auto& tile, int row) {
      const auto left = left_operand<Over::kRows>(factors, warp_row());
      const auto right = right_operand<Over::kRows>(tile);
      sm80::multiply_add<Element, 16>(sums, FromRow<decltype(left)>{left, row},
                                      FromRow<decltype(right)>{right, row});
    };
    const int rows = task.stored_rows();
#pragma unroll
    for (int row = 0; row < Config::kRows; row += 16) {
      if (row >= rows) break;  // the warps beyond have left nothing
      add(dk_, shared_.gradients, side.q, row);
      add(dv_, shared_.weights, side.dout, row);
    }
  }

  const BackwardParams& params_;
  const Problem& problem_;
  Storage& shared_;
  ScoreOptions<Config> options_;
  KeySums dk_{}, dv_{};
  Scores dbias_{};
};

template <class Config, class Storage = BackwardStorage<Config>>
__global__ void __launch_bounds__(Config::kThreads, Config::template blocks<Storage>())
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = ptx::dynamic_shared<Storage>();
  Backward<Config> backward(params, shared);
  run_tasks(params, shared.table, backward);
  backward.store_bias_sums();
}

template <class Config>
Kernel describe_backward() {
  return describe<Config, BackwardStorage<Config>>(backward_kernel<Config>);
}

}  // namespace flash::short_keys
