// The backward pass.
//
// KeyGradients alone takes five GEMMs a tile, and adds into dQ in no fixed order. Otherwise
// QueryGradients, which also writes delta, runs first, and both recompute the weights: seven GEMMs,
// but no two workgroups write the same element of dQ.
#pragma once

#include "hip/mask.h"
#include "hip/query_sums.h"
#include "hip/score_rules.h"

namespace flash::hip {

// The derivative of one head's scores, for one wave.
template <class C>
struct Derivative {
  const Problem& problem;
  Mask<C> mask;
  const ScoreRules<C> rules;
  BiasGradient<C> dbias;

  FLASH_DEVICE Derivative(const Problem& problem, const Scratch& scratch, const ScoreTensor& dbias,
                          const Assignment<C>& work, int head)
      : problem(problem),
        mask(problem, scratch, work, head),
        rules(problem, work, head),
        dbias(dbias, work, head) {}

  // Turns q·k in `weights` into the weights that met V, short of keep_scale, and dO·v in
  // `gradients` into the gradient of scale·q·k. statistics(block, slot) describes a score's query.
  template <class Statistics>
  FLASH_DEVICE void apply(int first, uint32_t flags, Statistics statistics, Scores<C>& weights,
                          Scores<C>& gradients) {
    Scores<C> cap_slopes;
    rules.apply(weights, first, &cap_slopes);
    mask.apply(weights, first, flags);
    weights.for_each([&](int block, int slot) {
      float& weight = weights.values[block][slot];
      weight = weight_of(weight, statistics(block, slot));
    });

    const auto differentiate = [&](int block, int slot, float factor) {
      float& gradient = gradients.values[block][slot];
      gradient = (gradient * factor - statistics(block, slot).delta) * weights.values[block][slot];
    };
    if (rules.drops()) {
      rules.draw(first, [&](int block, int slot, bool kept) {
        differentiate(block, slot, kept ? problem.keep_scale : 0.f);
        if (!kept) weights.values[block][slot] = 0.f;
      });
    } else {
      gradients.for_each([&](int block, int slot) { differentiate(block, slot, 1.f); });
    }

    dbias.add(gradients, first);
    if (rules.caps()) {
      gradients.for_each([&](int block, int slot) {
        gradients.values[block][slot] *= cap_slopes.values[block][slot];
      });
    }
  }
};

template <class C>
struct QueryGradients {
  using Params = Launch<BackwardArgs>;
  using Shared = Stages<C, TilePair<C>>;
  static constexpr int kWavesPerSimd = C::kWavesPerSimd;

  static FLASH_DEVICE void run(const Params& params, Shared& stages) {
    const BackwardArgs& args = params.args;
    const Problem& problem = args.problem;
    const Assignment<C> work(problem, params.scratch, params.grid);
    if (work.idle()) return;

    QueryStatistics statistics[C::kBlocks];
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      statistics[block] = write_delta(params, work, block);
    }
    const ResidentRows<C> q = work.load(args.q, problem.head_dim);
    const ResidentRows<C> dout = work.load(args.dout, problem.value_dim);
    Derivative<C> derivative(problem, params.scratch, args.dbias, work, work.head);
    const Interval keys = derivative.mask.range();

    Accumulator<C> dq;
    StridedLoader<C> loader(work.key_rows(args.k, problem.head_dim),
                            work.key_rows(args.v, problem.value_dim), keys.end);
    stream_tiles(keys, derivative.mask, loader, stages, [&](const TilePair<C>& tiles, int first) {
      const uint32_t flags = derivative.mask.classify(first);
      if (flags & kHidden) return;
      Scores<C> weights = dot_rows(tiles.scored, q);
      Scores<C> gradients = dot_rows(tiles.other, dout);
      const auto of_query = [&](int block, int) { return statistics[block]; };
      derivative.apply(first, flags, of_query, weights, gradients);
      dq.add(tiles.scored, gradients);
    });
    derivative.dbias.finish();

    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      work.store(args.dq, problem.head_dim, dq, block, problem.scale);
    }
  }
};

