// What the backward knows of each query: its LSE, and delta = dO·O - dLSE.
#pragma once

#include "hip/schedule.h"
#include "hip/stream.h"

namespace flash::hip {

struct QueryStatistics {
  SplitLse lse;
  float delta;

  // A row that is absent or saw no key gets weights of exp(-inf) rather than exp(-inf + inf).
  static FLASH_DEVICE QueryStatistics of(SplitLse lse, float delta, bool exists) {
    const bool sees = exists && lse.high != -kInfinity;
    return {{sees ? lse.high : kInfinity, lse.low}, sees ? plain_nan(delta) : 0.f};
  }

  FLASH_DEVICE float weight(float score) const {
    return fast_exp2(__builtin_fmaf(score - lse.high, kLog2e, -lse.low));
  }
};

// For this lane's resident query in a block.
template <class C>
FLASH_DEVICE QueryStatistics write_delta(const Launch<BackwardArgs>& params,
                                         const Assignment<C>& work, int block) {
  const BackwardArgs& args = params.args;
  const Problem& problem = args.problem;
  const GlobalRow out = work.query_rows(args.out, work.head, problem.value_dim)[work.token(block)];
  const GlobalRow dout =
      work.query_rows(args.dout, work.head, problem.value_dim)[work.token(block)];
  float lane_sum = 0.f;
  FLASH_UNROLL
  for (int first = 0; first < C::kDim; first += kDepth) {
    const int channel = first + lane_group() * 8;
    const Float8 products =
        widen<C::kType>(dout.load(channel)) * widen<C::kType>(out.load(channel));
    FLASH_UNROLL
    for (int i = 0; i < 8; ++i) lane_sum += products[i];
  }
  SplitLse lse = {};
  float delta = sum_over_groups(lane_sum);
  if (work.is_used(block)) {
    const int64_t index = work.statistic_index(problem, work.head, work.token(block));
    lse = params.scratch.split_lse[index];
    if (args.dlse != nullptr) delta -= args.dlse[index];
  }
  work.store_statistic(args.delta, problem, block, delta, 0.f);
  return QueryStatistics::of(lse, delta, work.is_used(block));
}

// A tile of queries in LDS.
template <class C>
struct QueryTiles : TilePair<C> {
  alignas(16) float high[C::kStreamedRows], low[C::kStreamedRows], delta[C::kStreamedRows];

  FLASH_DEVICE QueryStatistics statistics(int row) const {
    return {{high[row], low[row]}, delta[row]};
  }
};

// Brings one head's Q and dO with their statistics.
template <class C>
class QueryLoader {
 public:
  FLASH_DEVICE QueryLoader(const BackwardArgs& args, const Scratch& scratch,
                           const Assignment<C>& work, int head, int end)
      : rows_(work.query_rows(args.q, head, args.problem.head_dim),
              work.query_rows(args.dout, head, args.problem.value_dim), end),
        lse_(scratch.split_lse + work.statistic_index(args.problem, head, 0)),
        delta_(args.delta + work.statistic_index(args.problem, head, 0)),
        end_(end) {}

  FLASH_DEVICE void fetch(int first) {
    rows_.fetch(first);
    exists_ = first + own_row() < end_;
    const unsigned row = lesser(first + own_row(), end_ - 1);
    next_ = {lse_[row], delta_[row]};
  }

  FLASH_DEVICE void commit(QueryTiles<C>& tiles) {
    rows_.commit(tiles);
    // Several threads write each, alike. A branch here would make later loads wait for atomics.
    const auto [lse, delta] = QueryStatistics::of(next_.lse, next_.delta, exists_);
    tiles.high[own_row()] = lse.high;
    tiles.low[own_row()] = lse.low;
    tiles.delta[own_row()] = delta;
  }

 private:
  static FLASH_DEVICE int own_row() { return thread_index() % C::kStreamedRows; }

  StridedLoader<C> rows_;
  const SplitLse* lse_;
  const float* delta_;
  int end_;
  bool exists_;
  QueryStatistics next_;
};

}  // namespace flash::hip
