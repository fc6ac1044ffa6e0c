// The backward passes. A block holds a tile of two tensors and streams two more past it.
//
// Passes over keys and over queries mirror each other, so they share this code. The "score"
// tensors are Q and K, whose product is S. The "value" tensors are dO and V, whose product is dP.
// A step has two halves, each opened by a barrier:
//
//   differentiate  Each warp takes a patch of S and dP, and leaves P = exp(S - lse) and
//                  dS = P * (dP - delta) in shared memory.
//   accumulate     dK or dQ += dS * the streamed score tensor, and dV += P * dO. Over keys, half
//                  of the warps hold dK and half dV.
//
// Going through shared memory lets each half cut its work into squarer patches. Those need fewer
// loads for each GEMM, and loads are what limits mma.sync.
//
// With two stages, the next step's tensors load all through this one. With one, they wait for a
// third barrier, and load under the GEMM for dQ.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/common/store_gradient.cuh"
#include "cuda/sm80/assignment.cuh"
#include "cuda/sm80/query_gradient.cuh"
#include "cuda/sm80/score_options.cuh"

namespace flash::sm80 {

template <class Config>
struct BackwardStorage {
  using Element = typename Config::Operand;
  static constexpr int kSums = Config::kKeysResident ? 2 : 1;
  static constexpr int kQueries = Config::kKeysResident ? Config::kColumns : Config::kRows;

  struct alignas(8) Statistics {
    float lse[kQueries], delta[kQueries];
  };

  // All by Role.
  SharedTile<Element, Config::kRows, Config::kDim> resident[2];
  SharedTile<Element, Config::kColumns, Config::kDim> streamed[Config::kStages][2];
  SharedTile<Element, Config::kRows, Config::kColumns> factors[kSums];  // dS and P

  Statistics statistics[Config::kKeysResident ? Config::kStages : 1];
  typename PatchOptions<Config>::Values options[Config::kGeneral ? Config::kStages : 1];
  Assignment<Config> assignment;
};

template <class Config>
class Backward {
  using Element = typename Config::Operand;
  using Storage = BackwardStorage<Config>;
  using Scores = ScorePatches<Config>;

  // Two fragments high, if that leaves a width that store_rows() takes.
  static constexpr int kSumWarps = Config::kWarps / Storage::kSums;
  static constexpr int kSumRows =
      Config::kDim * Config::kRows / kSumWarps % (32 * 32) == 0 ? 32 : 16;
  using Sums = Patches<Config::kRows, Config::kDim, kSumWarps, kSumRows>;

 public:
  FLASH_DEVICE Backward(const BackwardParams& params, Storage& shared)
      : params_(params), shared_(shared), assignment_(shared.assignment) {}

  FLASH_DEVICE void run() {
    clear(sums_);
    Step step = assignment_.first_step(params_.schedule);
    if (!step.has(Step::kStop)) {
      load_resident(step);
      load_streamed(step, 0);
    }
    for (int stage = 0; !step.has(Step::kStop); stage = Config::kStages - 1 - stage) {
      await_tiles();
      if (Config::kStages == 2 && !loads_late()) load_streamed(step_after(step), 1 - stage);
      if (Scores::kCount == Config::kWarps || warp_index() < Scores::kCount)
        differentiate(step, stage);
      __syncthreads();
      finish_step(step, stage);
      step = step_after(step);
    }
    store();
  }

 private:
  FLASH_DEVICE Step step_after(Step step) const {
    return assignment_.step_after(step, params_.schedule);
  }

  // Each scheduler has two warps. If one starts its loads only after S, each can multiply while the
  // other works out addresses.
  static FLASH_DEVICE bool loads_late() {
    return Config::kStages == 2 && !Config::kGeneral && Scores::kCount == Config::kWarps &&
           warp_index() >= 4;
  }

  FLASH_DEVICE void load_resident(Step step) {
#pragma unroll
    for (int role = 0; role < 2; ++role) {
      shared_.resident[role].template load<Config::kThreads>(
          assignment_.resident_rows(params_, role), params_.channels(role));
    }
    const Tile& tile = assignment_.tile();
    if constexpr (!Config::kKeysResident) {
      load_statistics(
          0, params_.problem.statistic_index(tile.batch, step.head, tile.row_start + tile.row),
          tile.row_length - tile.row);
    }
  }

