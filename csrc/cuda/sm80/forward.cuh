// The forward pass, after FlashAttention-2 (Dao, 2023). Each warp holds the output of its own
// queries, and the block streams keys and values past them.
//
// K and V have one buffer each, and take turns: one loads while the other is multiplied.
//
//   barrier  has landed  is free  then loads   under
//   first    K(j)        V        V(j)         S = Q K(j)'
//   second   V(j)        K        K(j + 1)     the softmax, and O += P V(j)
//
// e4m3 is widened in those buffers just before the barrier, so once for all warps.
#pragma once

#include "cuda/common/finish_rows.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/sm80/assignment.cuh"
#include "cuda/sm80/carry.cuh"
#include "cuda/sm80/gemm.cuh"
#include "cuda/sm80/paged_rows.cuh"
#include "cuda/sm80/score_options.cuh"

namespace flash::sm80 {

template <class Config>
struct ForwardStorage {
  SharedTile<typename Config::Query, Config::kRows, Config::kDim> q;
  SharedTile<typename Config::Operand, Config::kColumns, Config::kDim> streamed[2];  // K and V
  typename PatchOptions<Config>::Values options;
  Assignment<Config> assignment;
  float key_descale;  // of e4m3
};

template <class Config>
class Forward {
  using Operand = typename Config::Operand;
  using KeyValue = typename Config::KeyValue;
  using Output = typename Config::Output;
  static_assert(OnlineSoftmax::kFitsIn<Operand>);
  using Patches = ScorePatches<Config>;
  static constexpr int kFragments = Patches::kFragments;
  static constexpr bool kHasLegs = Config::kGeneral;  // a plain kernel has no register for them
  static_assert(Patches::kDown == Config::kWarps, "a row's softmax lies within one warp");

 public:
  FLASH_DEVICE Forward(const ForwardParams& params, ForwardStorage<Config>& shared)
      : params_(params), shared_(shared), assignment_(shared.assignment) {}

  FLASH_DEVICE void run() {
    clear(out_);
    for (OnlineSoftmax& softmax : softmax_) softmax.reset();

    Step step = assignment_.first_step(params_.schedule);
    if (!step.has(Step::kStop)) {
      shared_.q.template load<Config::kThreads>(assignment_.resident_rows(params_, kScore),
                                                params_.problem.head_dim);
      load(kScore, step);
      if (Config::kWidens && threadIdx.x == 0) shared_.key_descale = own(params_.k_descale);
    }
    // Each row's maximum and sum after the last leg. Volatile, so that they take no registers.
    volatile float carried[kHasLegs ? 2 * kFragments : 1][2];
    if constexpr (kHasLegs) {
      for (auto& row : carried) row[1] = 0.f;
    }
    while (!step.has(Step::kStop)) {
      // Were both loops to begin at one instruction, the audit would take `carried` for spills.
      if constexpr (kHasLegs) __syncwarp();
      step = sum_leg(step);
      if constexpr (kHasLegs) carry(carried, /*goes_on=*/!step.has(Step::kStop));
    }
    store();
  }

 private:
  FLASH_DEVICE float own(const Descale& descale) const {
    return descale.of(assignment_.tile().batch, assignment_.kv_head());
  }

  // Gives the first step of the next leg. Legs begin at fixed keys, so a short row has one.
  FLASH_DEVICE Step sum_leg(Step step) {
    constexpr unsigned kLegKeys = longest_leg(Config::kRow.types.out);
    bool goes_on;
    do {
      await(kScore);
      load(kValue, step);
      shared_.options.prepare(params_.problem, assignment_.tile(), step);
      const int first_row = assignment_.anew(Patches::first_row(warp_index()));
      typename Patches::Patch scores;
      multiply<Operand, Config::kDim>(scores, left_operand<Over::kColumns>(shared_.q, first_row),
                                      right_operand<Over::kColumns>(shared_.streamed[kScore]));

      const Step next = assignment_.step_after(step, params_.schedule);
      await(kValue);
      if (!next.has(Step::kStop)) load(kScore, next);
      multiply_add<Operand, Config::kColumns>(out_, weigh(scores, step),
                                              right_operand<Over::kRows>(shared_.streamed[kValue]));
      // Finding it again frees its registers for the softmax.
      const Step after = assignment_.step_after(step, params_.schedule);
      goes_on = !kHasLegs || unsigned(after.column ^ step.column) < kLegKeys;
      step = after;
    } while (!step.has(Step::kStop) && goes_on);
    return step;
  }

