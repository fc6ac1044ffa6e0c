// The forward for sequences whose keys fit one tile. A warp takes 16 rows from their scores to
// their output, and waits for no other on the way.
#pragma once

#include "cuda/short/copies.cuh"
#include "cuda/short/score_options.cuh"
#include "cuda/short/softmax.cuh"

namespace flash::short_keys {

template <class Config>
struct ForwardStorage {
  // The output leaves through Q's tile.
  typename Config::HeadTile q[Config::kStages], k[Config::kStages], v[Config::kStages];
  SliceTable<Config> table;
};

template <class Config>
class Forward {
  using Element = typename Config::Operand;
  static_assert(std::is_same_v<typename Config::Output, Element>);

 public:
  FLASH_DEVICE Forward(const ForwardParams& params, ForwardStorage<Config>& shared)
      : params_(params), shared_(shared), options_(params) {}

  FLASH_DEVICE void start(const Task<Config>& task) {
    load_tile<kQ>(shared_.q[task.query_stage], params_, task);
    if (!task.opens_slice) return;
    load_tile<kK>(shared_.k[task.key_stage], params_, task);
    load_tile<kV>(shared_.v[task.key_stage], params_, task);
  }

  FLASH_DEVICE void run(const Task<Config>& task, const Task<Config>& next, bool has_next) {
    static_assert(Config::kStages == 2);
    options_.prepare(task);
    sm80::await_tiles();  // and every warp has left the task before
    if (has_next) start(next);
    if (!warp_has_row_before(task.stored_rows())) return;

    auto& queries = shared_.q[task.query_stage];
    auto scores = dot_products<Config>(queries, shared_.k[task.key_stage]);
    options_.apply(scores, task, [](Slot, float) {});
    const RowSums sums = exponentiate(scores, options_.scale());
    const QueryRow row(params_, task, own_row());
    DropoutMask<Config>(params_.problem, task, row).apply(scores);
    const float normaliser = finish_own_row(sums, params_, task, row) * options_.keep_scale();
    put_product<Config>(queries, of_both_rows(normaliser), scores.template pack<Element>(),
                        shared_.v[task.key_stage]);
    store_warp_rows<kOut>(queries, warp_row(), params_, task, task.first_row);
  }

 private:
  const ForwardParams& params_;
  ForwardStorage<Config>& shared_;
  ScoreOptions<Config> options_;
};

template <class Config, class Storage = ForwardStorage<Config>>
__global__ void __launch_bounds__(Config::kThreads, Config::template blocks<Storage>())
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = ptx::dynamic_shared<Storage>();
  Forward<Config> forward(params, shared);
  run_tasks(params, shared.table, forward);
}

template <class Config>
Kernel describe_forward() {
  return describe<Config, ForwardStorage<Config>>(forward_kernel<Config>);
}

}  // namespace flash::short_keys
