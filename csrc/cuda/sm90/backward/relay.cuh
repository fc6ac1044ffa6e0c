// Takes fragments from one warp to another, one at a time. The other may answer in the same buffer.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace flash::sm90 {

template <int kColumns>
class alignas(16) Relay {
 public:
  FLASH_DEVICE void init() { pipeline_.init(1, 1); }

  FLASH_DEVICE void send(const Fragment<kColumns>& fragment, PipelineState<1>& at) {
    pipeline_.await_empty(at);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float* const quad = fragment.values + 4 * i;
      quads_[i][lane()] = {quad[0], quad[1], quad[2], quad[3]};
    }
    arrive_as_warp(pipeline_.full(at));
    at.advance();
  }

  FLASH_DEVICE Fragment<kColumns> receive(PipelineState<1>& at) {
    Fragment<kColumns> fragment;
    pipeline_.await_full(at);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 quad = quads_[i][lane()];
      float* const to = fragment.values + 4 * i;
      to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
    }
    pipeline_.release(at);
    at.advance();
    return fragment;
  }

  // The sender's side of an exchange: send() or ask(), and then await_answer().
  FLASH_DEVICE void ask(PipelineState<1>& at) {
    arrive_as_warp(pipeline_.full(at));
    at.advance();
  }

  FLASH_DEVICE PackedFragment<kColumns> await_answer(PipelineState<1> at) {
    PackedFragment<kColumns> packed;
    pipeline_.await_empty(at);
#pragma unroll
    for (int i = 0; i < kQuads / 2; ++i) {
      const float4 quad = quads_[i][lane()];
      uint32_t* const to = packed.words + 4 * i;
      to[0] = __float_as_uint(quad.x), to[1] = __float_as_uint(quad.y);
      to[2] = __float_as_uint(quad.z), to[3] = __float_as_uint(quad.w);
    }
    return packed;
  }

  // The other side: await_question(), multiply() if it came with a fragment, and answer().
  FLASH_DEVICE void await_question(PipelineState<1> at) { pipeline_.await_full(at); }

  FLASH_DEVICE void multiply(Fragment<kColumns>& product) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 quad = quads_[i][lane()];
      float* const to = product.values + 4 * i;
      to[0] *= quad.x, to[1] *= quad.y, to[2] *= quad.z, to[3] *= quad.w;
    }
  }

  // A lane overwrites only what it alone has read.
  FLASH_DEVICE void answer(const PackedFragment<kColumns>& packed, PipelineState<1>& at) {
#pragma unroll
    for (int i = 0; i < kQuads / 2; ++i) {
      const uint32_t* const quad = packed.words + 4 * i;
      quads_[i][lane()] = {__uint_as_float(quad[0]), __uint_as_float(quad[1]),
                           __uint_as_float(quad[2]), __uint_as_float(quad[3])};
    }
    pipeline_.release(at);
    at.advance();
  }

 private:
  static constexpr int kQuads = Fragment<kColumns>::kSize / 4;
  float4 quads_[kQuads][32];
  Pipeline<1> pipeline_;
};

}  // namespace flash::sm90
