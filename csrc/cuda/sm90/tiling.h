// The one place where tile sizes are chosen. Kernels and host code both read it.
#pragma once

#include "cuda/host/kernel.h"

namespace flash::sm90 {

using namespace cuda;

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kSwizzleBytes = 128;  // a row of one panel of a SharedTile

struct Tiling {
  int block_columns;
  int stages = 2;                 // buffers for each streamed tensor
  int value_stages = 0;           // if a backward pass has fewer for dO or V
  int resident_stages = 1;        // 2 lets the next tile's rows load a whole tile ahead
  int consumers = 2;              // warpgroups
  bool staged_bias = false;       // whether there is room to bring a bias in by TMA
  bool staged_output = false;     // whether there is room to send the output by TMA
  bool skips_idle_warps = false;  // whether a warp that sees none of a block skips its softmax
  bool speculates = false;        // whether the softmax bets on its pivots; see OnlineSoftmax
  int early_exponentials = 0;     // of a lane, that a fast step has registers to take under PV
  bool paired = false;  // whether two consumers hold the same keys, one for dK and one for dV
  // Whether a backward pass moves its tensors in quarters, and paired consumers halve one gradient.
  // `value_stages` then counts the buffers of the tensor that is not summed.
  bool quartered = false;
  bool folds_statistics = false;   // whether the GEMMs subtract the LSE and delta
  bool stages_under_sums = false;  // whether a single pass stages dQ under dK, rather than under S
  int lent_registers = 0;       // by each of two consumers, to a producer that copies rows itself
  int value_slice = 0;          // with FP8 weights, the channels of one GEMM of P and V
  bool weaves_values = false;   // whether those GEMMs may run between the exponentials
  int converter_registers = 0;  // of a fourth warpgroup, if one widens or transposes e4m3

