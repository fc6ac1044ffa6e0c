// What the kernels over a KV cache and their launcher agree on.
#pragma once

#include "core/kvcache.h"
#include "hip/config.h"

namespace flash::hip {

// Where the pieces of one row leave their results, one after another.
struct RowPieces {
  int64_t first_place;
  int count;  // A row of one piece is finished already.
};

// How a decode call's keys are cut. A row is an element of the LSE. The arrays are null if
// `most_pieces` is 1.
struct Splits {
  int most_pieces = 1;
  int least_tiles = 1;          // of keys, in each piece but a sequence's last
  int most_results = kMaxRows;  // queries times pieces, of a sequence that is cut
  RowPieces* pieces = nullptr;  // (row)
  RowTotal* totals = nullptr;   // (place)
  float* outputs = nullptr;     // (place, value_dim), not normalised

  FLASH_INLINE int most_pieces_of(int queries) const {
    return clamp(most_results / greater(queries, 1), 1, most_pieces);
  }

  // Either bound leaves room for each sequence after those before it, and so does the lesser.
  FLASH_INLINE int64_t results_before(int sequences, int64_t queries) const {
    return lesser(int64_t{sequences} * most_results, queries * most_pieces);
  }
};

struct DecodeArgs : ForwardArgs {
  Splits splits;
};

struct AppendParams {
  AppendArgs args;
  Scratch scratch;
  Side tokens;           // a workgroup for each, and at least one for each sequence
  int32_t* new_ends;     // (batch), with -1 for a sequence that does not fit
  HeadTensor rotated_q;  // null without rotation
};

}  // namespace flash::hip