  FLASH_DEVICE void carry(volatile float (&last_sums)[2 * kFragments][2], bool goes_on) {
    const auto [tile, head] = assignment_.work();
    if (tile.column_length <= longest_leg(Config::kRow.types.out)) return;
    const HeadTensor& to = params_.out;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int row =
          tile.row + assignment_.anew(Patches::first_row(warp_index())) + 8 * i + lane_row();
      const CarriedRow<Output> carried{
          static_cast<Output*>(to.data) + to.offset(tile.batch, tile.row_start + row, head) +
              lane_column(),
          row < tile.row_length ? params_.problem.value_dim : 0, i % 2};
      const RowSums now = softmax_[i / 2].sums(i % 2, remaining_scale<Config>(params_.problem));
      if (last_sums[i][1] != 0.f)
        carried.take_back(out_[i / 2], {last_sums[i][0], last_sums[i][1]}, now);
      if (!goes_on) continue;
      carried.put_aside(out_[i / 2], now);
      last_sums[i][0] = now.max;
      last_sums[i][1] = now.sum;
    }
  }

  FLASH_DEVICE void load(Role role, Step step) {
    auto& tile = shared_.streamed[role];
    const int channels = assignment_.anew(params_.channels(role));
    if (Config::kPaged && params_.cache.table) {
      const PagedRows<Config> rows(params_, role, shared_.assignment, step);
      tile.template load<Config::kThreads, KeyValue>(rows, channels);
    } else {
      tile.template load<Config::kThreads, KeyValue>(assignment_.streamed_rows(params_, role, step),
                                                     channels);
    }
  }

  // It is also a barrier.
  FLASH_DEVICE void await(Role role) {
    await_own_copies();
    if constexpr (Config::kWidens) {
      shared_.streamed[role].template widen_in_place<Config::kThreads>();
    }
    __syncthreads();
  }

  // Turns scores into weights, and rescales the output if their pivots move.
  FLASH_DEVICE auto weigh(typename Patches::Patch& scores, Step step) {
    const PatchOptions<Config> options(params_, assignment_.tile(), step, shared_.options);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (Config::kWidens)
        scores[i].scale_rows({shared_.key_descale, shared_.key_descale});
      options.apply(scores[i], i, [](Slot, float) {});
      float correction[2];
      if (softmax_[i].follow(scores[i], options.scale() * kLog2e, correction))
        out_[i].scale_rows(correction);
    }
    // After the last branch, so that the exponentials can interleave with the next GEMM.
    RegisterOperand<kFragments, Config::kColumns> weights;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      softmax_[i].exponentiate(scores[i], options.scale() * kLog2e);
      softmax_[i].pin_sums();
      options.drop(scores[i], i);
      weights.fragments[i] = scores[i].template pack<Operand>();
    }
    return weights;
  }

  FLASH_DEVICE void store() {
    const Problem& problem = params_.problem;
    const Work work = assignment_.work();
    const HeadTensor& to = params_.out;
    // Rows that no sequence owns have no descale.
    const float value_descale =
        Config::kWidens && work.tile.row < work.tile.row_length ? own(params_.v_descale) : 1.f;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int warp_row = Patches::first_row(warp_index()) + 16 * i,
                row = work.tile.row + warp_row;
      float normalisers[2];
      finish_rows<Config>(softmax_[i], params_, work, warp_row, normalisers);
      out_[i].scale_rows(normalisers);
      if constexpr (Config::kWidens) out_[i].scale_rows({value_descale, value_descale});
      Output* const first = static_cast<Output*>(to.data) +
                            to.offset(work.tile.batch, work.tile.row_start + row, work.unit);
      store_rows(out_[i], first, to.row_stride, work.tile.row_capacity - row, problem.value_dim);
    }
  }

  const ForwardParams& params_;
  ForwardStorage<Config>& shared_;
  const Assignment<Config>& assignment_;
  Fragment<Config::kDim> out_[kFragments];
  OnlineSoftmax softmax_[kFragments];
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = ptx::dynamic_shared<ForwardStorage<Config>>();
  if (shared.assignment.take(params)) Forward<Config>(params, shared).run();
}

template <class Config>
Kernel describe_forward() {
  return Config::template describe<ForwardStorage<Config>>(forward_kernel<Config>);
}

}  // namespace flash::sm80
