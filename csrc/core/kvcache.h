// Appending to a KV cache and attending to it, in one call. The rules of core/api.h apply.
#pragma once

#include "core/api.h"

namespace flash {

// (positions, dim / 2) tables with contiguous rows, in the queries' type or fp32.
struct Rotary {
  const void* cos = nullptr;
  const void* sin = nullptr;
  bool is_float32 = false;
  int positions = 0;
  int dim = 0;  // each half is whole chunks; 0 without rotation
  bool interleaved = true;
  bool queries_advance = true;  // else every query takes the first new key's position
  // Optional, (batch, new key) or (row) if packed: the position of each new key and of its query.
  const int32_t* token_positions = nullptr;
};

// Writes k, rotated, and v to the slots from `forward.problem.keys.used` on, and then attends to
// those too with rotated queries. A sequence whose slots or positions are out of range appends
// nothing and gives NaN, but one that would end at slot 0 has no keys.
struct AppendArgs {
  ForwardArgs forward;
  int new_keys = 0;  // of each sequence. Packed queries have one each, in the same rows.
  HeadTensor k, v;   // In the queries' type. A latent FP8 cache gets no v.
  Rotary rotary;
};

size_t workspace_size(const AppendArgs& args, std::string_view family, int device);
void run(const AppendArgs& args, std::string_view family, void* workspace, Queue queue);

}  // namespace flash