// What the pass over keys has beyond dK and dV: nothing, or dQ.
template <class C, bool = C::kSinglePass>
struct QueryPart {
  using Stage = QueryTiles<C>;

  FLASH_DEVICE QueryPart(const GlobalRows&, int) {}
};

template <class C>
struct QueryPart<C, true> : QuerySums<C> {
  struct Stage : QueryTiles<C> {
    typename QuerySums<C>::Tile gradients;
  };

  FLASH_DEVICE QueryPart(const GlobalRows& k, int first_key) : QuerySums<C>(k, first_key) {}
};

template <class C>
struct KeyGradients {
  using Params = Launch<BackwardArgs>;
  using Stage = typename QueryPart<C>::Stage;
  using Shared = Stages<C, Stage>;
  static constexpr int kWavesPerSimd = C::kWavesPerSimd;

  static FLASH_DEVICE void run(const Params& params, Shared& stages) {
    const Assignment<C> work(params.args.problem, params.scratch, params.grid);
    if (work.idle()) return;
    if constexpr (C::kShortOfRegisters) {
      sweep</*kKeys=*/false, /*kValues=*/true>(params, work, stages);
      sweep</*kKeys=*/true, /*kValues=*/false>(params, work, stages);
    } else {
      sweep</*kKeys=*/true, /*kValues=*/true>(params, work, stages);
    }
  }

  // Passes over the group's queries for dK, dV or both.
  template <bool kKeys, bool kValues>
  static FLASH_DEVICE void sweep(const Params& params, const Assignment<C>& work, Shared& stages) {
    const BackwardArgs& args = params.args;
    const Problem& problem = args.problem;
    const ResidentRows<C> k = work.load(args.k, problem.head_dim);
    const ResidentRows<C> v = work.load(args.v, problem.value_dim);
    const QueryPart<C> dq(work.key_rows(args.k, problem.head_dim), work.tile_first);

    Accumulator<C> dk, dv;
    const int first_head = work.kv_head * problem.group();
    const Interval queries = Mask<C>(problem, params.scratch, work, first_head).range();
    for (int head = first_head; head < first_head + problem.group(); ++head) {
      Derivative<C> derivative(problem, params.scratch, kKeys ? args.dbias : ScoreTensor{}, work,
                               head);
      QueryLoader<C> loader(args, params.scratch, work, head, queries.end);
      const auto consume = [&](Stage& tiles, int first) {
        const uint32_t flags = derivative.mask.classify(first);
        // The single pass needs a hidden wave's zeros.
        if (!C::kSinglePass && flags & kHidden) return;
        Scores<C> weights = dot_rows(tiles.scored, k);
        Scores<C> gradients = kKeys ? dot_rows(tiles.other, v) : Scores<C>{};
        const auto of_query = [&](int, int slot) {
          return tiles.statistics(Scores<C>::streamed_row(slot));
        };
        derivative.apply(first, flags, of_query, weights, gradients);
        if constexpr (kValues) dv.add(tiles.other, weights);
        if constexpr (kKeys) dk.add(tiles.scored, gradients);
        if constexpr (C::kSinglePass) dq.share(gradients, tiles.gradients);
      };
      stream_tiles(queries, derivative.mask, loader, stages, consume,
                   [&](const Stage& tiles, int first) {
                     if constexpr (C::kSinglePass) {
                       const int64_t row = work.statistic_index(problem, head, first);
                       dq.add(tiles.gradients, params.scratch.query_sums + row * C::kDim,
                              queries.end - first);
                     }
                   });
      derivative.dbias.finish();
    }

    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      if constexpr (kKeys) work.store(args.dk, problem.head_dim, dk, block, problem.scale);
      if constexpr (kValues) work.store(args.dv, problem.value_dim, dv, block, problem.keep_scale);
    }
  }
};

}  // namespace flash::hip
