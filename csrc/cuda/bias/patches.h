// How the gradient of a bias is divided. A patch is a rectangle of it, and its terms are the batch
// entries, heads and runs of queries that share that rectangle.
#pragma once

#include "core/problem.h"
#include "cuda/common/device.h"
#include "cuda/common/divisor.h"

namespace flash::cuda::bias {

// Each warp holds 16 queries of a patch, and takes its keys in blocks.
inline constexpr int kPatchWarps = 8, kPatchQueries = 16 * kPatchWarps, kBlockKeys = 64;

// A number as (batch entry, head, run of queries).
struct Places {
  Divisor runs, heads;

  struct Place {
    int batch, head, run;
  };
  FLASH_INLINE Place operator[](int number) const {
    const auto [slice, run] = runs.divide(number);
    const auto [batch, head] = heads.divide(slice);
    return {batch, head, run};
  }
};

struct GradientJob {
  BackwardArgs args;
  // A strip is up to `strip_runs` patches below each other, with one part of their terms. Strips
  // are numbered by (part, place, run of keys).
  int strips, strip_runs, runs, patch_keys;
  Divisor place_count, key_runs;
  // Each of the three counts either among the strips' places or among the terms.
  Places places, terms;
  int term_count, terms_per_part;
  Divisor group;
  bool has_only_bias;  // of the score options
  ScoreTensor parts;   // each laid out like the gradient. The only one is the gradient itself.
  int64_t part_size;
};

// On mma.sync, for any call. A patch has one block of keys, and a strip one patch.
void launch_sm80_gradient(const GradientJob& job, Queue queue);

// On wgmma. A bias that is staged by TMA stays in 16 bits, which leaves registers for a second
// block of keys. It must be the call's only score option, and the band its only mask.
inline constexpr int kStagedPatchKeys = 2 * kBlockKeys, kSm90LargestHead = 128;
void launch_sm90_gradient(const GradientJob& job, int multiprocessors, Queue queue);

// How many terms' keys and values it has room for. So few are loaded only once for a strip.
constexpr int sm90_key_stages(int channels) { return channels <= 64 ? 4 : 2; }

}  // namespace flash::cuda::bias
