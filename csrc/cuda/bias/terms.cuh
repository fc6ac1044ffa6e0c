// What both kernels of a bias's gradient do around their GEMMs: find a patch's terms, add each
// one's dS, and store the sum.
#pragma once

#include "core/blocks.h"
#include "core/sequence.h"
#include "cuda/bias/gradient_elements.cuh"
#include "cuda/bias/patches.h"
#include "cuda/common/score_options.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/common/store_rows.cuh"

namespace flash::cuda::bias {

using Scores = Fragment<kBlockKeys>;
using Options = OptionValues<kBlockKeys, false>;

struct Patch : Places::Place {
  int first_key, part;

  FLASH_DEVICE int first_query() const { return run * kPatchQueries; }
};

FLASH_DEVICE Patch first_patch_of(const GradientJob& job, int strip) {
  const auto [rest, key_run] = job.key_runs.divide(strip);
  const auto [part, place] = job.place_count.divide(rest);
  const auto [batch, head, first] = job.places[place];
  return {{batch, head, first * job.strip_runs}, key_run * job.patch_keys, part};
}

// There are none if sizes alone tell that the patch is hidden.
FLASH_DEVICE Interval terms_of(const GradientJob& job, const Patch& patch) {
  const Problem& problem = job.args.problem;
  const int first = patch.part * job.terms_per_part;
  const Band band = make_band(problem, problem.queries.rows, problem.keys.rows);
  const bool hidden = !problem.queries.used && !problem.keys.used && job.terms.runs.value() == 1 &&
                      Sight::of(band, patch.first_query(), kPatchQueries)
                          .is_hidden(patch.first_key, job.patch_keys);
  return {first, hidden ? first : lesser(first + job.terms_per_part, job.term_count)};
}

struct Term {
  int batch, head, first_query;
  int query_length, key_length;
  bool is_full;  // so that it needs no mask

