// How heads above 256 pass through shared memory.
//
// A block of either tensor would take 64 KiB, and so would a tile. So everything moves in quarters
// of its channels, each with barriers of its own, and a buffer is filled again while the block's
// other quarters are still in use. Of the two streamed tensors, one is summed into the gradient.
// The other only passes through, for S or dP.
//
//   pipeline  holds                                        one consumer releases it after
//   summed    a block's four quarters, each in its place   its sum over that quarter
//   passing   the next few quarters                        the GEMM that reads it
//
// A copier warp fills each, from the steps that are `posted`. The loader keeps the `resident` and
// `score` pipelines of storage.cuh, but the latter holds no tensor.
//
// The last quarter of a resident tensor stays in registers, which makes room for `passing`.
#pragma once

#include "cuda/sm90/backward/storage.cuh"

namespace flash::sm90 {

inline constexpr int kQuarters = 4, kQuarterChannels = 128;

template <class Config>
  requires(Config::kTiling.quartered)
struct BackwardStorage<Config> {
  static_assert(Config::kHeadDim == kQuarters * kQuarterChannels);
  static_assert(Config::kValueDim == Config::kHeadDim && Config::kRows == Config::kColumns);
  static_assert(!Config::kGeneral && Config::kResidentStages == 1);
  using Quarter = SharedTile<typename Config::Operand, Config::kColumns, kQuarterChannels>;
  using ResidentScore = SharedTile<typename Config::Operand, Config::kRows, Config::kHeadDim>;
  using ResidentValue = ResidentScore;  // as L2 is asked for them
  // Tensors count as in PassParams. dV needs neither V nor dP, and is the one sum over dO.
  static constexpr bool kTakesWeightGradients = Config::kPass != Pass::kValueGradient;
  static constexpr int kResidentTensors = 1 + kTakesWeightGradients;
  static constexpr int kResidentBytes = kResidentTensors * (kQuarters - 1) * Quarter::kBytes;
  static constexpr int kSummedTensor = kTakesWeightGradients ? 0 : 1;
  static constexpr bool kHasStatisticsWarp = Config::kKeysResident;
  static constexpr int kCopiers = 2;

  Quarter resident[kResidentTensors][kQuarters - 1];
  Quarter summed[kQuarters];
  Quarter passing[Config::kValueStages];
  Absent output;
  Relay<Config::kColumns> relays[4];
  Optional<Config::kKeysResident, ColumnStatistics<Config>[Config::kStages]> statistics;
  Step steps[Config::kStages];
  WorkBoard work;
  bool is_extreme[Config::kStages];  // in a pass over keys, in place of the steps' flags

  Pipeline<1> resident_pipeline;
  Pipeline<Config::kStages> score_pipeline;
  Pipeline<kQuarters> summed_pipeline;
  Pipeline<Config::kValueStages> passing_pipeline;
  ptx::Barrier posted[Config::kStages];

  FLASH_DEVICE void init_barriers() {
    resident_pipeline.init(1, Config::kConsumerWarps);
    score_pipeline.init(1 + kHasStatisticsWarp, Config::kConsumerWarps + kCopiers);
    summed_pipeline.init(1, 4);
    passing_pipeline.init(1, 4);
    for (auto& barrier : posted) barrier.init(1);
    for (auto& relay : relays) relay.init();
  }
};

// By one thread.
template <class Config>
FLASH_DEVICE void load_resident_quarters(const PassParams& params, BackwardStorage<Config>& shared,
                                         HeadRows rows, ptx::Barrier& landed) {
#pragma unroll
  for (int tensor = 0; tensor < BackwardStorage<Config>::kResidentTensors; ++tensor) {
    ptx::Corner at = rows.corner_in<typename Config::Operand>(params.resident[tensor]);
#pragma unroll
    for (auto& quarter : shared.resident[tensor]) {
      quarter.load(params.resident[tensor].map, at, landed);
      at.x0 += kQuarterChannels;
    }
  }
}

// By the loader, which is a step or two ahead of the copies. These have no slack for DRAM's
// latency, so the tiles that stream a block together each ask L2 for an eighth of it.
template <class Config>
FLASH_DEVICE void prefetch_quarter(const PassParams& params, const Work& work, HeadRows rows) {
  using Quarter = typename BackwardStorage<Config>::Quarter;
  const unsigned turn = work.tile.row / Config::kRows + work.unit;
  const HeadMap& source = params.streamed[turn / kQuarters % 2];
  if (ptx::elect_one()) Quarter::prefetch(source, rows, turn % kQuarters * kQuarterChannels);
}

// The life of a copier warp, which streams one tensor. Each refills a buffer as soon as it is free.
template <class Config, class Quarter, int kStages>
FLASH_DEVICE void copy_quarters(const Problem& problem, const HeadMap& source,
                                BackwardStorage<Config>& shared, Quarter (&buffers)[kStages],
                                Pipeline<kStages>& pipeline) {
  PipelineState<kStages> at;
  const auto await_step = [&](auto step_at) { shared.posted[step_at.stage].wait(step_at.phase); };
  follow_steps<Config>(shared, await_step, [&](auto step_at, Step step, const Tile& tile) {
    const int head = Config::kKeysResident ? step.head : unsigned(step.head) / problem.group();
    ptx::Corner corner =
        streamed_rows(tile, head, step).corner_in<typename Config::Operand>(source);
    shared.score_pipeline.release(step_at);
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter, at.advance()) {
      if constexpr (kStages == kQuarters) at.stage = quarter;  // as it is, but now a constant
      corner.x0 = quarter * kQuarterChannels;
      pipeline.await_empty(at);
      pipeline.fill(at, Quarter::kBytes, [&](ptx::Barrier& landed) {
        buffers[at.stage].load(source.map, corner, landed);
      });
    }
  });
}

