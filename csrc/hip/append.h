// Writes new keys and values into the cache, and turns queries and keys by their positions (Su et
// al., 2021) on the way. What goes into an FP8 cache is rounded only once.
#pragma once

#include "hip/decode_params.h"
#include "hip/schedule.h"

namespace flash::hip {

// The rotation of one token.
template <DType kType>
struct Rotation {
  const Rotary& rotary;
  int position;

  // The eight channels of `row` from `channel` on.
  FLASH_DEVICE Float8 operator()(GlobalRow row, int channel) const {
    const Float8 own = widen<kType>(row.load(channel));
    if (channel >= rotary.dim) return own;
    const int half = rotary.dim / 2;
    const bool leads = channel < half;
    Float8 quarter_turn;
    if (rotary.interleaved) {
      quarter_turn.even = -own.odd;
      quarter_turn.odd = own.even;
    } else {
      const Float8 across = widen<kType>(row.load(leads ? channel + half : channel - half));
      quarter_turn = leads ? -across : across;
    }
    // Statements of their own are not fused, so the cache gets the bits of the portable append.
    const Float8 along = own * read(rotary.cos, channel);
    const Float8 aside = quarter_turn * read(rotary.sin, channel);
    return along + aside;
  }

 private:
  // A table's entries for eight channels.
  FLASH_DEVICE Float8 read(const void* table, int channel) const {
    const int half = rotary.dim / 2;
    const int64_t first =
        int64_t{position} * half + (rotary.interleaved ? channel / 2 : channel % half);
    Float8 entries = {};
    FLASH_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int64_t at = first + (rotary.interleaved ? i / 2 : i);
      entries[i] = rotary.is_float32
                       ? static_cast<const float*>(table)[at]
                       : float(static_cast<const typename ElementOf<kType>::Type*>(table)[at]);
    }
    return entries;
  }
};

// Rounds one token's values into its row of a tensor.
template <DType kType>
struct TokenWriter {
  HeadTensor tensor;
  int entry, row;
  bool holds_codes = false;
  Descale descale;
  int sequence = 0;

  FLASH_DEVICE void operator()(int head, int channel, Float8 values) const {
    const int64_t at = tensor.offset(entry, row, head) + channel;
    if (holds_codes) {
      static_cast<Codes*>(tensor.data)[at / 8] = codes_of(values / descale.of(sequence, head));
    } else {
      static_cast<Fragment*>(tensor.data)[at / 8] = narrow<kType>(values);
    }
  }
};

// A workgroup takes one token of one sequence, and the first also says where that sequence ends. A
// sequence that does not fit is left alone. So is a page that does not exist: attention meets it
// too, and gives NaN.
template <DType kType>
struct Append {
  using Params = AppendParams;
  using Shared = Vote;
  static constexpr int kWavesPerSimd = 1;

  static FLASH_DEVICE void run(const Params& params, Vote& vote) {
    const AppendArgs& args = params.args;
    const Problem& problem = args.forward.problem;
    const CacheLayout& cache = args.forward.cache;
    const Rotary& rotary = args.rotary;
    const TileFinder finder = {problem, params.tokens, 1, 1};
    const TilePosition tile = finder.find(workgroup_index(), params.scratch);
    if (!tile.in_sequence) return;
    const Span& tokens = tile.tokens;
    const int sequence = tile.sequence, token = tile.index;

    const int keys = problem.packed() ? tokens.length : args.new_keys;
    const int queries = problem.packed() ? tokens.length : problem.queries.rows;
    const int old_end = problem.keys.used[sequence];
    const int first_slot = cache.first_slots ? cache.first_slots[sequence] : 0;
    bool fits = 0 <= first_slot && first_slot <= old_end && old_end <= cache.capacity() - keys;
    const int32_t* positions = rotary.token_positions;
    if (positions) {
      positions += problem.packed() ? tokens.start : int64_t{sequence} * keys;
      fits &= !vote.any(finds_stray(positions, keys, rotary.positions));
    } else if (rotary.dim > 0) {
      fits &= old_end <= rotary.positions - greater(keys, rotary.queries_advance ? queries : 1);
    }
    if (token == 0 && thread_index() == 0) {
      const bool only_pads = keys > 0 && old_end == -keys;
      params.new_ends[sequence] = fits || only_pads ? old_end + keys : -1;
    }
    if (!fits) return;

    const int own_row = tokens.start + token;
    const auto copy = [&](const HeadTensor& from, int heads, int channels, auto read, auto write) {
      const int chunks = channels / 8;
      for (int64_t index = thread_index(); index < int64_t{heads} * chunks; index += kThreads) {
        const int head = index / chunks, channel = index % chunks * 8;
        write(head, channel, read(GlobalRow::at(from, sequence, own_row, head, channels), channel));
      }
    };
    const int slot = old_end + token;
    if (params.rotated_q.data && token < queries) {
      const int position = positions ? positions[token] : rotary.queries_advance ? slot : old_end;
      copy(args.forward.q, problem.heads, problem.head_dim, Rotation<kType>{rotary, position},
           TokenWriter<kType>{params.rotated_q, sequence, own_row});
    }
    if (token >= keys) return;
    const int page = cache.page_of(sequence, slot / cache.page_size), row = slot % cache.page_size;
    if (!cache.has_page(page)) return;
    const auto into = [&](const HeadTensor& target, const Descale& descale) {
      return TokenWriter<kType>{target,  page,    row, problem.types.kv == DType::kFloat8,
                                descale, sequence};
    };
    copy(args.k, problem.kv_heads, problem.head_dim,
         Rotation<kType>{rotary, positions ? positions[token] : slot},
         into(args.forward.k, args.forward.k_descale));
    if (!args.v.data) return;
    copy(
        args.v, problem.kv_heads, problem.value_dim,
        [](GlobalRow source, int channel) { return widen<kType>(source.load(channel)); },
        into(args.forward.v, args.forward.v_descale));
  }

  // Whether this thread's share of `count` positions has one outside the tables.
  static FLASH_DEVICE bool finds_stray(const int32_t* positions, int count, unsigned table_rows) {
    bool found = false;
    for (int i = thread_index(); i < count; i += kThreads)
      found |= unsigned(positions[i]) >= table_rows;
    return found;
  }
};

}  // namespace flash::hip
