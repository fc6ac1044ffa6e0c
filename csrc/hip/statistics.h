// Completes each query's QueryStatistics, and brings them to the pass over keys.
#pragma once

#include "hip/schedule.h"
#include "hip/stream.h"

namespace flash::hip {

FLASH_DEVICE float weight_of(float score, const QueryStatistics& query) {
  return fast_exp2(__builtin_fmaf(score - query.high, kLog2e, query.low));
}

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
  float delta = sum_over_groups(lane_sum);
  QueryStatistics query = {.high = kInfinity};
  if (work.is_used(block)) {
    const int64_t index = work.statistic_index(problem, work.head, work.token(block));
    if (args.dlse != nullptr) delta -= args.dlse[index];
    QueryStatistics& stored = params.scratch.statistics[index];
    query = {stored.high, stored.low, stored.high == kInfinity ? 0.f : plain_nan(delta)};
    if (lane_group() == 0) stored.delta = query.delta;
  }
  work.store_statistic(args.delta, problem, block, delta, 0.f);
  return query;
}

// A tile of queries in LDS.
template <class C>
struct QueryTiles : TilePair<C> {
  static constexpr int kFields = sizeof(QueryStatistics) / sizeof(float);

  alignas(16) float fields[kFields][C::kStreamedRows];

  FLASH_DEVICE QueryStatistics statistics(int row) const {
    return {fields[0][row], fields[1][row], fields[2][row]};
  }
};

// Brings one head's Q and dO, and in each thread one field of one row's statistics. Rows that do
// not exist get zeros, and the mask hides them.
template <class C>
class QueryLoader {
 public:
  FLASH_DEVICE QueryLoader(const BackwardArgs& args, const Scratch& scratch,
                           const Assignment<C>& work, int head, int end)
      : rows_(work.query_rows(args.q, head, args.problem.head_dim),
              work.query_rows(args.dout, head, args.problem.value_dim), end),
        fields_(&scratch.statistics[work.statistic_index(args.problem, head, 0)].high),
        end_(end) {}

  FLASH_DEVICE void fetch(int first) {
    rows_.fetch(first);
    exists_ = own_row() < end_ - first;
    // Otherwise each thread would hold a pointer for the whole loop.
    const unsigned index = dialect::opaque(unsigned(first + own_row()) * kFields + own_field());
    next_ = fields_[index];
  }

  FLASH_DEVICE void commit(QueryTiles<C>& tiles) {
    rows_.commit(tiles);
    // Several threads write each, alike. A branch here would make later loads wait for atomics.
    tiles.fields[own_field()][own_row()] = exists_ ? next_ : 0.f;
  }

 private:
  static constexpr int kFields = QueryTiles<C>::kFields;
  static_assert(C::kStreamedRows <= kBackwardRows);

  static FLASH_DEVICE int own_row() { return thread_index() % C::kStreamedRows; }
  static FLASH_DEVICE int own_field() { return thread_index() / C::kStreamedRows % kFields; }

  StridedLoader<C> rows_;
  const float* fields_;
  int end_;
  bool exists_;
  float next_;
};

}  // namespace flash::hip
