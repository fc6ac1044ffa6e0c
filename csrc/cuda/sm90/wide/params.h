// What the host hands the wide forward.
#pragma once

#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

// A head's channels come in parts: three of V's, in order, and those that only a latent key has.
enum HeadPart { kFront, kMiddle, kBack, kRotary, kHeadParts };

inline constexpr int kPartBounds[] = {0, 128, 384, 512, 576};
template <HeadPart kPart>
inline constexpr int kFirstChannelOf = kPartBounds[kPart];
template <HeadPart kPart>
inline constexpr int kChannelsOf = kPartBounds[kPart + 1] - kPartBounds[kPart];

// A row of a tensor: its batch entry or page, its row in that, and its head.
struct Place {
  int entry, row, head;
};

// The channels that it lacks are read as zeros.
struct WideSource {
  HeadTensor tensor;
  int channels;
  int map;  // which of SplitParams::maps
};

enum WideInput { kOfQueries, kOfKeys, kOfValues, kWideInputs };

// With `indices`, a tile is one token, and its keys are the entries of that token's list.
struct WideParams : SplitParams {
  // They are the same but with qv: then qv and v have V's parts, and q and k the rotary one.
  WideSource sources[kWideInputs], rotary_sources[kOfValues];
  const int32_t* appended_ends;  // with `indices`: negative where an append did not fit
  bool is_paired;                // whether two thread blocks share each tile
  bool prefetches[kHeadParts];   // whether a block is sent to L2 while it waits for its buffer
};

}  // namespace flash::sm90