  FLASH_DEVICE int queries() const { return query_length - first_query; }
  FLASH_DEVICE int64_t first_statistic(const Problem& problem) const {
    return problem.statistic_index(batch, head, first_query);
  }
};

// For `rows` of the patch from `first_row` on.
FLASH_DEVICE Term describe_term(const GradientJob& job, const Patch& patch, int number,
                                int first_row = 0, int rows = kPatchQueries) {
  const Problem& problem = job.args.problem;
  const auto [later_batch, later_head, later_run] = job.terms[number];
  const int batch = patch.batch + later_batch;
  const int query = (patch.run + later_run) * kPatchQueries + first_row;
  const Band band = make_band(problem, span_of(problem.queries, batch).length,
                              span_of(problem.keys, batch).length, /*takes_chunks=*/true);
  return {.batch = batch,
          .head = patch.head + later_head,
          .first_query = query,
          .query_length = band.rows,
          .key_length = band.columns,
          .is_full = !problem.keys.segment_ids && !problem.mask.cells &&
                     query + rows <= band.rows &&
                     Sight::of(band, query, rows).is_full(patch.first_key, job.patch_keys)};
}

// A warp's block of the bias, whatever its type and strides.
FLASH_DEVICE Scores gather_bias(const Problem& problem, const Patch& patch, int warp,
                                int first_key) {
  const int queries = problem.queries.rows;
  const Tile tile{patch.batch, patch.first_query(), 0, queries, queries, 0, problem.keys.rows};
  Scores bias{};
  ScoreBlock<kBlockKeys, false>(problem, tile, patch.head, 16 * warp, first_key)
      .add_bias(bias, 1.f);
  return bias;
}

// They are 0 in a row that does not exist.
struct Statistics {
  RowValues<float> lse, delta;
};

// For one of the lane's two rows. `warp_row` counts from the term's first query.
FLASH_DEVICE float statistic(const float* values, const Problem& problem, const Term& term,
                             int warp_row, int half) {
  const int row = warp_row + lane_row() + 8 * half;
  return row < term.queries() ? (values + term.first_statistic(problem))[row] : 0.f;
}

// P, where nothing is masked, no LSE is extreme and the bias is the only option.
FLASH_DEVICE float plain_weight(float score, float scale, float bias, float lse) {
  return ptx::exp2(fmaf(fmaf(score, scale, bias), kLog2e, exponent_offset(lse)));
}

// Adds a warp's block of dS, from those of S and dP. `options` is the warp's own, or nullptr in a
// kernel for calls with neither options nor a mask beside the band. The bias comes after the
// softcap, so the cap's derivative has no part in this dS.
template <class Bias, class OptionsOrNull>
FLASH_DEVICE void add_term(Scores& sum, Scores& scores, Scores& gradients, const Bias& bias,
                           const GradientJob& job, const Term& term, const Statistics& statistics,
                           int warp_row, int first_key, OptionsOrNull options) {
  constexpr bool kHasOptions = !std::is_null_pointer_v<OptionsOrNull>;
  const Problem& problem = job.args.problem;
  const RowValues<float>& lse = statistics.lse;
  const bool extreme =
      __any_sync(kAllLanes, is_extreme(lse.values[0]) || is_extreme(lse.values[1]));
  if (kHasOptions && term.is_full && job.has_only_bias && !extreme) {
    sum.each([&](float& total, Slot at) {
      total = fmaf(plain_weight(scores[at], problem.scale, bias[at], lse[at]),
                   gradients[at] - statistics.delta[at], total);
    });
    return;
  }

  const int queries = term.query_length;
  const Tile tile{term.batch, term.first_query, 0, queries, queries, 0, term.key_length};
  const ScoreBlock<kBlockKeys, false> block(problem, tile, term.head, warp_row, first_key);
  float scale = problem.scale;
  if constexpr (kHasOptions) {
    __syncwarp();
    options->prepare(problem, tile, {.column = first_key, .head = term.head});
    __syncwarp();
    scale = cap_and_add_alibi(scores, block, problem, *options, [](Slot, float) {});
    if (problem.rng_state) block.drop(gradients, options->row_stream, options->column_keys);
  }
  scores.each([&](float& score, Slot at) { score = fmaf(score, scale, bias[at]); });
  if (!term.is_full) {
    block.mask(scores, kHasOptions ? MaskSources::all_of(problem) : MaskSources{.chunks = true});
  }
  SoftmaxRecomputation<kBlockKeys> softmax;
  softmax.prepare(
      scores, 1.f, lse,
      [&](Slot at) { return statistic(job.args.residues, problem, term, warp_row, at.half); },
      extreme);
  sum.each([&](float& total, Slot at) {
    const float excess = fmaf(gradients[at], problem.keep_scale, -statistics.delta[at]);
    total = fmaf(softmax.probability(scores, at), excess, total);
  });
}

// Of a gradient that the queries share, each warp leaves a part.
FLASH_DEVICE void store_column_sums(Scores& sum, float* to, int columns) {
  sum.each([&](float value, Slot at) {
    if (at.half == 1) return;
    value += sum.values[at.index + 2];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    if (lane_row() == 0 && at.column < columns - lane_column()) {
      (to + lane_column())[at.column] = value;
    }
  });
}

FLASH_DEVICE void store_sum(Scores& sum, const GradientJob& job, const Patch& patch, int warp,
                            int first_key) {
  const ScoreTensor& parts = job.parts;
  const int keys = job.args.problem.keys.rows, columns = keys - first_key;
  const int64_t corner =
      patch.batch * parts.batch_stride + patch.head * parts.head_stride + first_key;
  if (parts.query_stride == 0) {
    const int64_t part = (patch.part * kPatchWarps + warp) * job.part_size;
    store_column_sums(sum, static_cast<float*>(parts.data) + part + corner, columns);
    return;
  }
  const int first_row = patch.first_query() + 16 * warp + lane_row();
  const bool in_chunks =
      keys % 8 == 0 && reinterpret_cast<uintptr_t>(parts.data) % kChunkBytes == 0;
  with_elements(parts, [&](auto* elements) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half;
      auto* const to = elements + patch.part * job.part_size + corner + int64_t{row} * keys;
      const int stored = row < job.args.problem.queries.rows ? columns : 0;
      if (in_chunks) {
        store_row(sum, half, to, stored);
      } else {
        store_unaligned_row(sum, half, to, stored);
      }
    }
  });
}

}  // namespace flash::cuda::bias