// A consumer warp's place in the two pipelines, and the GEMMs that read them. Each has ended when
// its function returns.
template <class Config>
class QuarterGemms {
  using Storage = BackwardStorage<Config>;
  using Element = typename Config::Operand;
  using Quarter = typename Storage::Quarter;
  using Scores = Fragment<Config::kColumns>;

 public:
  // A consumer sums every other quarter, so that they come free in the order of their loads.
  using Sums = Fragment<kQuarterChannels>[kQuarters / 2];
  static FLASH_DEVICE int quarter_of(int consumer, int sum) { return 2 * sum + consumer; }

  FLASH_DEVICE explicit QuarterGemms(Storage& shared) : shared_(shared) {}

  // Takes the warp's rows of the last quarter, of a tensor that has `channels`.
  FLASH_DEVICE void load_resident(const HeadTensor& tensor, int channels, const Tile& tile,
                                  int head, int warp_row) {
    constexpr int kFirst = (kQuarters - 1) * kQuarterChannels;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + warp_row + lane_row() + 8 * half;
      const int stored = row < tile.row_length ? channels : 0;
      const Element* const from = static_cast<const Element*>(tensor.data) + lane_column() +
                                  tensor.offset(tile.batch, tile.row_start + row, head);
#pragma unroll
      for (int octet = 0; octet < kQuarterChannels / 8; ++octet) {
        const int channel = kFirst + 8 * octet;
        last_resident_.words[2 * octet + half] =
            channel < stored ? *reinterpret_cast<const uint32_t*>(from + channel) : 0;
      }
    }
  }

  // Quarters kBegin to kEnd of the depth of S (tensor 0) or dP (tensor 1).
  template <int kTensor, int kBegin = 0, int kEnd = kQuarters>
  FLASH_DEVICE void multiply(Scores& result) {
    constexpr bool kPasses = kTensor != Storage::kSummedTensor;
#pragma unroll
    for (int quarter = kBegin; quarter < kEnd; ++quarter) {
      const auto right = (kPasses ? await_passing() : await_summed(quarter)).rows();
      if (quarter == kQuarters - 1) {
        start_accumulating(result, last_resident_, right, false);
      } else if (quarter == 0) {
        start_gemm<kQuarterChannels>(result, shared_.resident[kTensor][0].rows(), right);
      } else {
        continue_gemm<kQuarterChannels>(result, shared_.resident[kTensor][quarter].rows(), right);
      }
      if (kPasses && quarter > kBegin) {
        ptx::wgmma_wait<1>();
        shared_.passing_pipeline.release(passing_at_.previous());
      }
      if (kPasses) passing_at_.advance();
    }
    finish_gemms<0>(result);
    if (kPasses) shared_.passing_pipeline.release(passing_at_.previous());
  }

  // Ends a step. `left` shows that S has been taken, so nothing else still reads these quarters.
  FLASH_DEVICE void accumulate(Sums& sums, PackedFragment<Config::kColumns>& left, int consumer,
                               bool fresh) {
    const int first = quarter_of(consumer, 0), second = quarter_of(consumer, 1);
    start_accumulating(sums[0], left, await_summed(first).columns(), fresh);
    start_accumulating(sums[1], left, await_summed(second).columns(), fresh);
    finish_gemms<1>(sums[0]);
    shared_.summed_pipeline.release({first});
    finish_gemms<0>(sums[1]);
    shared_.summed_pipeline.release({second});
    summed_phase_ ^= 1;
  }

 private:
  FLASH_DEVICE const Quarter& await_summed(int quarter) {
    shared_.summed_pipeline.await_full({quarter, summed_phase_});
    return shared_.summed[quarter];
  }

  FLASH_DEVICE const Quarter& await_passing() {
    shared_.passing_pipeline.await_full(passing_at_);
    return shared_.passing[passing_at_.stage];
  }

  Storage& shared_;
  PackedFragment<kQuarterChannels> last_resident_;
  PipelineState<Config::kValueStages> passing_at_;
  uint32_t summed_phase_ = 0;
};

}  // namespace flash::sm90
