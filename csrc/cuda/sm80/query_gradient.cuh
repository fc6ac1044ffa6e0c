// dQ in a pass over keys: every step adds dS K, summed over the tile's keys, into fp32 sums.
//
// The GEMM is taken transposed. That puts eight channels of every second query in the same
// register of a warp, which QuerySums::Layout::kOctets makes one cache line.
#pragma once

#include "cuda/common/gradient_outputs.h"
#include "cuda/sm80/config.cuh"
#include "cuda/sm80/gemm.cuh"

namespace flash::sm80 {

// A warp's part. A step's dQ is cut into pieces one panel wide, which the warps take in rounds.
template <class Config>
class QueryGradient {
  using Element = typename Config::Operand;
  static constexpr int kPanels = Config::kDim / kQueryPanelChannels;
  static constexpr bool kWidePiecesAreEven =
      Config::kColumns >= 32 && kPanels * Config::kColumns / 32 % Config::kWarps == 0;
  static constexpr int kQueries = kWidePiecesAreEven ? 32 : 16;
  static constexpr int kPieces = kPanels * Config::kColumns / kQueries;

 public:
  // Adds all pieces but the last, which is left for add_share(). `score_gradients` is (key, query),
  // and `first_row` the LSE's index of the step's first query, which `queries` count from.
  FLASH_DEVICE QueryGradient(
      const Problem& problem, const QuerySums& sums, int64_t first_row, int queries,
      const SharedTile<Element, Config::kRows, Config::kDim>& keys,
      const SharedTile<Element, Config::kRows, Config::kColumns>& score_gradients) {
#pragma unroll
    for (int first_piece = 0; first_piece < kPieces; first_piece += Config::kWarps) {
      const QueryGradient earlier = *this;
      const unsigned piece = first_piece + ptx::opaque(warp_index());
      const int panel = piece % kPanels, first_query = piece / kPanels * kQueries;
      const int query = first_query + lane_column();
      queries_left_ = 0;
      if (kPieces % Config::kWarps && piece >= kPieces) {
        if (first_piece > 0) earlier.add_share(0, 1);
        return;
      }
      if (panel < sums.panels) queries_left_ = queries - query;
      for (int odd = 0; odd < 2; ++odd) {
        to_[odd] = sums.in_octets(problem, panel, first_row + query + odd) + lane_row();
      }
      clear(transposed_);
      multiply_add<Element, Config::kRows>(
          transposed_, left_operand<Over::kRows>(keys, panel * kQueryPanelChannels),
          right_operand<Over::kRows>(score_gradients, first_query), [&](int share, int shares) {
            if (first_piece > 0) earlier.add_share(share, shares);
          });
    }
  }

  // A burst of additions would hold up the loads behind it, so they can be spread over a GEMM.
  FLASH_DEVICE void add_share(int share, int shares) const {
    constexpr int kLaneQueries = kQueries / 4;
#pragma unroll
    for (int i = 0; i < kLaneQueries; ++i) {
      const int octet = i / 2, odd = i % 2;
      if (i * shares / kLaneQueries != share || 8 * octet + odd >= queries_left_) continue;
#pragma unroll
      for (int group = 0; group < kQueryPanelChannels / 8; ++group) {
        atomicAdd(to_[odd] + octet * 8 * kQueryPanelChannels + group * QuerySums::kOctetGroupStride,
                  transposed_[group / 2].values[4 * octet + group % 2 * 2 + odd]);
      }
    }
  }

 private:
  Fragment<kQueries> transposed_[kQueryPanelChannels / 16];
  float* to_[2] = {};     // for this lane's first two queries
  int queries_left_ = 0;  // from this lane's first on
};

}  // namespace flash::sm80
