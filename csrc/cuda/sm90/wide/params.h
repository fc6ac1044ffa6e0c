// What the host hands the wide forward.
#pragma once

#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

// A head's channels come in parts: three of V's, in order, and those that only a latent key has.
enum HeadPart { kFront, kMiddle, kBack, kRotary, kHeadParts };

constexpr Interval channels_of(HeadPart part) {
  constexpr int kBounds[] = {0, 128, 384, 512, 576};
  return {kBounds[part], kBounds[part + 1]};
}

// One part of one tensor. It may have fewer channels, or none, and is padded with zeros.
struct PartSource {
  HeadTensor tensor;  // from the part's first channel on
  ChunkStrides strides;
  int channels;
  int map, first_channel;  // for TMA: which of SplitParams::maps, and where in it
  bool has_whole_lines;
};

enum WideInput { kOfQueries, kOfKeys, kOfValues, kWideInputs };

// With `indices`, a tile is one token, and its keys are the entries of that token's list.
struct WideParams : SplitParams {
  PartSource sources[kHeadParts][kWideInputs];
  const int32_t* appended_ends;  // with `indices`: negative where an append did not fit
  bool is_paired;                // whether two thread blocks share each tile
  bool prefetches[kHeadParts];   // whether a block is sent to L2 while it waits for its buffer
};

}  // namespace flash::sm90
