// Attention over a KV cache, and appending to one. The rules of core/api.h apply.
#pragma once

#include "core/api.h"

namespace flash {

// `problem.keys.used` is where each sequence's slots end. Queries may be packed. There is no bias,
// segment, dropout or used query length.
struct DecodeArgs {
  ForwardArgs forward;  // with its cache
  int num_splits = 0;   // pieces per sequence, or 0 to balance the batch on the device
};

// (positions, dim / 2) tables with contiguous rows, in the inputs' type or fp32.
struct Rotary {
  const void* cos = nullptr;
  const void* sin = nullptr;
  bool is_float32 = false;
  int positions = 0;
  int dim = 0;  // a multiple of 16, and 0 without rotation
  bool interleaved = true;
  bool queries_advance = true;  // else every query takes the first new key's position
};

// Rotates q into `rotated_q`, and writes rotated k and v to the slots from `old_ends` on. A
// sequence whose slots or positions are out of range is left alone and gets a new end of -1.
struct AppendArgs {
  DType dtype = DType::kBFloat16;
  int batch = 0, heads = 0, kv_heads = 0;
  int head_dim = 0, value_dim = 0;  // multiples of 8
  int queries = 0, new_keys = 0;    // per sequence; `queries` is 0 without rotation
  HeadTensor q, rotated_q, k, v, k_cache, v_cache;
  CacheLayout cache;
  Rotary rotary;
  const int32_t* old_ends = nullptr;
  int32_t* new_ends = nullptr;
};

size_t workspace_size(const DecodeArgs& args, int device);

void run(const DecodeArgs& args, void* workspace, Queue queue);
void run(const AppendArgs& args, Queue queue);

}  // namespace flash
