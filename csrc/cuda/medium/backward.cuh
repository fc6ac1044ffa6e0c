// The backward for up to 256 keys. Two warpgroups hold all of a slice's dK and dV between them, so
// dQ needs no sums in global memory. A task of 64 rows has three parts, with barriers between them:
//
//   statistics  Each thread takes delta from the chunks of O and dO that it has loaded itself.
//   by keys     For each 64 of its keys, a warpgroup finds P' and dS', adds P' dO to dV and dS' Q
//               to dK, and leaves dS' in shared memory.
//   by rows     A warpgroup takes half of the channels of dQ = dS K.
//
// Every element of dQ, dK and dV has one writer, so they are deterministic.
#pragma once

#include "cuda/common/score_rules.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/medium/config.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/short/copies.cuh"
#include "cuda/short/warp_rows.cuh"

namespace flash::medium_keys {

// `out` and `loaded` are read only by the thread that loads them, and so need no second stage.
template <class Config>
struct BackwardStorage {
  typename Config::QueryTile q[2], dout[2], out;
  typename Config::KeyTile k[2], v[2];  // dK and dV leave through V's
  sm90::SharedTile<typename Config::Operand, Config::kKeys, Config::kRows> gradients;

  struct {
    float lse, dlse, residue;
  } loaded[Config::kRows];
  ColumnValues<float, Config::kRows> offsets, deltas, lses, residues;
  SliceTable<Config> table;
};

template <class Config>
class Backward {
  using Element = typename Config::Operand;
  static constexpr int kRows = Config::kRows, kDim = Config::kDim;
  // A warpgroup has 64 of every 128 keys.
  static constexpr int kRuns = Config::kKeys / 128;
  // A sequence of no more takes a shallower GEMM for dQ.
  static constexpr int kFewerKeys = Config::kKeys - 48;
  static_assert(Config::kKeys % 128 == 0 && kDim % 64 == 0);

 public:
  FLASH_DEVICE Backward(const BackwardParams& params, BackwardStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  FLASH_DEVICE void start(const Task<Config>& first) {
    load_rows(first);
    load_keys(first);
  }

  FLASH_DEVICE void run(const Task<Config>& task, const Task<Config>& next, bool has_next) {
    publish_copies<0>();
    const bool extreme = __syncthreads_or(find_statistics(task));
    if (has_next) load_rows(next);
    if (task.opens_slice && task.entry + 1 < shared_.table.size) load_keys(task.next_slice());

    // A slice's last few rows take less time.
    const int rows = uniform(task.stored_rows());
    if (rows > kRows / 2) {
      by_keys<kRows>(task, extreme);
    } else if (rows > kRows / 4) {
      by_keys<kRows / 2>(task, extreme);
    } else {
      by_keys<kRows / 4>(task, extreme);
    }
    ptx::publish_to_async_proxy();
    __syncthreads();
    if (uniform(task.sequence().column_length) <= kFewerKeys) {
      by_rows<kFewerKeys>(task);
    } else {
      by_rows<Config::kKeys>(task);
    }

    if (!task.ends_slice()) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      auto& tile = shared_.v[task.key_stage];
      store_key_sums<kDk>(dk_[run], problem_.scale, tile, 128 * run + warp_row(), params_, task);
      store_key_sums<kDv>(dv_[run], 1.f, tile, 128 * run + warp_row(), params_, task);
    }
  }

 private:
  FLASH_DEVICE void load_keys(const Task<Config>& task) {
    load_tile<kK>(shared_.k[task.key_stage], params_, task);
    load_tile<kV>(shared_.v[task.key_stage], params_, task);
  }

  // Eight lanes share each of two rows. The first two of them do the bookkeeping of one each.
  static FLASH_DEVICE bool keeps_a_row() { return threadIdx.x % 8 < 2; }
  static FLASH_DEVICE int kept_row() { return threadIdx.x / 8 + own_half() * kRows / 2; }

  FLASH_DEVICE void load_rows(const Task<Config>& task) {
    load_tile<kQ>(shared_.q[task.query_stage], params_, task);
    load_tile<kDout>(shared_.dout[task.query_stage], params_, task);
    load_tile<kOut>(shared_.out, params_, task);
    if (!keeps_a_row()) return;
    const QueryRow row(params_, task, kept_row());
    const auto copy = [&](float& to, const float* from) {
      const bool exists = row.is_used && from;
      ptx::copy_or_zero<4>(ptx::shared_address(&to), exists ? from + row.statistic : params_.lse,
                           exists);
    };
    auto& [lse, dlse, residue] = shared_.loaded[kept_row()];
    copy(lse, params_.lse);
    copy(dlse, params_.dlse);
    copy(residue, params_.residues);
  }