  FLASH_DEVICE void load_streamed(Step step, int stage) {
    if (step.has(Step::kStop)) return;
    // All read before the first copy, past which the compiler moves no load.
    const Tile& tile = assignment_.tile();
    const StridedRows rows[] = {assignment_.streamed_rows(params_, kScore, step),
                                assignment_.streamed_rows(params_, kValue, step)};
    const int64_t first_statistic = assignment_.first_statistic(params_, step);
    const int columns = tile.column_length - step.column;
#pragma unroll
    for (int role = 0; role < 2; ++role) {
      shared_.streamed[stage][role].template load<Config::kThreads>(rows[role],
                                                                    params_.channels(role));
    }
    if constexpr (Config::kKeysResident) load_statistics(stage, first_statistic, columns);
    if constexpr (Config::kGeneral) shared_.options[stage].prepare(params_.problem, tile, step);
  }

  FLASH_DEVICE void load_statistics(int stage, int64_t first, int rows) {
    const int query = ptx::opaque(threadIdx.x);
    if (query >= Storage::kQueries) return;
    const bool exists = query < rows;
    const int64_t index = exists ? first + query : 0;
    const auto copy = [&](float* to, const float* from) {
      ptx::copy_or_zero<4>(ptx::shared_address(to + query), from + index, exists);
    };
    copy(shared_.statistics[stage].lse, params_.lse);
    copy(shared_.statistics[stage].delta, params_.delta);
  }

  FLASH_DEVICE void differentiate(Step step, int stage) {
    const Problem& problem = params_.problem;
    const int first_row = Scores::first_row(warp_index());
    const int first_column = Scores::first_column(warp_index());
    const auto gemm = [&](typename Scores::Patch& result, Role role) {
      multiply<Element, Config::kDim>(
          result, left_operand<Over::kColumns>(shared_.resident[role], first_row),
          right_operand<Over::kColumns>(shared_.streamed[stage][role], first_column));
    };
    const auto& statistics = shared_.statistics[Config::kKeysResident ? stage : 0];
    const PatchOptions<Config> options(params_, assignment_.tile(), step,
                                       shared_.options[Config::kGeneral ? stage : 0]);
    const bool extreme = has_extreme(statistics.lse);

    typename Scores::Patch weights, gradients;  // S and then P; dP and then dS
    const auto start_gradients = [&] {
      gemm(gradients, kValue);
      const float keep_scale = Config::kGeneral ? problem.keep_scale : 1.f;
#pragma unroll
      for (int i = 0; i < Scores::kFragments; ++i) {
        const auto& delta = of_queries(statistics.delta, i);
        options.drop(gradients[i], i);
        gradients[i].each([&](float& dp, Slot at) { dp = fmaf(dp, keep_scale, -delta[at]); });
      }
    };

    // The plain variant takes its exponentials under the second GEMM. The general one needs dP
    // first, to fold the cap's derivative into it rather than hold that in registers.
    gemm(weights, kScore);
    if (loads_late()) load_streamed(step_after(step), 1 - stage);
    if constexpr (Config::kGeneral) start_gradients();
    SoftmaxRecomputation<Scores::kWidth> softmax[Scores::kFragments];
#pragma unroll
    for (int i = 0; i < Scores::kFragments; ++i) {
      options.apply(weights[i], i,
                    [&](Slot at, float t) { gradients[i][at] *= cap_derivative(t); });
    }
#pragma unroll
    for (int i = 0; i < Scores::kFragments; ++i) {
      softmax[i].prepare(
          weights[i], options.scale(), of_queries(statistics.lse, i),
          [&](Slot at) { return residue_at(step, i, at); }, extreme);
    }
    if constexpr (!Config::kGeneral) start_gradients();

#pragma unroll
    for (int i = 0; i < Scores::kFragments; ++i) {
      weights[i].each([&](float& weight, Slot at) {
        weight = softmax[i].probability(weights[i], at);
        gradients[i][at] *= weight;
      });

      const int row = first_row + 16 * i;
      shared_.factors[kScore].put(gradients[i].template pack<Element>(), row, first_column);
      if constexpr (Config::kKeysResident) {
        options.drop(weights[i], i);
        shared_.factors[kValue].put(weights[i].template pack<Element>(), row, first_column);
      }
    }
  }

