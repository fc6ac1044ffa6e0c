// Results over some of a row's keys: how they combine, and how the last one is written.
#pragma once

#include <cmath>

#include "cuda/common/softmax.cuh"

namespace flash::cuda {

// Four channels of one row. A sum of NaN, which marks a bad index, survives every step.
struct Partial {
  RowSums sums = {-INFINITY, 0.f};
  float4 output = {};
};

template <int kCount>
FLASH_DEVICE Partial combine(const Partial (&parts)[kCount]) {
  Partial whole;
  auto& [max, sum] = whole.sums;
#pragma unroll
  for (const Partial& part : parts) max = fmaxf(max, part.sums.max);
#pragma unroll
  for (const Partial& part : parts) {
    const float share = weight_of(part.sums.max, max);
    sum += share * part.sums.sum;
    whole.output.x += share * part.output.x;
    whole.output.y += share * part.output.y;
    whole.output.z += share * part.output.z;
    whole.output.w += share * part.output.w;
  }
  return whole;
}

// (row) and (row, channel) arrays of them.
struct StoredPartials {
  RowSums* sums;
  float* outputs;
  int channels;

  FLASH_DEVICE float4& output(int64_t row, int channel) const {
    return *reinterpret_cast<float4*>(outputs + row * channels + channel);
  }
  FLASH_DEVICE Partial read(int64_t row, int channel) const {
    return {sums[row], output(row, channel)};
  }
};

// Combines read(0) to read(pieces - 1), in an order fixed by `pieces` and `ways`. That many lanes,
// a power of two spread evenly over the warp, divide the pieces and all get the result.
template <int kLoadsInFlight, class Read>
FLASH_DEVICE Partial combine_pieces(int pieces, int ways, Read read) {
  Partial whole;
  for (int first = lane() * ways / 32; first < pieces; first += ways * kLoadsInFlight) {
    Partial parts[kLoadsInFlight + 1] = {whole};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // Reading the last piece again, rather than branching, keeps all the loads in flight.
      parts[i + 1] = read(lesser(first + i * ways, pieces - 1));
      if (first + i * ways >= pieces) parts[i + 1].sums.max = -INFINITY;
    }
    whole = combine(parts);
  }
  for (int distance = 16; distance * ways >= 32; distance /= 2) {
    const auto across = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    const auto [sums, output] = whole;
    const Partial other{{across(sums.max), across(sums.sum)},
                        {across(output.x), across(output.y), across(output.z), across(output.w)}};
    whole = combine({whole, other});
  }
  return whole;
}

// One row of the output. `row` counts from the start of the tensor's batch entry.
struct ResultRow {
  int sequence, row, head;
};

template <class Element, bool kUnaligned>
FLASH_DEVICE void store_result(const ForwardArgs& forward, ResultRow at, int channel, float4 output,
                               float lse) {
  Element* out = static_cast<Element*>(forward.out.data) +
                 forward.out.offset(at.sequence, at.row, at.head) + channel;
  if (kUnaligned && forward.alignment < int{sizeof(uint2)}) {
    const float values[] = {output.x, output.y, output.z, output.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < forward.problem.value_dim) out[i] = Element(values[i]);
    }
  } else {
    *reinterpret_cast<uint2*>(out) = {pack_pair<Element>(output.x, output.y),
                                      pack_pair<Element>(output.z, output.w)};
  }
  if (channel == 0 && forward.lse) {
    forward.lse[forward.problem.statistic_index(at.sequence, at.head, at.row)] = lse;
  }
}

// Adds the sink to a result over all of a row's keys, normalises it and stores it.
template <class Element, bool kUnaligned>
FLASH_DEVICE void finish(const ForwardArgs& forward, ResultRow at, int channel, Partial whole) {
  const auto [normaliser, lse] = finish_row(whole.sums, sink_of(forward.problem, at.head));
  const float factor = normaliser * forward.problem.keep_scale;
  const float4 raw = whole.output;
  store_result<Element, kUnaligned>(
      forward, at, channel, {raw.x * factor, raw.y * factor, raw.z * factor, raw.w * factor}, lse);
}

// A row that belongs to no sequence: zeros, or NaN if a bad index may have made it so.
template <class Element, bool kUnaligned>
FLASH_DEVICE void store_padding(const ForwardArgs& forward, ResultRow at, int channel,
                                bool poisoned) {
  const float fill = poisoned ? CUDART_NAN_F : 0.f;
  store_result<Element, kUnaligned>(forward, at, channel, {fill, fill, fill, fill},
                                    fill - CUDART_INF_F);
}

}  // namespace flash::cuda