  // Returns whether this thread's row has an extreme LSE.
  FLASH_DEVICE bool find_statistics(const Task<Config>& task) {
    float sums[2] = {};
    each_chunk<Config, kRows, Config::kThreads>(0, [&](Chunk chunk) {
      sums[chunk.row / (kRows / 2)] +=
          dot<Element>(ptx::load_chunk(chunk.in(shared_.out)),
                       ptx::load_chunk(chunk.in(shared_.dout[task.query_stage])));
    });
    float sum = own_row_sum(sums);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    if (!keeps_a_row()) return false;

    const auto [lse, dlse, residue] = shared_.loaded[kept_row()];
    const float delta = delta_of(sum, lse, dlse);
    shared_.offsets.set(kept_row(), exponent_offset(lse));
    shared_.deltas.set(kept_row(), delta);
    shared_.lses.set(kept_row(), lse);
    shared_.residues.set(kept_row(), residue);
    const QueryRow row(params_, task, kept_row());
    if (row.is_stored) params_.delta[row.statistic] = delta;
    return is_extreme(lse);
  }

  // Over the task's first kColumns rows, which are columns here.
  template <int kColumns>
  FLASH_DEVICE void by_keys(const Task<Config>& task, bool extreme) {
    const auto &q = shared_.q[task.query_stage], &dout = shared_.dout[task.query_stage];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int first_key = 128 * run + warpgroup_row(), warps_key = 128 * run + warp_row();
      Fragment<kColumns> weights, gradients;  // S' and then P'; dP' and then dS'
      sm90::start_gemm<kDim>(weights, shared_.k[task.key_stage].rows(first_key), q.rows());
      sm90::start_gemm<kDim>(gradients, shared_.v[task.key_stage].rows(first_key), dout.rows());
      sm90::finish_gemms<1>(weights);
      mask(weights, task, warps_key);
      recompute_softmax(weights, extreme);
      sm90::finish_gemms<0>(gradients);
      gradients.each([&](float& dp, Slot at) { dp = weights[at] * (dp - shared_.deltas[at]); });

      auto rounded_weights = weights.template pack<Element>();
      auto rounded_gradients = gradients.template pack<Element>();
      sm90::start_accumulating(dv_[run], rounded_weights, dout.columns(), /*fresh=*/false);
      sm90::start_accumulating(dk_[run], rounded_gradients, q.columns(), /*fresh=*/false);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        const Chunk chunk{warp_row() + lane() % 16, column + lane() / 16 * 8, 128 * run, 0};
        ptx::store_matrices(chunk.in(shared_.gradients), rounded_gradients.words + column / 4);
      }
      sm90::finish_gemms<0>(dk_[run], dv_[run]);
    }
  }

  template <int kColumns>
  FLASH_DEVICE void mask(Fragment<kColumns>& scores, const Task<Config>& task,
                         int warps_key) const {
    const Band band = band_of(problem_, task.sequence(), false).transposed();
    const int key = warps_key + lane_row() + 8 * own_half();
    const Interval tokens = band.seen_by(key);
    const auto row_of = [&](int token) {
      return clamp(token, 0, band.columns) * params_.group.value() - task.first_row;
    };
    const Interval own{row_of(tokens.begin), key < band.rows ? row_of(tokens.end) : 0};
    if (__all_sync(kAllLanes, own.covers(0, kColumns))) return;
    const RowValues<int> begins = of_both_rows(own.begin), ends = of_both_rows(own.end);
    LaneMask<kColumns> visible(lane_column());
    for (int half : {0, 1}) visible.show(half, {begins.values[half], ends.values[half]});
    visible.apply(scores);
  }

  template <int kColumns>
  FLASH_DEVICE void recompute_softmax(Fragment<kColumns>& scores, bool extreme) const {
    const float scale = problem_.scale;
    if (extreme) {
      scores.each([&](float& score, Slot at) {
        score =
            ptx::exp2(exact_exponent(score, scale, shared_.lses[at], shared_.residues[at], kLog2e));
      });
    } else {
      scores.each([&](float& score, Slot at) {
        score = ptx::exp2(fmaf(score, scale * kLog2e, shared_.offsets[at]));
      });
    }
  }

  // Over the first kKeys keys.
  template <int kKeys>
  FLASH_DEVICE void by_rows(const Task<Config>& task) {
    const int first_channel = warpgroup_row() / 64 * (kDim / 2);
    Fragment<kDim / 2> dq;
    sm90::start_gemm<kKeys>(dq, shared_.gradients.columns(),
                            shared_.k[task.key_stage].columns(first_channel));
    sm90::finish_gemms<0>(dq);
    dq.scale_rows(gradient_factors(task, problem_.scale).values);
    const SliceRows<Config, kDq> rows(params_, task, task.first_row, task.sequence().row_capacity);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk first{warp_row() % 64 + lane_row(), first_channel, 8 * half, 0};
      store_row(dq, half, static_cast<Element*>(rows.address(first)),
                rows.has(first) ? problem_.head_dim - first_channel : 0);
    }
  }

  const BackwardParams& params_;
  const Problem& problem_;
  BackwardStorage<Config>& shared_;
  Fragment<kDim> dk_[kRuns]{}, dv_[kRuns]{};
};

template <class Config, class Storage = BackwardStorage<Config>>
__global__ void __launch_bounds__(Config::kThreads, Config::template blocks<Storage>())
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = ptx::swizzled_shared<Storage>();
  Backward<Config> backward(params, shared);
  run_tasks(params, shared.table, backward);
}

template <class Config>
Kernel describe_backward() {
  return describe<Config, BackwardStorage<Config>>(backward_kernel<Config>);
}

}  // namespace flash::medium_keys
