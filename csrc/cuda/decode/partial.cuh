// Results over some of a row's keys: how they combine, and how the last one is written.
#pragma once

#include <cmath>

#include "cuda/decode/plan.h"
#include "cuda/fragment.cuh"
#include "cuda/ptx/math.cuh"

namespace flash::cuda::decode {

// exp(logit - max), and 0 in a row that has met no key yet.
FLASH_DEVICE float weight_of(float logit, float max) {
  return ptx::exp2((logit - (max == -INFINITY ? 0.f : max)) * kLog2e);
}

// Four channels of one row. The maximum is kept apart from the sum, since an LSE would round the
// sum away at large logits. A sum of NaN, which marks a bad index, survives every step.
struct Partial {
  RowStatistics statistics = {-INFINITY, 0.f};
  float4 output = {};

  FLASH_DEVICE void absorb(const Partial& other) {
    const float max = fmaxf(statistics.max, other.statistics.max);
    const float own_share = weight_of(statistics.max, max);
    const float other_share = weight_of(other.statistics.max, max);
    const auto mix = [&](float own, float others) {
      return fmaf(own, own_share, others * other_share);
    };
    statistics = {max, mix(statistics.sum, other.statistics.sum)};
    output = {mix(output.x, other.output.x), mix(output.y, other.output.y),
              mix(output.z, other.output.z), mix(output.w, other.output.w)};
  }
};

// A row of a tile. The token counts from the start of its sequence.
struct QueryRow {
  int token, head;

  static FLASH_DEVICE QueryRow of(const Problem& problem, const QueryTile& tile, int kv_head,
                                  int row) {
    const int group = problem.group();
    const int token = (tile.first_row + row) / group;
    return {token, (kv_head - token) * group + tile.first_row + row};
  }
};

// `row` counts from the start of the tensor's batch entry.
template <class Element>
FLASH_DEVICE void store_result(const ForwardArgs& forward, int sequence, int row, int head,
                               int channel, float4 output, float lse) {
  Element* out = static_cast<Element*>(forward.out.data) + forward.out.offset(sequence, row, head);
  *reinterpret_cast<uint2*>(out + channel) = {pack_pair<Element>(output.x, output.y),
                                              pack_pair<Element>(output.z, output.w)};
  if (channel == 0) forward.lse[forward.problem.statistic_index(sequence, head, row)] = lse;
}

// Adds the sink to a result over all of a row's keys, normalises it and stores it.
template <class Element>
FLASH_DEVICE void finish(const ForwardArgs& forward, const QueryTile& tile, int kv_head, int row,
                         int channel, Partial whole) {
  const auto [token, head] = QueryRow::of(forward.problem, tile, kv_head, row);
  if (const float* sink = forward.problem.sink) {
    whole.absorb({.statistics = {sink[head], 1.f}});
  }
  const auto [max, sum] = whole.statistics;
  const float factor = sum == 0.f ? 0.f : ptx::reciprocal(sum);
  const float4 raw = whole.output;
  store_result<Element>(forward, tile.sequence, tile.query_start + token, head, channel,
                        {raw.x * factor, raw.y * factor, raw.z * factor, raw.w * factor},
                        fmaf(ptx::log2(sum), kLn2, max));
}

}  // namespace flash::cuda::decode
