// dQ in the single-pass backward: each workgroup adds its keys' part into fp32 sums, which one
// small kernel has cleared and another will round.
#pragma once

#include "hip/statistics.h"

namespace flash::hip {

// dQ sums over keys, which lie across lanes and waves. So the waves leave dS in LDS as a tile with
// keys for channels, and each then multiplies all of it by its own share of K's channels.
template <class C>
class QuerySums {
  using Product = Shape<C::kType, C::kResidentRows, C::kDim / (kWaves * kBlock), C::kStreamedRows>;
  static_assert(!C::kLifts, "a unit for each key does not factor out of a sum over keys");

 public:
  using Tile = SharedTile<Product>;

  FLASH_DEVICE QuerySums(const GlobalRows& k, int first_key)
      : channels_([&](int block) {
          return Column{k.from(first_key, k.count), first_channel() + block * kBlock};
        }) {}

  static FLASH_DEVICE void share(const Scores<C>& gradients, Tile& tile) {
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      const int key = thread_index() / kLanes * C::kWaveRows + block * kBlock + lane_in_group();
      FLASH_UNROLL
      for (int first_slot = 0; first_slot < gradients.kSlots; first_slot += 8) {
        const Fragment bits = narrow_quickly<C::kType>(gradients.eight(block, first_slot));
        FLASH_UNROLL
        for (int i = 0; i < 8; ++i)
          tile.write(gradients.streamed_row(first_slot + i), key, bits[i]);
      }
    }
  }

  // `sums` are those of the tile's first query, and `count` queries exist from there on. The
  // others add zeros to whatever follows, which spares each addition a branch.
  FLASH_DEVICE void add(const Tile& tile, float* sums, int count) const {
    Scores<Product> parts = dot_rows(tile, channels_);
    if (__builtin_expect(count < C::kStreamedRows, false)) {
      parts.for_each([&](int block, int slot) {
        if (parts.streamed_row(slot) >= count) parts.values[block][slot] = 0.f;
      });
    }
    float* own = sums + parts.streamed_row(0) * C::kDim + first_channel();
    parts.for_each([&](int block, int slot) {
      dialect::atomic_add(own + parts.streamed_row(slot, 0) * C::kDim + block * kBlock,
                          parts.values[block][slot]);
    });
  }

 private:
  // One channel of K, read as a row.
  struct Column {
    GlobalRows k;
    int channel;

    FLASH_DEVICE Fragment load(int first_key) const {
      Fragment values = {};
      FLASH_UNROLL
      for (int i = 0; i < 8; ++i) {
        const GlobalRow row = k[first_key + i];
        if (channel < row.channels) values[i] = row.data[channel];
      }
      return values;
    }
  };

  static FLASH_DEVICE int first_channel() {
    return thread_index() / kLanes * Product::kWaveRows + lane_in_group();
  }

  ResidentRows<Product> channels_;
};

// The kernels before and after the single pass. Lanes walk a query's sums as dot_rows() does a row.
template <DType kType, bool kBefore>
struct AroundSinglePass {
  using C = Config<Pass::kQueryGradient, kType, kWidestSinglePass, false>;
  using Params = Launch<BackwardArgs>;
  struct Shared {};
  static constexpr int kWavesPerSimd = 1;

  static FLASH_DEVICE void run(const Params& params, Shared&) {
    const BackwardArgs& args = params.args;
    const Problem& problem = args.problem;
    const Assignment<C> work(problem, params.scratch, params.grid);
    if (work.idle()) return;

    const int width = params.scratch.sum_width;
    for (int block = 0; block < C::kBlocks; ++block) {
      if constexpr (kBefore) write_delta(params, work, block);
      float* row = params.scratch.query_sums +
                   work.statistic_index(problem, work.head, work.token(block)) * width;
      for (int channel = lane_group() * 8; channel < width; channel += kDepth) {
        Float8* sums = reinterpret_cast<Float8*>(row + channel);
        if constexpr (kBefore) {
          if (work.is_used(block)) *sums = Float8{};
        } else {
          const Float8 dq = work.is_used(block) ? *sums * problem.scale : Float8(work.filler(0.f));
          work.target(args.dq, problem.head_dim, block).store(channel, narrow<C::kType>(dq));
        }
      }
    }
  }
};

template <DType kType>
using BeginBackward = AroundSinglePass<kType, /*kBefore=*/true>;
template <DType kType>
using FinishBackward = AroundSinglePass<kType, /*kBefore=*/false>;

}  // namespace flash::hip