  constexpr int tile_rows() const { return (paired ? 1 : consumers) * kWarpgroupRows; }
  constexpr int threads() const { return (consumers + 1 + (converter_registers > 0)) * 128; }
  // Of 16 bytes, that a lane of the fourth warpgroup has registers to keep in flight.
  constexpr int converter_loads() const { return converter_registers >= 40 ? 4 : 2; }
  // In a single-pass backward, the width of each consumer's 64 rows of a block's dQ. A piece cannot
  // straddle two panels, so the last may be padded.
  constexpr int dq_piece_channels(int head_dim) const {
    return round_up(block_columns * head_dim / tile_rows(), 32);
  }
  // Together, what the launch grants: 168 or 128 for each thread.
  constexpr int producer_registers() const { return consumers == 3 ? 32 : 24 + 2 * lent_registers; }
  constexpr int consumer_registers() const {
    if (converter_registers) return (4 * 128 - producer_registers() - converter_registers) / 2;
    return consumers == 3 ? 160 : 240 - lent_registers;
  }
};

// Speculation pays for as long as the softmax, not the GEMMs, sets the pace.
constexpr Tiling forward_tiling(int head_dim, int value_dim, bool general) {
  if (general) {
    if (head_dim <= 64) {
      return {.block_columns = 128, .stages = 3, .staged_bias = true, .speculates = true};
    }
    return {.block_columns = head_dim <= 128 ? 128 : 64, .staged_bias = true};
  }
  if (head_dim <= 64) {
    return {.block_columns = 128,
            .stages = 4,
            .resident_stages = 2,
            .consumers = 3,
            .staged_output = true,
            .skips_idle_warps = true,
            .speculates = true};
  }
  if (head_dim <= 128) {
    return {.block_columns = 128,
            .staged_output = true,
            .speculates = true,
            .early_exponentials = head_dim <= 80 ? 0 : 28};
  }
  if (value_dim <= 128) return {.block_columns = 128};
  return {.block_columns = head_dim <= 192 ? 112 : 80};
}

// The forward's blocks. The room that it stages a bias or the output in goes to more stages, since
// these tiles often wait for memory.
constexpr Tiling split_tiling(int head_dim, int value_dim, bool general) {
  Tiling tiling = forward_tiling(head_dim, value_dim, general);
  tiling.staged_bias = tiling.staged_output = false;
  tiling.skips_idle_warps = true;
  tiling.lent_registers = value_dim <= 128 ? 16 : 8;
  tiling.stages = head_dim <= 64 ? 5 : head_dim <= 128 && !general ? 3 : 2;
  return tiling;
}

// For q, k and v in e4m3. A block of V is square panels, which are transposed where they lie.
constexpr Tiling fp8_tiling(Pass pass, int head_dim) {
  const bool splits = pass == Pass::kSplitForward, wide = head_dim > 128;
  return {.block_columns = kSwizzleBytes,
          .stages = wide ? 3 : 4 + splits,
          .resident_stages = wide ? 1 : 2,
          .staged_output = !splits && !wide,
          .speculates = !(splits && wide),
          .lent_registers = splits ? 8 : 0,
          .value_slice = 64,
          .weaves_values = head_dim == 128 && !splits,
          .converter_registers = splits || wide ? 24 : 40};
}

// For 16-bit queries over an e4m3 cache, whose wideners take registers from the consumers.
constexpr Tiling widening_tiling(int head_dim) {
  Tiling tiling = split_tiling(head_dim, head_dim, false);
  tiling.consumers = 2;
  tiling.early_exponentials = 0;
  if (head_dim > 128) tiling.block_columns = 64;
  tiling.converter_registers = head_dim > 128 ? 24 : 40;
  return tiling;
}

constexpr Tiling backward_tiling(Pass pass, int head_dim, int value_dim, bool general) {
  if (head_dim > 256) {
    return {.block_columns = 64,
            .stages = 3,
            .value_stages = pass == Pass::kValueGradient ? 6 : 3,
            .paired = true,
            .quartered = true};
  }
  const bool roomy = head_dim <= 64;
  if (pass == Pass::kAllGradients) {
    if (general) {
      return {.block_columns = 64,
              .stages = roomy ? 3 : 2,
              .resident_stages = roomy ? 2 : 1,
              .staged_bias = true};
    }
    // The consumers are half a step apart, and so hold a block for longer. dO is needed last.
    return {.block_columns = roomy ? 128 : 64,
            .stages = 3,
            .value_stages = 2,
            .folds_statistics = true,
            .stages_under_sums = !roomy};
  }
  const bool folds = pass == Pass::kKeyValueGradients && !general;
  if (head_dim <= 128) {
    // S and dP each take half a block's columns in registers, beside the accumulators.
    const bool wide = !general && (roomy || pass == Pass::kQueryGradient);
    const int stages = wide && !roomy ? 2 : 3;
    return {.block_columns = wide ? 128 : 64,
            .stages = stages,
            .value_stages = folds && !roomy ? 2 : stages,
            .resident_stages = roomy ? 2 : 1,
            .staged_bias = general,
            .staged_output = !general,
            .folds_statistics = folds};
  }
  if (pass == Pass::kKeyValueGradients) {
    if (value_dim <= 128) return {.block_columns = 32, .stages = 3, .folds_statistics = folds};
    return {.block_columns = head_dim <= 192 && !general ? 96 : 64,
            .staged_bias = general,
            .paired = true,
            .folds_statistics = folds};
  }
  return {.block_columns = head_dim <= 192 ? 64 : 48};
}

// One consumer has a tile's scores, and two its output.
inline constexpr Tiling kWideTiling{
    .block_columns = 64, .stages = 3, .consumers = 3, .paired = true};

constexpr Tiling tiling_for(Pass pass, int head_dim, int value_dim, bool general) {
  if (pass == Pass::kForward) return forward_tiling(head_dim, value_dim, general);
  if (pass == Pass::kSplitForward) return split_tiling(head_dim, value_dim, general);
  return backward_tiling(pass, head_dim, value_dim, general);
}

}  // namespace flash::sm90
