// The decode kernel's GEMMs on an e4m3 cache, whose codes are widened in registers.
//
// They multiply in fp16 whatever the queries' type, since widening to that is by far the cheapest.
// ldmatrix takes two codes for one element, which only permutes channels, so nothing is shuffled:
//
//   of 16 channels  a lane with t = lane % 4 has
//   K, and so Q     4t and 4t + 1 in its first word, 4t + 2 and 4t + 3 in its second
//   the output      4t and 4t + 2 from the first GEMM, 4t + 1 and 4t + 3 from the second
#pragma once

#include "cuda/common/float8.cuh"
#include "cuda/common/fragment.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma_sync.cuh"

namespace flash::cuda::decode {

// Weights are multiplied by 2 to this power, so that fp16 keeps those down to 2^-39.
inline constexpr int kWeightExponent = 15;

// weight_of(), times that.
FLASH_DEVICE float lifted_weight_of(float logit, float max) {
  return ptx::exp2(fmaf(logit - (max == -CUDART_INF_F ? 0.f : max), kLog2e, kWeightExponent));
}

// Turns one of the lane's two rows of queries into fp16, and gives what a unit is then worth. bf16
// is scaled by a power of two, which is exact down to 2^-31 of the row's largest element.
template <class Query, int kChannels>
FLASH_DEVICE float convert_to_half(PackedFragment<kChannels>& queries, int half) {
  if constexpr (std::is_same_v<Query, Half>) return 1.f;
  float largest = 0.f;
#pragma unroll
  for (int i = half; i < kChannels / 4; i += 2) {
    const float2 pair = unpack_pair<Query>(queries.words[i]);
    largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }
  constexpr int kBias = 127, kLargestExponent = 14;
  const int biased = greater((__float_as_int(quad_max(largest)) >> 23) - kLargestExponent, 1);
  const float factor = __int_as_float((2 * kBias - biased) << 23);
#pragma unroll
  for (int i = half; i < kChannels / 4; i += 2) {
    const float2 pair = unpack_pair<Query>(queries.words[i]);
    queries.words[i] = pack_pair<Half>(pair.x * factor, pair.y * factor);
  }
  return __int_as_float(biased << 23);
}

// Adds 32 channels to the scores of 16 keys. `codes` are two chunks of eight keys, and of the next.
FLASH_DEVICE void multiply_by_codes(float* scores, const uint32_t* queries,
                                    const uint32_t (&codes)[4]) {
#pragma unroll
  for (int matrix : {0, 2, 1, 3}) {
    const auto [low, high] = widen<Half>(codes[matrix]);
    const uint32_t keys[] = {low, high};
    ptx::mma_m16n8k16<Half>(scores + matrix / 2 * 4, queries + matrix % 2 * 4, keys);
  }
}

// Adds 16 keys to 32 channels of the output. `codes` are a chunk of 16 keys, and then the next.
FLASH_DEVICE void accumulate_codes(float* output, const uint32_t* weights,
                                   const uint32_t (&codes)[4]) {
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    const uint2 first = widen<Half, kEvenThenOdd>(codes[2 * chunk]);
    const uint2 second = widen<Half, kEvenThenOdd>(codes[2 * chunk + 1]);
    const uint32_t even[] = {first.x, second.x}, odd[] = {first.y, second.y};
    ptx::mma_m16n8k16<Half>(output + 8 * chunk, weights, even);
    ptx::mma_m16n8k16<Half>(output + 8 * chunk + 4, weights, odd);
  }
}

}  // namespace flash::cuda::decode
