// What the kernels and their launcher agree on: tile sizes and parameters.
//
// Every kernel keeps the rows of one side in registers (the resident rows) and passes the other
// side through LDS (the streamed rows). keeps_keys_resident() says which is which.
#pragma once

#include "core/pass.h"
#include "core/schedule.h"

namespace flash::hip {

// Ten times a GPU's major version plus its minor one, as in gfx942.
enum class Generation { kCdna2 = 90, kCdna3 = 94, kCdna4 = 95, kRdna3 = 110, kRdna4 = 120 };

inline constexpr int kThreads = 256;

// The rows and columns of one matrix instruction's result.
inline constexpr int kBlock = 16;

// Head sizes are padded with zeros to a multiple of this: 128 bytes, a row of a tile in LDS.
inline constexpr int kSpan = 64;

// Segment IDs are summarised for runs of this many rows.
inline constexpr int kSegmentRun = 32;

// A plain kernel addresses a tile with 31-bit offsets, so its rows are fewer elements apart.
inline constexpr int64_t kMaxBufferStride = 1 << 23;

// No backward streams more rows at a time.
inline constexpr int kBackwardRows = 32;

// No kernel has wider heads.
inline constexpr int kWidestHead = 256;

// The single-pass backward has head sizes up to this.
inline constexpr int kWidestSinglePass = 128;

inline constexpr int kDecodeRows = 64;

// Of one workgroup.
constexpr int resident_rows(Pass pass, int dim) {
  return pass == Pass::kDecode ? kDecodeRows : dim <= 128 ? 128 : 64;
}

struct Tiling {
  int streamed_rows;   // in one LDS tile
  int waves_per_simd;  // the least occupancy that registers and LDS must allow
};

// An RDNA wave has a quarter of the registers that a CDNA wave can have. Wide heads, options and
// a backward each take many, and any two are too many.
constexpr bool is_short_of_registers(Generation generation, Pass pass, int dim, bool general) {
  return generation >= Generation::kRdna3 && (dim > 64) + general + is_backward(pass) >= 2;
}

// Chosen to fit without spilling, not by timing.
constexpr Tiling tiling(Generation generation, Pass pass, int dim, bool general) {
  if (generation >= Generation::kRdna3) {
    const bool is_short = is_short_of_registers(generation, pass, dim, general);
    return {.streamed_rows = is_short && dim > 64 ? 16 : 32, .waves_per_simd = 1};
  }
  if (!is_backward(pass)) {
    const int widest_long_tile = generation == Generation::kCdna4 ? 128 : 64;
    // With their units, two of gfx90a's widest tiles outgrow LDS.
    return {.streamed_rows = !general && dim <= widest_long_tile ? 64 : 32,
            .waves_per_simd = generation == Generation::kCdna2 && dim == kWidestHead ? 1 : 2};
  }
  const int widest_shared =
      pass == Pass::kQueryGradient && generation != Generation::kCdna2 ? 128 : 64;
  return {.streamed_rows = kBackwardRows,
          .waves_per_simd = !general && dim <= widest_shared ? 2 : 1};
}

// The order of one launch's workgroups: KV heads count fastest, then the members that stream one
// KV head, then tiles, then sections of KV heads.
//
// An MI300 deals workgroups out to its eight chiplets in turn, and each has an L2 cache of its
// own. So all that stream a KV head meet on as few chiplets as the head count allows, and a
// chiplet works on one section's heads at a time.
struct Grid {
  static constexpr int kChiplets = 8;

  Interval tiles, kv_heads;
  int members;
  int section_heads;  // a multiple of kChiplets, or all

  struct Place {
    int kv_head, member, tile;
  };

  FLASH_INLINE Place place_of(uint32_t workgroup) const {
    const uint32_t section_size = section_heads * members * tiles.size();
    const int first_head = kv_heads.begin + workgroup / section_size * section_heads;
    const uint32_t heads = lesser(section_heads, kv_heads.end - first_head);
    const uint32_t index = workgroup % section_size, turn = index / heads;
    return {first_head + int(index % heads), int(turn % members),
            tiles.begin + int(turn / members)};
  }
};

// Some of a row's weights. They add up to sum · exp(reference), where that is -inf if there are
// none.
struct RowTotal {
  float reference, sum;
};

// What the backward knows of a query. A score's weight is exp(score - high) · 2^low: two terms hold
// what one LSE cannot. `high` is +inf for a query that sees no key.
struct alignas(16) QueryStatistics {
  float high = 0.f, low = 0.f;
  float delta = 0.f;  // dO·O - dLSE
};

// What small kernels leave in the workspace for the attention kernels. Each is null if unneeded.
struct Scratch {
  int32_t* bad_starts = nullptr;           // the verdict of CheckStarts
  SegmentRange* query_segments = nullptr;  // (batch, runs)
  SegmentRange* key_segments = nullptr;
  // For each element of the LSE that is used. Two tiles' rows after them may be read, unused.
  QueryStatistics* statistics = nullptr;
  float* query_sums = nullptr;  // dQ in fp32: `sum_width` channels for each element of the LSE
  int sum_width = 0;
};

template <class Args>
struct Launch {
  Args args;
  Scratch scratch;
  Grid grid;
};

}  // namespace flash::hip
