// Attention over a KV cache, and appending to one. The rules of core/api.h apply.
#pragma once

#include "core/api.h"

namespace flash {

// Where each sequence's slots lie in K and V, which are (pages, page size, head, channel). A
// dense cache is the case of one page per sequence. What the pointers hold is unchecked.
struct CacheLayout {
  int pages = 0, page_size = 0;
  const int32_t* table = nullptr;  // (batch, table_width), or null if sequence b owns page b
  int table_width = 1;
  const int32_t* first_slots = nullptr;  // (batch), or null for zeros

  FLASH_INLINE int capacity() const { return table_width * page_size; }
  FLASH_INLINE bool has_page(int page) const { return 0 <= page && page < pages; }
  FLASH_INLINE int page_of(int sequence, int entry) const {
    return table ? table[int64_t{sequence} * table_width + entry] : sequence;
  }
};

// `problem.keys.used` is where each sequence's slots end. Queries may be packed. There is no bias,
// segment, dropout or used query length.
struct DecodeArgs {
  ForwardArgs forward;
  CacheLayout cache;
  int num_splits = 0;  // pieces per sequence, or 0 to balance the batch on the device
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

// Whether the build holds decode and append kernels that this device can run.
bool can_decode(int device);

size_t workspace_size(const DecodeArgs& args, int device);

void run(const DecodeArgs& args, void* workspace, Queue queue);
void run(const AppendArgs& args, Queue queue);

}  // namespace flash
