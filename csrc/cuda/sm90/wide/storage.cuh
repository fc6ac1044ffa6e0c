// The wide forward's shared memory, which is all that a thread block may have.
//
// Everything passes through the same stages in turn. A leg's queries take one, and then its blocks:
//
//   latent  Q, K(0), K(1), K(2), ...                      V(j) is the first channels of K(j)
//   apart   Q, K(0), K(1), V(0), K(2), V(1), ..., V(n-1)  which is the order of the GEMMs
//
// Barriers:
//
//   pipeline  holds                      filled by  released by
//   leg       the next Leg               scheduler  each copier, to ask for another
//   a part's  its channels of Q, K or V  copiers    its last readers: the scorer, or the summers
//   factors   row factors, and P(j)      scorer     both summers, after P(j) V(j)
//
// The rotary channels go with the back part. From an e4m3 cache, K(j + 2) is widened by the summers
// after P(j) V(j), and the scorer waits for `widened` instead.
#pragma once

#include "cuda/common/guessed_lengths.h"
#include "cuda/sm90/split/legs.cuh"
#include "cuda/sm90/wide/pair.cuh"
#include "cuda/sm90/wide/params.h"

namespace flash::sm90 {

// The warpgroups, in order.
enum WideRole { kProducer, kScorer, kLeftSummer, kRightSummer, kWideRoles };
inline constexpr int kCopiers = kProducerWarps - 1;

template <class Config>
inline constexpr bool kIsLatent = Config::kRow.is_latent();

template <class Config, HeadPart kPart>
using PartTile = SharedTile<typename Config::Operand, Config::kColumns, kChannelsOf<kPart>>;

// The lines of 128 bytes that a part has in a row of a tensor, and the panels from each one's place
// in the part's tile to the next.
template <class Element, HeadPart kPart>
inline constexpr int kLinesOf = ceil_div<int>(kChannelsOf<kPart> * sizeof(Element), kSwizzleBytes);
template <class Element>
inline constexpr int kPanelsPerLine = 2 / sizeof(Element);

// A latent kernel is two panels short of three whole stages. Its front part makes do with two: the
// summers take it first, and the scorer last.
template <class Config, HeadPart kPart>
inline constexpr int kStagesOf = Config::kStages - (kIsLatent<Config> && kPart == kFront);

// The summers that read a part. Both read P, which takes the place of a key's rotary channels.
template <class Config, HeadPart kPart>
inline constexpr int kSummersOf = kPart == kMiddle || (kIsLatent<Config> && kPart == kBack) ? 2 : 1;

// A position in all the parts' pipelines.
template <class Config>
class StageState {
 public:
  template <HeadPart kPart>
  FLASH_DEVICE auto of() const {
    if constexpr (kStagesOf<Config, kPart> == Config::kStages) {
      return others_;
    } else {
      return front_;
    }
  }

  FLASH_DEVICE void advance() { front_.advance(), others_.advance(); }

 private:
  PipelineState<kStagesOf<Config, kFront>> front_;
  PipelineState<Config::kStages> others_;
};

// A block's correction, or at the end of a leg the factors of its output and of its carry.
struct alignas(8) RowFactors {
  float of_output, of_carry;
};

// A bit for each of a gathered stage's rows, and room for the last copier's spare ones.
struct alignas(8) RowBits {
  uint8_t bytes[9];

  FLASH_DEVICE uint2 read() const { return *reinterpret_cast<const uint2*>(bytes); }
};

template <class Config>
struct WideStorage {
  static constexpr int kStages = Config::kStages, kFactorStages = 2, kWideningLead = 2;
  static_assert(!Config::kWidens || kIsLatent<Config>);
  static_assert(Config::kValueDim == kFirstChannelOf<kRotary>);
  static_assert(Config::kRows == Config::kColumns, "Q takes a stage");
  static_assert(Config::kColumns == kChannelsOf<kRotary>, "P takes the rotary channels' place");
  using At = StageState<Config>;

