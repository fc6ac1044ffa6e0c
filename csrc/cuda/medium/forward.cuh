// The forward for up to 208 keys. A thread block of one warpgroup takes 64 rows with all of them.
//
// Q has two buffers, and K and V one each, which leaves room for more thread blocks. So a slice's K
// loads under the softmax before it, and its V under its own first.
#pragma once

#include "cuda/medium/config.cuh"
#include "cuda/short/copies.cuh"
#include "cuda/short/softmax.cuh"

namespace flash::medium_keys {

template <class Config>
struct ForwardStorage {
  typename Config::QueryTile q[2];  // the output leaves through it
  typename Config::KeyTile k, v;
  SliceTable<Config> table;
};

template <class Config>
class Forward {
  using Element = typename Config::Operand;
  using Scores = Fragment<Config::kKeys>;
  static_assert(std::is_same_v<typename Config::Output, Element>);

 public:
  FLASH_DEVICE Forward(const ForwardParams& params, ForwardStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void start(const Task<Config>& first) {
    load_tile<kQ>(shared_.q[first.query_stage], params_, first);
    load_tile<kK>(shared_.k, params_, first);
  }

  FLASH_DEVICE void run(const Task<Config>& task, const Task<Config>& next, bool has_next) {
    auto& queries = shared_.q[task.query_stage];
    publish_copies<0>();
    __syncthreads();  // Q and K have landed, and every warp has left the task before
    if (task.opens_slice) load_tile<kV>(shared_.v, params_, task);
    ptx::commit_copies();
    if (has_next) load_tile<kQ>(shared_.q[next.query_stage], params_, next);

    Scores scores;
    sm90::start_gemm<Config::kDim>(scores, queries.rows(), shared_.k.rows());
    sm90::finish_gemms<0>(scores);
    if (has_next && next.opens_slice) {
      __syncthreads();
      load_tile<kK>(shared_.k, params_, next);
    }

    const bool has_rows = warp_has_row_before(task.stored_rows());
    float normaliser = 0.f;
    if (has_rows) {
      const QueryRow row(params_, task, own_row());
      mask(scores, task, row.token);
      normaliser = finish_own_row(exponentiate(scores, params_.problem.scale), params_, task, row);
    }
    auto weights = scores.template pack<Element>();
    if (task.opens_slice) {
      publish_copies<1>();
      __syncthreads();
    }

    Fragment<Config::kDim> out{};
    sm90::start_accumulating(out, weights, shared_.v.columns(), /*fresh=*/true);
    sm90::finish_gemms<0>(out);
    if (!has_rows) return;
    out.scale_rows(of_both_rows(normaliser).values);
    queries.put(out.template pack<Element>(), warp_row());
    store_warp_rows<kOut>(queries, warp_row(), params_, task, task.first_row);
  }

 private:
  // It skips each 16 keys that all of the warp's rows see.
  FLASH_DEVICE void mask(Scores& scores, const Task<Config>& task, int own_token) const {
    const Interval own = band_of(params_.problem, task.sequence(), false).seen_by(own_token);
    const Interval seen_by_all{__reduce_max_sync(kAllLanes, own.begin),
                               __reduce_min_sync(kAllLanes, own.end)};
    const RowValues<int> begins = of_both_rows(own.begin), ends = of_both_rows(own.end);
#pragma unroll
    for (int first = 0; first < Config::kKeys; first += 16) {
      if (seen_by_all.covers(first, 16)) continue;
      scores.each([&](float& score, Slot at) {
        if (at.column / 16 * 16 != first) return;
        const bool is_seen =
            begins[at] - lane_column() <= at.column && at.column < ends[at] - lane_column();
        score = is_seen ? score : -CUDART_INF_F;
      });
    }
  }

  const ForwardParams& params_;
  ForwardStorage<Config>& shared_;
};

template <class Config, class Storage = ForwardStorage<Config>>
__global__ void __launch_bounds__(Config::kThreads, Config::template blocks<Storage>())
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = ptx::swizzled_shared<Storage>();
  Forward<Config> forward(params, shared);
  run_tasks(params, shared.table, forward);
}

template <class Config>
Kernel describe_forward() {
  return describe<Config, ForwardStorage<Config>>(forward_kernel<Config>);
}

}  // namespace flash::medium_keys
