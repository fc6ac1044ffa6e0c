// Gathers a stage's rows from anywhere, with cp.async.
//
// Each copier takes a third of the rows, and eight lanes copy a line of one. So a lane has few
// enough rows to keep all their addresses, which it gets before any buffer is free. A part then
// leaves in one burst. split/gather.cuh, whose warps have all the rows, shuffles between its
// copies.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/split/gather.cuh"
#include "cuda/sm90/wide/storage.cuh"

namespace flash::sm90 {

inline constexpr int kCopierRows = 24;  // the last has fewer

// For one warp, and one stage.
template <class Config, class Element>
class RowCopy {
  static constexpr int kLineChannels = kSwizzleBytes / sizeof(Element);
  static constexpr int kRowsAtOnce = 4, kRounds = kCopierRows / kRowsAtOnce;
  static constexpr int kLastRounds =
      (Config::kColumns - (kCopiers - 1) * kCopierRows) / kRowsAtOnce;
  static_assert(kCopierRows % 8 == 0 && 0 < kLastRounds && kLastRounds <= kRounds);

 public:
  // `own` is the place of the copier's row with this lane's number. With an entry of kNoRow, it is
  // read as zeros.
  FLASH_DEVICE RowCopy(const WideParams& params, WideStorage<Config>& shared, StageState<Config> at,
                       int copier, Place own)
      : params_(params),
        shared_(shared),
        at_(at),
        copier_(copier),
        own_(own),
        present_(__ballot_sync(kAllLanes, own.entry != kNoRow)) {}

  // The parts go in the order in which they come free.
  FLASH_DEVICE void run(WideInput input) {
    const WideSource& source = params_.sources[input];
    if (params_.prefetches[kFront] && own_.entry != kNoRow) prefetch_front(source);
    spread_rows(source);
    await_buffer<kMiddle>();
    if (lane() % 8 == 0 && lane() < kCopierRows) {
      shared_.chosen[at_.template of<kMiddle>().stage]
          .bytes[unsigned(copier_ * kCopierRows + lane()) / 8] = present_ >> lane();
    }
    copy<kMiddle>();
    arrive<kMiddle>();

    await_buffer<kBack>();
    copy<kBack>();
    if constexpr (kIsLatent<Config>) {
      if (params_.problem.has_qv) {
        spread_rows(params_.rotary_sources[input]);
        copy<kRotary, 0>();
        spread_rows(source);
      } else {
        copy<kRotary>();
      }
    }
    arrive<kBack>();

    await_buffer<kFront>();
    copy<kFront>();
    arrive<kFront>();
  }

 private:
  template <HeadPart kPart>
  FLASH_DEVICE void await_buffer() const {
    shared_.template pipeline<kPart>().await_empty(at_.template of<kPart>());
  }
  template <HeadPart kPart>
  FLASH_DEVICE void arrive() const {
    arrive_after_gathering(shared_.template pipeline<kPart>().full(at_.template of<kPart>()));
  }

  FLASH_DEVICE const Element* own_row(const WideSource& source) const {
    // Unsigned, which spares instructions. What is not present is never read.
    const HeadTensor& tensor = source.tensor;
    return static_cast<const Element*>(tensor.data) + unsigned(own_.entry) * tensor.batch_stride +
           unsigned(own_.row) * tensor.row_stride + unsigned(own_.head) * tensor.head_stride;
  }

  FLASH_DEVICE void prefetch_front(const WideSource& source) const {
#pragma unroll
    for (int channel = 0; channel < kChannelsOf<kFront>; channel += kLineChannels) {
      if (channel < source.channels) ptx::prefetch_line(own_row(source) + channel);
    }
  }

  FLASH_DEVICE void spread_rows(const WideSource& source) {
    __syncwarp();
    const unsigned row = ptx::opaque(threadIdx.x) % 32 / 8, chunk = ptx::opaque(threadIdx.x) % 8;
    const uint64_t own = reinterpret_cast<uint64_t>(own_row(source));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t start = __shfl_sync(kAllLanes, own, kRowsAtOnce * round + row);
      from_[round] = ptx::opaque(reinterpret_cast<const char*>(start) + chunk * kChunkBytes);
    }
    const unsigned chunks = ceil_div<unsigned>(source.channels, kLineChannels / 8);
    lines_ = (1 << (chunks + 7 - chunk) / 8) - 1;
    rounds_ = present_ >> row & 0x111111;
    first_chunk_ = (copier_ * kCopierRows + row) * kSwizzleBytes + (chunk ^ row) * kChunkBytes;
  }

  // The part begins at this channel of the rows that were spread.
  template <HeadPart kPart, int kFirstChannel = kFirstChannelOf<kPart>>
  FLASH_DEVICE void copy() const {
    const auto& tile = shared_.template tile<kPart>(at_);
    // Each round has a bit for each line.
    constexpr int kLines = kLinesOf<Element, kPart>, kFirstLine = kFirstChannel / kLineChannels;
    static_assert(kLines <= kRowsAtOnce);
    const uint32_t wanted = rounds_ * (lines_ >> kFirstLine & (1 << kLines) - 1);
    const uint32_t first = tile.address() + first_chunk_;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round == kLastRounds && copier_ == kCopiers - 1) break;
      // Four rows on, the swizzle has swapped the halves of a line.
      const uint32_t to =
          (first ^ round % 2 * kSwizzleBytes / 2) + kRowsAtOnce * round * kSwizzleBytes;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        ptx::copy_16_or_zero(to + line * kPanelsPerLine<Element> * tile.kPanelBytes,
                             from_[round] + (kFirstLine + line) * kSwizzleBytes,
                             wanted & 1u << (kRowsAtOnce * round + line));
      }
    }
  }

  const WideParams& params_;
  WideStorage<Config>& shared_;
  const StageState<Config> at_;
  const int copier_;
  const Place own_;
  const uint32_t present_;  // a bit for each of the copier's rows
  // Of this lane: its first chunk in each round, and where round 0's goes in a tile.
  const char* from_[kRounds];
  uint32_t first_chunk_;
  uint32_t rounds_;  // every fourth bit: whether its row in that round is present
  uint32_t lines_;   // a bit for each line in which its chunk has channels
};

}  // namespace flash::sm90