  PartTile<Config, kFront> front[kStagesOf<Config, kFront>];
  PartTile<Config, kMiddle> middle[kStages];
  PartTile<Config, kBack> back[kStages];
  // In a latent kernel, a stage's rotary channels and then its P. In the other, the P that goes
  // with each stage of factors.
  PartTile<Config, kRotary> panels[kIsLatent<Config> ? kStages : kFactorStages];
  // The queries that the scorer has no registers for.
  PartTile<Config, kBack> back_queries;
  Optional<kIsLatent<Config>, PartTile<Config, kRotary>> rotary_queries;
  RowFactors factors[kFactorStages][Config::kRows];
  RowBits chosen[kStages];  // with `indices`, the entries that are keys
  // A leg takes at least two stages, which bounds how far the scheduler runs ahead.
  Board<PlannedLeg<Config>, 8> work;
  GuessedLengths lengths;
  int discarded[4 * kWideRoles];

  LegPipeline leg_pipeline;
  Pipeline<kStagesOf<Config, kFront>> front_pipeline;
  Pipeline<kStages> middle_pipeline, back_pipeline;
  Pipeline<kFactorStages> factor_pipeline;
  Meeting meetings[kRotary];  // of a pair's copiers, once both have the buffer
  Optional<Config::kWidens, ptx::Barrier[kRotary][kWideningLead]> widened;

  FLASH_DEVICE void init_barriers() {
    if constexpr (Config::kWidens) {
      for (auto& part : widened) {
        for (ptx::Barrier& barrier : part) barrier.init(4);
      }
    }
    leg_pipeline.init(kCopiers);
    for (Meeting& meeting : meetings) meeting.init();
    front_pipeline.init(kCopiers, 4 * kSummersOf<Config, kFront>);
    middle_pipeline.init(kCopiers, 4 * kSummersOf<Config, kMiddle>);
    back_pipeline.init(kCopiers, 4 * kSummersOf<Config, kBack>);
    factor_pipeline.init(4, 8);
  }

  FLASH_DEVICE void post(const PlannedLeg<Config>& leg) { leg_pipeline.post(leg); }

  template <HeadPart kPart>
  FLASH_DEVICE auto& tile(At at) {
    return one_for<kPart>(front, middle, back, panels)[at.template of<kPart>().stage];
  }
  template <HeadPart kPart>
  FLASH_DEVICE auto& pipeline() {
    return one_for<kPart>(front_pipeline, middle_pipeline, back_pipeline, back_pipeline);
  }
  template <HeadPart kPart>
  FLASH_DEVICE void await(At at) {
    pipeline<kPart>().await_full(at.template of<kPart>());
  }
  // On behalf of so many warpgroups.
  template <HeadPart kPart, int kReaders = 1>
  FLASH_DEVICE void release(At at) {
#pragma unroll
    for (int i = 0; i < kReaders; ++i) pipeline<kPart>().release(at.template of<kPart>());
  }

  FLASH_DEVICE auto& weights(At at, PipelineState<kFactorStages> factors_at) {
    return panels[kIsLatent<Config> ? at.template of<kRotary>().stage : factors_at.stage];
  }

 private:
  template <int kIndex, class First, class... Others>
  static FLASH_DEVICE auto& one_for(First& first, Others&... others) {
    if constexpr (kIndex == 0) {
      return first;
    } else {
      return one_for<kIndex - 1>(others...);
    }
  }
};

// Passes the tensor cores on: from S(j + 1) to the left half of P(j) V(j), and then to the right
// half. So a block's softmax runs under the sums of the one before, and the parts come free one by
// one. A turn has a barrier for each stage of factors, so it is never given twice before it is
// taken.
struct Turn {
  WideRole summer;
  int factor_stage;

  FLASH_DEVICE void take() const { ptx::numbered_barrier_wait(number(), 2 * 128); }
  FLASH_DEVICE void give() const { ptx::numbered_barrier_arrive(number(), 2 * 128); }

 private:
  FLASH_DEVICE int number() const { return 2 * summer + factor_stage; }
};

FLASH_DEVICE void meet_scorer_warps() { ptx::numbered_barrier_wait(1, 128); }
FLASH_DEVICE void meet_copiers() { ptx::numbered_barrier_wait(2, 32 * kCopiers); }

}  // namespace flash::sm90
