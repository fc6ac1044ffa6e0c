// What a call needs of a kernel beyond unmasked, dense attention. flash_attn/_core/features.py
// defines each.
#pragma once

#include <initializer_list>

#include "core/problem.h"

namespace flash {

enum class Feature {
  kCausal,
  kWindow,
  kTopLeft,
  kOffsets,
  kNonpositiveScale,
  kDeterministic,
  kPackedQueries,
  kPackedKeys,
  kSequsedQ,
  kSequsedK,
  kSoftcap,
  kAlibiSlopes,
  kBias,
  kSegmentIds,
  kLearnableSink,
  kDropout,
  kBlockTable,
  kCacheBatchIdx,
  kCacheLeftpad,
  kNumSplits,
  kTreeMask,
  kAttentionChunk,
  kMask,
  kQv,
  kIndices,
  kDescale,
  kCount
};

inline constexpr const char* kFeatureNames[] = {"causal",
                                                "window",
                                                "top_left",
                                                "offsets",
                                                "nonpositive_scale",
                                                "deterministic",
                                                "packed_queries",
                                                "packed_keys",
                                                "seqused_q",
                                                "seqused_k",
                                                "softcap",
                                                "alibi_slopes",
                                                "bias",
                                                "segment_ids",
                                                "learnable_sink",
                                                "dropout",
                                                "block_table",
                                                "cache_batch_idx",
                                                "cache_leftpad",
                                                "num_splits",
                                                "tree_mask",
                                                "attention_chunk",
                                                "mask",
                                                "qv",
                                                "indices",
                                                "descale"};
static_assert(sizeof(kFeatureNames) / sizeof(kFeatureNames[0]) == int(Feature::kCount));

class Features {
 public:
  constexpr Features(std::initializer_list<Feature> features = {}) {
    for (Feature feature : features) add(feature);
  }

  constexpr void add(Feature feature, bool wanted = true) {
    bits_ |= uint64_t{wanted} << int(feature);
  }

  constexpr bool has(Feature feature) const { return bits_ >> int(feature) & 1; }
  constexpr bool has_any(Features others) const { return bits_ & others.bits_; }
  constexpr bool empty() const { return bits_ == 0; }

  constexpr Features without(Features others) const {
    others.bits_ = bits_ & ~others.bits_;
    return others;
  }

  template <class Visit>
  void each_name(Visit visit) const {
    for (int i = 0; i < int(Feature::kCount); ++i) {
      if (has(Feature(i))) visit(kFeatureNames[i]);
    }
  }

 private:
  uint64_t bits_ = 0;
};

// They change a score between the GEMM and the softmax. A kernel that has them all is "general". A
// plain one takes its row maxima before scaling, which needs a positive scale.
inline constexpr Features kScoreOptions = {Feature::kNonpositiveScale, Feature::kSoftcap,
                                           Feature::kAlibiSlopes, Feature::kBias,
                                           Feature::kDropout};
// A kernel may have one of these as its sole score option, and then applies it without asking.
inline constexpr Features kSoleOptions = {Feature::kSoftcap, Feature::kAlibiSlopes};

inline constexpr Features kCacheFeatures = {Feature::kBlockTable, Feature::kCacheBatchIdx,
                                            Feature::kCacheLeftpad, Feature::kNumSplits};

inline Features features_of(const Problem& problem) {
  const Side &queries = problem.queries, &keys = problem.keys;
  const bool has_scores = queries.rows > 0 && keys.rows > 0;
  Features features;
  features.add(Feature::kCausal, problem.upper == 0);
  features.add(Feature::kWindow,
               problem.lower > -kMaxRows || (problem.upper != 0 && problem.upper < kMaxRows));
  features.add(Feature::kTopLeft, !problem.bottom_right);
  features.add(Feature::kOffsets,
               problem.batch_offset || problem.head_offset || queries.offset || keys.offset);
  features.add(Feature::kNonpositiveScale, !(problem.scale > 0));
  features.add(Feature::kDeterministic, problem.deterministic);
  features.add(Feature::kPackedQueries, queries.starts);
  features.add(Feature::kPackedKeys, keys.starts);
  features.add(Feature::kSequsedQ, queries.used);
  features.add(Feature::kSequsedK, keys.used);
  features.add(Feature::kSoftcap, problem.softcap > 0);
  features.add(Feature::kAlibiSlopes, problem.alibi_slopes);
  features.add(Feature::kBias, has_scores && problem.bias.data);
  features.add(Feature::kSegmentIds, has_scores && queries.segment_ids);
  features.add(Feature::kLearnableSink, problem.sink);
  features.add(Feature::kDropout, problem.rng_state);
  features.add(Feature::kTreeMask, problem.tree_mask);
  features.add(Feature::kAttentionChunk, problem.attention_chunk > 0);
  features.add(Feature::kMask, problem.mask.cells);
  features.add(Feature::kQv, problem.has_qv);
  features.add(Feature::kIndices, problem.has_indices);
  features.add(Feature::kDescale, problem.has_descale);
  return features;
}

inline Features features_of(const ForwardArgs& args) {
  Features features = features_of(args.problem);
  features.add(args.cache.table_width == 1 ? Feature::kCacheBatchIdx : Feature::kBlockTable,
               args.cache.has_table());
  features.add(Feature::kCacheLeftpad, args.cache.first_slots);
  features.add(Feature::kNumSplits, args.num_splits > 0);
  return features;
}

}  // namespace flash
