// The two warpgroups that each sum half of the output's channels: O += P V. They are idle for
// most of a step, so they also widen an e4m3 cache.
#pragma once

#include "cuda/sm90/wide/epilogue.cuh"
#include "cuda/sm90/wide/gemm.cuh"
#include "cuda/sm90/wide/widen.cuh"

namespace flash::sm90 {

template <class Config, WideRole kRole>
class Summer {
  using Storage = WideStorage<Config>;
  static constexpr bool kIsLeft = kRole == kLeftSummer;
  // Its half is two quarters, which lie in these parts. One wgmma for both would not compile:
  // ptxas wants each to fit in the 128 registers that a thread is launched with.
  static constexpr int kQuarter = Config::kValueDim / 4, kFirstChannel = kIsLeft ? 0 : 2 * kQuarter;
  static constexpr HeadPart kFirst = kIsLeft ? kFront : kMiddle,
                            kSecond = kIsLeft ? kMiddle : kBack;
  using Output = Fragment<kQuarter>[2];

 public:
  FLASH_DEVICE Summer(const WideParams& params, Storage& shared, int warp)
      : params_(params), shared_(shared), warp_row_(16 * warp) {}

  FLASH_DEVICE void run() {
    for (unsigned serial = 0;; ++serial) {
      shared_.factor_pipeline.await_full(factors_at_);
      const Leg& leg = shared_.work[serial];
      if (uniform(leg.unit) == kNoUnit) break;
      Output out;
      out[0].clear(), out[1].clear();
      const int blocks = uniform(leg.blocks.size());
      if constexpr (Config::kWidens) {
        release_factors();
#pragma unroll 1
        for (int ahead = 1; ahead <= lesser(blocks, Storage::kWideningLead); ++ahead)
          widen_block(ahead);
        shared_.factor_pipeline.await_full(factors_at_);
      }
      if (!kIsLatent<Config>) at_.advance();
#pragma unroll 1
      for (int left = blocks; left > 0; --left) {
        at_.advance();
        if (!kIsLatent<Config> && left > 1) at_.advance();
        add_block(out);
        if constexpr (Config::kWidens) {
          if (left > Storage::kWideningLead) widen_block(Storage::kWideningLead);
        }
        shared_.factor_pipeline.await_full(factors_at_);
      }
      at_.advance();
      store(out, leg);
    }
  }

 private:
  FLASH_DEVICE const RowFactors* own_factors() const {
    return shared_.factors[factors_at_.stage] + warp_row_ + lane_row();
  }

  FLASH_DEVICE void release_factors() {
    shared_.factor_pipeline.release(factors_at_);
    factors_at_.advance();
  }

  // All else is done before its turn.
  FLASH_DEVICE void add_block(Output& out) {
    const float correction[2] = {own_factors()[0].of_output, own_factors()[8].of_output};
    if (__any_sync(kAllLanes, correction[0] != 1.f || correction[1] != 1.f)) {
      out[0].scale_rows(correction), out[1].scale_rows(correction);
    }
    ptx::pin(out[0].values), ptx::pin(out[1].values);
    shared_.template await<kFirst>(at_);
    shared_.template await<kSecond>(at_);
    Turn{kRole, factors_at_.stage}.take();
    start_quarter<kFirst>(out[0], kFirstChannel);
    start_quarter<kSecond>(out[1], kFirstChannel + kQuarter);
    if constexpr (kIsLeft) Turn{kRightSummer, factors_at_.stage}.give();
    finish_gemms<1>(out[0]);
    shared_.template release<kFirst>(at_);
    finish_gemms<0>(out[1]);
    shared_.template release<kSecond>(at_);
    if constexpr (kIsLeft && kIsLatent<Config>) shared_.template release<kRotary>(at_);
    release_factors();
  }

  // The block so many stages on. The left summer has more of it, since its turn ends first.
  FLASH_DEVICE void widen_block(int ahead) {
    StageState<Config> at = at_;
    for (; ahead > 0; --ahead) at.advance();
    if constexpr (kIsLeft) {
      widen_part<kMiddle>(at);
      widen_part<kFront>(at);
    } else {
      widen_part<kBack>(at);
    }
    widened_at_.advance();
  }

  template <HeadPart kPart>
  FLASH_DEVICE void widen_part(StageState<Config> at) {
    shared_.template await<kPart>(at);
    widen_rows(shared_.template tile<kPart>(at), warp_row_);
    if constexpr (kPart == kBack) widen_rows(shared_.template tile<kRotary>(at), warp_row_);
    ptx::publish_to_async_proxy();
    arrive_as_warp(shared_.widened[kPart][widened_at_.stage]);
  }

  template <HeadPart kPart>
  FLASH_DEVICE void start_quarter(Fragment<kQuarter>& out, int first_channel) {
    start_adding<Config::kColumns>(
        out, shared_.weights(at_, factors_at_).rows(),
        shared_.template tile<kPart>(at_).columns(first_channel - kFirstChannelOf<kPart>));
  }

  FLASH_DEVICE void store(Output& out, const Leg& leg) {
    const RowFactors factors[2] = {own_factors()[0], own_factors()[8]};
    release_factors();
    const int first_row = first_own_row() + ptx::opaque(warp_row_);
    if (first_row >= uniform(rows_stored(params_.schedule, leg.tile))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const LegRow row(params_, leg, first_row + lane_row() + 8 * half);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        row.store<typename Config::Output>(out[i], half, factors[half],
                                           kFirstChannel + i * kQuarter);
      }
    }
    __syncwarp();
  }

  const WideParams& params_;
  Storage& shared_;
  const int warp_row_;
  StageState<Config> at_;  // between legs, that of the next queries
  PipelineState<Storage::kFactorStages> factors_at_;
  PipelineState<Storage::kWideningLead> widened_at_;
};

}  // namespace flash::sm90