  // A statistic as one of the patch's fragments sees it.
  FLASH_DEVICE decltype(auto) of_queries(const float* values, int fragment) const {
    if constexpr (Config::kKeysResident) {
      using Values = ColumnValues<float, Scores::kWidth>;
      return reinterpret_cast<const Values*>(values)[Scores::group(warp_index())];
    } else {
      const int row = Scores::first_row(warp_index()) + 16 * fragment + lane_row();
      return RowValues<float>{{values[row], values[row + 8]}};
    }
  }

  // Seldom needed, so it is not staged. Past the sequence's end it reads the last query's.
  FLASH_DEVICE float residue_at(Step step, int fragment, Slot at) const {
    const Tile& tile = assignment_.tile();
    if constexpr (Config::kKeysResident) {
      const int column = Scores::first_column(warp_index()) + lane_column() + at.column;
      const float* residues = params_.residues + assignment_.first_statistic(params_, step);
      return residues[lesser(column, tile.column_length - step.column - 1)];
    } else {
      const int row =
          tile.row + Scores::first_row(warp_index()) + 16 * fragment + lane_row() + 8 * at.half;
      return params_.residues[params_.problem.statistic_index(
          tile.batch, step.head, tile.row_start + lesser(row, tile.row_length - 1))];
    }
  }

  FLASH_DEVICE bool has_extreme(const float (&lse)[Storage::kQueries]) const {
    constexpr int kCount = Config::kKeysResident ? Scores::kWidth : 16 * Scores::kFragments;
    const int first = Config::kKeysResident ? Scores::first_column(warp_index())
                                            : Scores::first_row(warp_index());
    bool extreme = false;
#pragma unroll
    for (int i = 0; i < kCount; i += 32) extreme |= is_extreme(lse[first + i + lane() % kCount]);
    return __any_sync(kAllLanes, extreme);
  }

  // Which of the resident tensors' gradients this warp holds.
  static FLASH_DEVICE int sum_role() {
    return Config::kKeysResident ? warp_index() / kSumWarps : 0;
  }

  FLASH_DEVICE void finish_step(Step step, int stage) {
    const auto start_query_gradient = [&] {
      return QueryGradient<Config>(params_.problem, params_.outputs.query_sums,
                                   assignment_.first_statistic(params_, step),
                                   assignment_.tile().column_length - step.column,
                                   shared_.resident[kScore], shared_.factors[kScore]);
    };
    // With one stage, it pays more to hide the loads under dQ's GEMM.
    constexpr bool kSpreadsAdditions = Config::kKeysResident && Config::kStages == 2;
    if constexpr (kSpreadsAdditions) {
      const auto dq = start_query_gradient();
      accumulate(stage, [&](int share, int shares) { dq.add_share(share, shares); });
    } else {
      accumulate(stage, NothingMeanwhile{});
    }
    if constexpr (Config::kStages == 1) {
      __syncthreads();
      load_streamed(step_after(step), 0);
    }
    if constexpr (Config::kKeysResident && !kSpreadsAdditions)
      start_query_gradient().add_share(0, 1);
  }

  template <class Meanwhile>
  FLASH_DEVICE void accumulate(int stage, Meanwhile meanwhile) {
    multiply_add<Element, Config::kColumns>(
        sums_,
        left_operand<Over::kColumns>(shared_.factors[sum_role()], Sums::first_row(warp_index())),
        right_operand<Over::kRows>(shared_.streamed[stage][sum_role()],
                                   Sums::first_column(warp_index())),
        meanwhile);
  }

  FLASH_DEVICE void store() {
    const Problem& problem = params_.problem;
    const int role = sum_role();
    const float factor = assignment_.tile().poisoned ? CUDART_NAN_F
                         : role == kScore            ? problem.scale
                                                     : problem.keep_scale;
#pragma unroll
    for (int i = 0; i < Sums::kFragments; ++i) {
      sums_[i].scale_rows({factor, factor});
      store_gradient<Element>(sums_[i], params_.outputs.resident[role], problem, params_.schedule,
                              assignment_.work(), Sums::first_row(warp_index()) + 16 * i,
                              Sums::first_column(warp_index()), params_.channels(role));
    }
  }

  const BackwardParams& params_;
  Storage& shared_;
  const Assignment<Config>& assignment_;
  typename Sums::Patch sums_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = ptx::dynamic_shared<BackwardStorage<Config>>();
  if (shared.assignment.take(params)) Backward<Config>(params, shared).run();
}

template <class Config>
Kernel describe_backward() {
  return Config::template describe<BackwardStorage<Config>>(backward_kernel<Config>);
}

}  // namespace flash::sm80
