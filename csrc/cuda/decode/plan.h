// The decode kernel's tile sizes, and what the host decides about a call.
#pragma once

#include "core/schedule.h"
#include "core/splitting.h"
#include "cuda/common/divisor.h"
#include "cuda/host/kernel.h"

namespace flash::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMaskedStepKeys = 16;
// A row is one query head of one token, so a tile reads its KV head once for the whole group.
inline constexpr int kTileRows = kWarps * kWarpRows;

inline constexpr int kLineBytes = 128;  // of the caches, and of the banks of shared memory

// Three stages of 32 KB fit the cards with 99 KB, and an H100 holds two such thread blocks.
inline constexpr int kLargestStage = 32 * 1024;
inline constexpr int kSharedBytes = 3 * kLargestStage;

// The lengths of a large batch are guessed in the stages' memory, before its first use.
inline constexpr int kMostGuessedLengths = 4096;
static_assert(kMostGuessedLengths * sizeof(int32_t) <= kSharedBytes);

// Balancing counts work in units of one block of keys.
inline constexpr int kTileOverheadUnits = 1;

// Rows [first_row, first_row + rows) of a sequence's (token, head in the group) pairs.
struct QueryTile {
  int sequence;
  int query_start;  // the sequence's first row in q
  int first_row, rows;
};

// Rows whose pieces are to be merged. Their partial results begin at row `opening` for the first
// piece, and for each other at `first` plus its number times `stride`.
struct alignas(16) MergeJob {
  QueryTile tile;
  int pieces, opening, first, stride;
};

enum class JobsBy { kWorker, kTile, kSequence };

// A worker is one thread block per KV head. They walk the same keys at the same time, and so read
// the cache in whole tokens.
struct Plan {
  Divisor workers, kv_heads, group, page_size;
  Divisor tile_rows;   // the most that any tile has
  int most_units = 0;  // of one tile, so that the batch's total fits an int
  Share share;
  bool outgrows_l2 = false;
  bool has_legs = false;      // whether a piece may be longer than longest_leg()
  bool guesses = false;       // whether to plan from a copy of the lengths, as GuessedLengths
  int prefetched_blocks = 0;  // by each thread block, while the previous kernel ends
  // With `num_splits`, each sequence has a job. Otherwise each tile has, or if there are more tiles
  // than workers, the last one that each worker begins.
  JobsBy jobs_by = JobsBy::kWorker;
  int job_count = 0;     // none if no tile can be shared
  int merge_groups = 0;  // of lanes that divide a job's pieces
  int fixed_pieces = 0;  // the most that `num_splits` gives a sequence, or 0 if that is 1

  MergeJob* jobs = nullptr;
  RowSums* sums = nullptr;   // (partial row, KV head)
  float* outputs = nullptr;  // (partial row, KV head, output_stride)
  int output_stride = 0;
};

struct Params {
  ForwardArgs args;
  Plan plan;
};

}  // namespace flash::cuda::decode
