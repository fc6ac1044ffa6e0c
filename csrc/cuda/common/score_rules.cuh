// What happens to a fragment of scores, whatever its rows stand for. Every kernel uses these.
#pragma once

#include "core/scaling.h"
#include "cuda/common/fragment.cuh"
#include "cuda/ptx/math.cuh"

namespace flash::cuda {

// Good to 11 bits, in one instruction.
struct FastTanh {
  static FLASH_DEVICE float of(float x) { return ptx::tanh(x); }
};

// For kernels that wait for memory anyway.
struct PreciseTanh {
  static FLASH_DEVICE float of(float x) { return tanhf(x); }
};

// All of the softcap but its last factor, which is the logit_factor().
template <class Tanh, int kColumns>
FLASH_DEVICE void take_tanh(Fragment<kColumns>& scores, const Problem& problem) {
  const float inner = problem.scale * ptx::reciprocal(problem.softcap);
  scores.each([&](float& score, Slot) { score = Tanh::of(score * inner); });
}

FLASH_DEVICE float cap_derivative(float tanh) { return fmaf(-tanh, tanh, 1.f); }

FLASH_DEVICE bool has_leading_options(const Problem& problem) {
  return problem.softcap > 0.f || problem.alibi_slopes || !(problem.scale > 0.f);
}

// The softcap and then ALiBi. Returns the factor that is still to be applied.
// `on_tanh(slot, t)` lets the backward apply the cap's derivative. `add_alibi(per_logit)` is to
// multiply its slopes by that.
template <class Tanh, int kColumns, class OnTanh, class AddAlibi>
FLASH_DEVICE float apply_leading_options(Fragment<kColumns>& scores, const Problem& problem,
                                         OnTanh on_tanh, AddAlibi add_alibi) {
  if (!has_leading_options(problem)) return problem.scale;
  if (problem.softcap > 0.f) {
    take_tanh<Tanh>(scores, problem);
    scores.each([&](float t, Slot at) { on_tanh(at, t); });
  }
  float factor = logit_factor(problem);
  if (scales_first(problem)) {
    scores.scale_rows({factor, factor});
    factor = 1.f;
  }
  if (problem.alibi_slopes) add_alibi(ptx::reciprocal(factor));
  return factor;
}

// slope(slot) and distance(slot) are those of core/alibi.h.
template <int kColumns, class Slope, class Distance>
FLASH_DEVICE void subtract_alibi(Fragment<kColumns>& logits, Slope slope, Distance distance) {
  logits.each([&](float& logit, Slot at) { logit = fmaf(-slope(at), fabsf(distance(at)), logit); });
}

// An element of a bias, in two steps so that the load can be started early.
FLASH_DEVICE uint32_t load_bias_bits(const ScoreTensor& bias, int64_t index) {
  if (bias.dtype == DType::kBool) return static_cast<const uint8_t*>(bias.data)[index];
  if (bias.dtype == DType::kFloat32) return static_cast<const uint32_t*>(bias.data)[index];
  return static_cast<const uint16_t*>(bias.data)[index];
}

FLASH_DEVICE float bias_from_bits(DType dtype, uint32_t bits) {
  if (dtype == DType::kBool) return bits ? 0.f : -CUDART_INF_F;
  if (dtype == DType::kFloat32) return __uint_as_float(bits);
  return (dtype == DType::kFloat16 ? unpack_pair<Half>(bits) : unpack_pair<BFloat16>(bits)).x;
}

// A bit for each of a lane's elements in its two rows. Testing them costs less than comparing.
template <int kColumns>
class LaneMask {
 public:
  using Bits = uint32_t;
  static_assert(kColumns <= 128);

  Bits bits[2];
  Bits spoilt = 0;  // by a Mask's bad code, in all the warp's rows

  FLASH_DEVICE explicit LaneMask(int lanes_first_column) : column_(lanes_first_column) {}

  FLASH_DEVICE void show(int half, Interval columns) { bits[half] = bits_within(columns); }

  FLASH_DEVICE Bits bits_within(Interval columns) const {
    return bits_before(columns.end) & ~bits_before(columns.begin);
  }

  static FLASH_DEVICE bool has(Bits bits, Slot at) { return bits >> bit_of(at.column) & 1; }

  // Only if the call has a tree. `queries` are the lane's two.
  FLASH_DEVICE void hide_by_tree(const Problem& problem, int sequence, const int (&queries)[2],
                                 int key_length) {
    const int first = first_draft(problem, key_length);
    const int end = lesser(bit_of(greater(key_length - column_, 0)), kColumns / 4);
#pragma unroll 2
    for (int bit = bit_of(greater(first - column_, 0)); bit < end; ++bit) {
      const int draft = column_ + bit / 2 * 8 + bit % 2 - first;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        bits[half] &= ~(Bits{!tree_keeps(problem, sequence, queries[half], draft)} << bit);
      }
    }
  }

  FLASH_DEVICE void spoil(Fragment<kColumns>& scores) const {
    if (!__any_sync(kAllLanes, spoilt)) return;
    scores.each([&](float& score, Slot at) {
      if (has(spoilt, at)) score = CUDART_NAN_F;
    });
  }

  // Sets what is not shown to -inf.
  FLASH_DEVICE void apply(Fragment<kColumns>& scores) const {
    scores.each([&](float& score, Slot at) {
      if (!has(bits[at.half], at)) score = -CUDART_INF_F;
    });
  }

 private:
  static FLASH_DEVICE int bit_of(int column) { return column / 8 * 2 + lesser(column % 8, 2); }

  FLASH_DEVICE Bits bits_before(int column) const {
    const int count = bit_of(greater(column - column_, 0));
    return count >= 32 ? ~Bits{0} : (Bits{1} << count) - 1;
  }

  int column_;
};

}  // namespace flash::cuda
