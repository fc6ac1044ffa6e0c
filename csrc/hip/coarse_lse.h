// Restores what rounding took from a large LSE. flash_attn/_core/coarse_lse.py has the rule.
#pragma once

#include "hip/mask.h"
#include "hip/score_rules.h"
#include "hip/softmax.h"
#include "hip/stream.h"

namespace flash::hip {

// One kernel serves every head size. The zeros that pad a head add nothing to a score, so each has
// the bits that the passes after it will find.
template <DType kType>
struct WidestHeads : Config<Pass::kQueryGradient, kType, kWidestSinglePass, true> {
  static constexpr int kDim = kIsRdna ? 128 : kWidestHead;
  static constexpr int kWavesPerSimd = 2;
};

// Brings the keys before `end`, without their values.
template <class C>
struct KeyLoader {
  GlobalRows keys;
  int end;
  Prefetch<C> next;

  FLASH_DEVICE void fetch(int first) {
    const GlobalRows rows = keys.from(first, end);
    next.fetch([&](int row, int channel) { return rows[row].load(channel); });
  }
  FLASH_DEVICE void commit(SharedTile<C>& tile) { next.commit(tile); }
};

// Begins every backward. A tile without a coarse row only copies its LSE.
template <DType kType>
struct RefineLse {
  using C = WidestHeads<kType>;
  using Params = Launch<BackwardArgs>;
  using Shared = Stages<C, SharedTile<C>>;
  static constexpr int kWavesPerSimd = C::kWavesPerSimd;

  static constexpr float kCoarse = 1024.f, kAgreement = 16 * __FLT_EPSILON__;

  static FLASH_DEVICE void run(const Params& params, Shared& stages) {
    const Problem& problem = params.args.problem;
    const Assignment<C> work(problem, params.scratch, params.grid);
    if (work.idle()) return;
    const int64_t first_row = work.statistic_index(problem, work.head, 0);
    const auto given = [&](int token) {
      const float lse = token < work.resident.length ? params.args.lse[first_row + token] : 0.f;
      return lse == -kInfinity ? kInfinity : plain_nan(lse);
    };

    // Each wave looks at the whole tile, so all decide alike.
    bool coarse = false;
    FLASH_UNROLL
    for (int row = 0; row < C::kResidentRows; row += kLanes) {
      coarse |= is_coarse(given(work.tile_first + row + lane_index()));
    }
    QueryStatistics lse[C::kBlocks];
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) lse[block] = {given(work.token(block))};
    if (ballot(coarse) != 0) refine(params, work, stages, lse);

    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      if (work.is_used(block) && lane_group() == 0) {
        params.scratch.statistics[first_row + work.token(block)] = lse[block];
      }
    }
  }

  static FLASH_DEVICE bool is_coarse(float lse) {
    return kCoarse < __builtin_fabsf(lse) && __builtin_fabsf(lse) < kInfinity;
  }

  static FLASH_DEVICE void refine(const Params& params, const Assignment<C>& work, Shared& stages,
                                  QueryStatistics (&lse)[C::kBlocks]) {
    const BackwardArgs& args = params.args;
    const Problem& problem = args.problem;
    const ResidentRows<C> q = work.load(args.q, problem.head_dim);
    const ScoreRules<C> rules(problem, work, work.head);
    Mask<C> mask(problem, params.scratch, work, work.head);
    const Interval keys = mask.range();

    OnlineSoftmax<C> softmax(1.f);
    KeyLoader<C> loader = {work.key_rows(args.k, problem.head_dim), keys.end};
    stream_tiles(keys, mask, loader, stages, [&](const SharedTile<C>& tile, int first) {
      const uint32_t flags = mask.classify(first);
      if (flags & kHidden) return;
      Scores<C> scores = dot_rows(tile, q);
      rules.apply(scores, first);
      mask.apply(scores, first, flags);
      softmax.absorb(scores);
    });

    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      RowTotal own = softmax.total(block);
      combine(own, sink_of(problem, work.head));
      const float given = lse[block].high, log_sum = fast_log(own.sum);
      const float excess = given - (own.reference + log_sum);
      if (is_coarse(given) && excess <= kAgreement * __builtin_fabsf(given)) {
        lse[block] = {own.reference, -log_sum * kLog2e};
      }
    }
  }
};

}  // namespace flash::hip
