// One attention call as the kernels see it. flash_attn/_problem/problem.py defines the mathematics.
#pragma once

#include "core/element.h"

namespace flash {

// Positions and diagonal bounds stay within this, so that a sum of three fits an int.
inline constexpr int kMaxRows = 1 << 29;

// A (batch, row, head, channel) tensor with contiguous channels. Strides count elements and, like
// the pointer, keep rows aligned to kChunkBytes or `ForwardArgs::alignment`. A packed tensor has a
// batch stride of 0.
struct HeadTensor {
  void* data = nullptr;
  int64_t batch_stride = 0, row_stride = 0, head_stride = 0;

  FLASH_INLINE int64_t offset(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// A (batch, head, query, key) tensor whose broadcast dimensions have a stride of 0.
struct ScoreTensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
};

// The queries or the keys. Pointers are to device memory, and what they hold is unchecked.
struct Side {
  int rows = 0;                          // of one batch entry, or of the whole packed tensor
  const int32_t* starts = nullptr;       // (batch + 1), if packed
  const int32_t* used = nullptr;         // (batch)
  const int64_t* segment_ids = nullptr;  // (batch, rows)
  int offset = 0;                        // of row 0 in a larger call, for dropout and ALiBi
};

// A `flash_attn.masks.Mask`, whose format docs/masks.md describes. It has `cells`, and one of
// `bitmaps` and `intervals`. The codes are unchecked: scores in a cell without its bitmap are NaN.
struct CellMask {
  static constexpr int kCell = 64;
  enum Code : int32_t { kEmpty, kFull, kPartial };

  const int32_t* cells = nullptr;      // (batch, heads, query cells, key cells)
  const uint32_t* bitmaps = nullptr;   // (bitmap_count, by queries or by keys, kCell, 2)
  const int32_t* intervals = nullptr;  // (batch, heads, keys, interval_count, start or end)
  int batch = 0, heads = 0;            // 1 broadcasts
  int bitmap_count = 0, interval_count = 0;
};

struct Problem {
  ElementTypes types;
  int batch = 0, heads = 0, kv_heads = 0;
  int head_dim = 0, value_dim = 0;  // aligned like the rows
  Side queries, keys;

  float scale = 1.f;
  int lower = -kMaxRows, upper = kMaxRows;
  bool bottom_right = true;

  float softcap = 0.f;
  const float* alibi_slopes = nullptr;
  int64_t alibi_batch_stride = 0, alibi_head_stride = 0;
  ScoreTensor bias;
  const float* sink = nullptr;
  // (batch, query, draft): which of a sequence's last `queries.rows` keys each query may see.
  const uint8_t* tree_mask = nullptr;
  int tree_batch_stride = 0;

  const int64_t* rng_state = nullptr;  // (seed, offset), or null without dropout
  uint32_t dropout_threshold = 0;
  float keep_scale = 1.f;  // 1 / (1 - p)
  int batch_offset = 0, head_offset = 0;
  // (batch, head, row, column) to add for dropout alone, for callers that know them only on the
  // device, as under SPMD. Optional.
  const int32_t* dropout_origin = nullptr;

  bool deterministic = false;

  int attention_chunk = 0;
  CellMask mask;
  bool has_qv = false, has_indices = false, has_descale = false;  // see ForwardArgs
  bool is_latent = false;  // V is known to be a view of K's first channels

  FLASH_INLINE bool packed() const { return queries.starts != nullptr; }
  FLASH_INLINE int64_t stored_batch() const { return packed() ? 1 : batch; }
  FLASH_INLINE int group() const { return heads / kv_heads; }

  // Index into the LSE and its like: contiguous (batch, head, row), or (head, row) if packed.
  FLASH_INLINE int64_t statistic_index(int sequence, int head, int row) const {
    return (int64_t{packed() ? 0 : sequence} * heads + head) * queries.rows + row;
  }
  FLASH_INLINE int64_t statistic_count() const { return stored_batch() * heads * queries.rows; }
};

// Where each sequence's slots lie in K and V, which are (pages, page size, head, channel). A
// dense cache is the case of one page per sequence. What the pointers hold is unchecked.
struct CacheLayout {
  int pages = 0, page_size = 0;
  const int32_t* table = nullptr;  // (batch, table_width), or null if sequence b owns page b
  int table_width = 1;
  const int32_t* first_slots = nullptr;  // (batch), or null for zeros

  FLASH_INLINE bool has_table() const { return table || table_width != 1; }  // an empty one is null
  FLASH_INLINE int capacity() const { return table_width * page_size; }
  FLASH_INLINE bool has_page(int page) const { return 0 <= page && page < pages; }
  FLASH_INLINE int page_of(int sequence, int entry) const {
    return table ? table[int64_t{sequence} * table_width + entry] : sequence;
  }
};

// What one stored unit of an FP8 tensor is worth, for each (sequence, KV head).
struct Descale {
  const float* data = nullptr;  // or 1
  int64_t batch_stride = 0, head_stride = 0;

  FLASH_INLINE float of(int sequence, int kv_head) const {
    return data ? data[sequence * batch_stride + kv_head * head_stride] : 1.f;
  }
};

struct ForwardArgs {
  Problem problem;
  HeadTensor q, k, v, out;
  float* lse = nullptr;  // optional
  CacheLayout cache;     // `problem.keys.used` is where each sequence's slots end
  int num_splits = 0;    // see fixed_pieces(), or 0 to leave that to the kernels
  // Bytes, of which every head of the four tensors begins and ends on a multiple. Less than a chunk
  // only for a vendor that has `KernelRow::unaligned` kernels.
  int alignment = kChunkBytes;
  Descale q_descale, k_descale, v_descale;
  HeadTensor qv;  // laid out like q, with V's channels
  // (token, chosen_keys): each token's keys, as slots of the whole cache, or -1. With them, the
  // lengths and tables concern only an append, and a negative length says that it did not fit.
  const int32_t* indices = nullptr;
  int chosen_keys = 0;
};

struct BackwardArgs {
  Problem problem;
  HeadTensor q, k, v, out, dout, dq, dk, dv;
  const float* lse = nullptr;
  const float* dlse = nullptr;  // optional
  float* delta = nullptr;
  // What rounding took from each LSE, where a library has found that again. Not the caller's.
  const float* residues = nullptr;
  // Optional and contiguous. NVIDIA's kernels overwrite it, in any floating type, if there are
  // queries. AMD's add to it, so it is fp32 and the caller zeroes it, and in a deterministic call
  // one that broadcasts over queries broadcasts over nothing else.
  ScoreTensor dbias;

  bool wants_dbias() const {
    return dbias.data && problem.queries.rows > 0 && problem.keys.rows > 0;
  }
};

}  // namespace flash
