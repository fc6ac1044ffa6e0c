// The forward pass: FlashAttention-2's loop (Dao, 2023) with queries resident, computed transposed.
#pragma once

#include "hip/mask.h"
#include "hip/score_rules.h"
#include "hip/softmax.h"
#include "hip/stream.h"

namespace flash::hip {

// One wave's queries, and what they have gathered from the tiles so far.
template <class C, class Work = Assignment<C>>
struct Attention {
  Mask<C, Work> mask;
  const ScoreRules<C, Work> rules;
  const ResidentRows<C> q;
  OnlineSoftmax<C> softmax{rules.remaining_scale()};
  Accumulator<C> out = {};

  FLASH_DEVICE void attend(const TilePair<C>& tiles, int first) {
    const uint32_t flags = mask.classify(first);
    if (flags & kHidden) return;
    Scores<C> scores = dot_rows(tiles.scored, q);
    rules.apply(scores, first);
    mask.apply(scores, first, flags);
    softmax.absorb(scores, out);
    if (rules.drops()) {
      rules.draw(first, [&](int block, int slot, bool kept) {
        if (!kept) scores.values[block][slot] = 0.f;
      });
    }
    out.add(tiles.other, scores);
  }
};

template <class C>
struct Forward {
  using Params = Launch<ForwardArgs>;
  using Shared = Stages<C, TilePair<C>>;
  static constexpr int kWavesPerSimd = C::kWavesPerSimd;

  static FLASH_DEVICE void run(const Params& params, Shared& stages) {
    const ForwardArgs& args = params.args;
    const Problem& problem = args.problem;
    const Assignment<C> work(problem, params.scratch, params.grid);
    if (work.idle()) return;

    Attention<C> wave = {.mask = {problem, params.scratch, work, work.head},
                         .rules = {problem, work, work.head},
                         .q = work.load(args.q, problem.head_dim)};
    const Interval keys = wave.mask.range();
    StridedLoader<C> loader(work.key_rows(args.k, problem.head_dim),
                            work.key_rows(args.v, problem.value_dim), keys.end);
    stream_tiles(keys, wave.mask, loader, stages,
                 [&](const TilePair<C>& tiles, int first) { wave.attend(tiles, first); });

    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      const auto [factor, lse] = FinishedRow::of(wave.softmax.total(block), problem, work.head);
      work.store(args.out, problem.value_dim, wave.out, block, factor);
      if (args.lse) work.store_statistic(args.lse, problem, block, lse, -kInfinity);
    }
  }
};

}  // namespace flash::hip
