// The queries' LSE and delta in a pass over keys, where they belong to a block's columns.
//
// Every warp would have to load them all, and wait for them behind the GEMMs' own reads. So
// where nothing comes between a GEMM and the subtraction, they are folded into the GEMM, as
// one more step of its depth: a constant on the left, the statistic on the right.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/common/step.cuh"
#include "cuda/ptx/progress.cuh"
#include "cuda/sm90/gemm.cuh"

namespace flash::sm90 {

// A right operand with one fp32 value for each column, as three bf16 terms that add up to it.
template <int kColumns>
class alignas(128) Subtrahend {
 public:
  FLASH_DEVICE void set(int column, float value) {
    const auto leading_term = [](float x) { return __float_as_uint(x) & 0xFFFF0000; };
    const uint32_t high = leading_term(value);
    const float rest = value - __uint_as_float(high);
    const uint32_t middle = leading_term(rest), low = leading_term(rest - __uint_as_float(middle));
    terms_[column] = {high, middle, low, 0};
  }

  // Without swizzle, a column's depth of 16 is two runs of 16 bytes. Here they are the same run.
  FLASH_DEVICE uint64_t descriptor() const {
    constexpr uint64_t kEightColumns = uint64_t{128 / 16} << 32;
    return kEightColumns | ptx::shared_address(terms_) / 16;
  }

 private:
  uint4 terms_[kColumns];
};

// Adds the subtraction to the wgmma group that computes `minuend`.
template <int kColumns>
FLASH_DEVICE void subtract(Fragment<kColumns>& minuend, const Subtrahend<kColumns>& subtrahend,
                           const PackedFragment<16>& minus_halves) {
  ptx::Wgmma<BFloat16, kColumns>::template add_from_registers<false>(
      minuend.values, minus_halves.words, subtrahend.descriptor(), true);
}

// The left operand for subtract(), which meets every term twice.
FLASH_DEVICE PackedFragment<16> minus_halves() {
  const uint32_t pair = pack_pair<BFloat16>(-0.5f, -0.5f);
  PackedFragment<16> halves{{pair, pair, pair, pair}};
  ptx::pin(halves.words);
  return halves;
}

template <class Config>
struct ColumnStatistics {
  static constexpr bool kFolded = Config::kFoldsLse;
  using Values = ColumnValues<float, Config::kColumns>;

  // The offset is the LSE in units of scores if folded, and otherwise its exponent_offset().
  std::conditional_t<kFolded, Subtrahend<Config::kColumns>, Values> offset;
  std::conditional_t<Config::kFoldsDelta, Subtrahend<Config::kColumns>, Values> delta;

  // In an extreme step, a folded offset is 0, and any other gives its place to the LSE.
  Optional<kFolded, Values> lse_beside_offset;
  Values residue;  // only in an extreme step
  FLASH_DEVICE const Values& lse() const {
    if constexpr (kFolded) {
      return lse_beside_offset;
    } else {
      return offset;
    }
  }

  // By one warp. Returns whether the step is extreme.
  FLASH_DEVICE bool load(const BackwardParams& params, const Tile& tile, Step step) {
    constexpr int kShare = Config::kColumns / 32;
    const int64_t first =
        params.problem.statistic_index(tile.batch, step.head, tile.column_start + step.column);
    const int columns = tile.column_length - step.column;
    float lses[kShare], deltas[kShare];
#pragma unroll 1
    for (;; ptx::yield_to_earlier_kernel()) {
      const float* const from = ptx::opaque(params.delta + first) + lane();
      bool must_wait = false;
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const bool exists = 32 * i + lane() < columns;
        lses[i] = exists ? (params.lse + first + lane())[32 * i] : 0.f;
        deltas[i] = exists ? ptx::load_latest(from + 32 * i) : 0.f;
      }
#pragma unroll
      for (float value : deltas) must_wait |= is_pending(value);
      if (!__any_sync(kAllLanes, must_wait) || !params.overlap.awaits_delta) break;
    }
    const float factor = kFolded ? ptx::reciprocal(params.problem.scale) : exponent_offset(1.f);
    bool extreme = false;  // also if NaN, or if a tiny scale makes the offset overflow
#pragma unroll
    for (float value : lses) extreme |= is_extreme(value) || !(fabsf(value * factor) < 0x1p120f);
    extreme = __any_sync(kAllLanes, extreme);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int column = 32 * i + lane();
      offset.set(column, !extreme ? lses[i] * factor : kFolded ? 0.f : lses[i]);
      delta.set(column, deltas[i]);
      if constexpr (kFolded) {
        if (extreme) lse_beside_offset.set(column, lses[i]);
      }
    }
    // Apart and rolled up, or its branches would hold back the loads above.
#pragma unroll 1
    for (int column = lane(); extreme && column < Config::kColumns; column += 32) {
      residue.set(column, column < columns ? params.residues[first + column] : 0.f);
    }
    if constexpr (Config::kFoldsDelta) ptx::publish_to_async_proxy();
    return extreme;
  }
};

}  // namespace flash::sm90
