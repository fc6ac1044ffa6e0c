// Rotates the queries and new keys, and writes keys and values to the cache, in its type.
//
// A thread takes eight channels of one head of q, k or v, and a block those of one token. One more
// block for each sequence stores its new end.
#include <climits>
#include <stdexcept>

#include "core/slots.h"
#include "cuda/common/float8.cuh"
#include "cuda/common/fragment.cuh"
#include "cuda/decode/launch.h"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda::decode {
namespace {

constexpr int kAppendThreads = 128;
constexpr int kChunk = 8;

template <class Element>
struct alignas(kChunk * sizeof(Element)) Chunk {
  uint32_t words[kChunk * sizeof(Element) / 4];
};

struct Channels {
  float values[kChunk];
};

struct AppendJob {
  AppendArgs args;
  int token_blocks, tokens_per_sequence;  // the latter unless packed
  HeadTensor rotated_q;                   // null without rotation
  int32_t* ends;
};

FLASH_INLINE int chunks_per_head(const Problem& problem) {
  return greater(problem.head_dim, problem.value_dim) / kChunk;
}

template <class Element>
FLASH_DEVICE Chunk<Element>* chunks_of(const HeadTensor& tensor, int entry, int row, int head) {
  return reinterpret_cast<Chunk<Element>*>(static_cast<Element*>(tensor.data) +
                                           tensor.offset(entry, row, head));
}

template <class Element>
FLASH_DEVICE Channels unpacked(Chunk<Element> chunk) {
  Channels channels;
#pragma unroll
  for (int word = 0; word < kChunk / 2; ++word) {
    const float2 pair = unpack_pair<Element>(chunk.words[word]);
    channels.values[2 * word] = pair.x;
    channels.values[2 * word + 1] = pair.y;
  }
  return channels;
}

template <class Element>
FLASH_DEVICE Chunk<Element> packed(const Channels& channels) {
  Chunk<Element> chunk;
#pragma unroll
  for (int word = 0; word < kChunk / 2; ++word) {
    chunk.words[word] =
        pack_pair<Element>(channels.values[2 * word], channels.values[2 * word + 1]);
  }
  return chunk;
}

// A true division, as in the portable append.
FLASH_DEVICE Chunk<Float8> quantised(const Channels& channels, float descale) {
  const auto pair = [&](int first) {
    return narrow_pair(channels.values[first] / descale, channels.values[first + 1] / descale);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <class Element>
FLASH_DEVICE Channels rotated(const Rotary& rotary, const Chunk<Element>* head, int chunk,
                              int position) {
  const Channels own = unpacked(head[chunk]);
  const int half_chunks = rotary.dim / 2 / kChunk;
  const bool in_first_half = chunk < half_chunks;
  const Channels across = unpacked(head[in_first_half ? chunk + half_chunks : chunk - half_chunks]);
  const int64_t first_angle =
      int64_t{position} * (rotary.dim / 2) +
      (rotary.interleaved ? chunk * kChunk / 2 : chunk % half_chunks * kChunk);
  Channels result;
#pragma unroll
  for (int channel = 0; channel < kChunk; ++channel) {
    const int64_t angle = first_angle + (rotary.interleaved ? channel / 2 : channel);
    const auto read = [&](const void* table) {
      return rotary.is_float32 ? static_cast<const float*>(table)[angle]
                               : float(static_cast<const Element*>(table)[angle]);
    };
    const bool leads_pair = rotary.interleaved ? channel % 2 == 0 : in_first_half;
    const float partner = rotary.interleaved ? own.values[channel ^ 1] : across.values[channel];
    // Unfused, so that the cache holds the same bits as after the portable append.
    result.values[channel] = __fmul_rn(own.values[channel], read(rotary.cos)) +
                             __fmul_rn(leads_pair ? -partner : partner, read(rotary.sin));
  }
  return result;
}

// A sequence's new keys, and its queries if they turn.
struct NewTokens {
  int first_row, keys, queries;
  int64_t first_position;  // index into Rotary::token_positions

  static FLASH_DEVICE NewTokens of(const AppendArgs& args, int sequence) {
    const Problem& problem = args.forward.problem;
    const Span rows = span_of(problem.queries, sequence);
    const int keys = problem.packed() ? rows.capacity : args.new_keys;
    return {rows.start, keys, args.rotary.dim > 0 ? rows.capacity : 0,
            problem.packed() ? rows.start : int64_t{sequence} * keys};
  }
};

// The sequence that has this row of a packed call. None has if any offset is bad. By the whole
// block.
FLASH_DEVICE int owner_of(const Problem& problem, int row) {
  __shared__ int owner;
  if (threadIdx.x == 0) owner = -1;
  if (!__syncthreads_and(starts_seem_valid(problem, problem.queries, threadIdx.x, kAppendThreads)))
    return -1;
  const int32_t* starts = problem.queries.starts;
  for (int sequence = threadIdx.x; sequence < problem.batch; sequence += kAppendThreads) {
    if (starts[sequence] <= row && row < starts[sequence + 1]) owner = sequence;
  }
  __syncthreads();
  return owner;
}

// Whether the sequence's slots and positions all exist. By the whole block.
FLASH_DEVICE bool fits(const AppendArgs& args, int sequence, NewTokens tokens, int old_end) {
  const CacheLayout& cache = args.forward.cache;
  const Rotary& rotary = args.rotary;
  const int first_slot = cache.first_slots ? cache.first_slots[sequence] : 0;
  bool valid =
      0 <= first_slot && first_slot <= old_end && old_end <= cache.capacity() - tokens.keys;
  if (rotary.token_positions) {
    for (int token = threadIdx.x; token < tokens.keys; token += kAppendThreads) {
      valid &= unsigned(rotary.token_positions[tokens.first_position + token]) < rotary.positions;
    }
    return __syncthreads_and(valid);
  }
  const int span =
      greater(tokens.keys, rotary.queries_advance ? tokens.queries : lesser(tokens.queries, 1));
  return valid && (rotary.dim == 0 || span == 0 || old_end <= rotary.positions - span);
}

// -1 for a sequence that does not fit, which is left alone. One that would end at 0 pads the batch.
FLASH_DEVICE void store_end(const AppendJob& job, int sequence) {
  const NewTokens tokens = NewTokens::of(job.args, sequence);
  const int old_end = job.args.forward.problem.keys.used[sequence];
  const bool valid =
      fits(job.args, sequence, tokens, old_end) || (tokens.keys > 0 && old_end == -tokens.keys);
  if (threadIdx.x == 0) job.ends[sequence] = valid ? old_end + tokens.keys : -1;
}

// `Element` is the type of q and of the new tokens, and `Stored` the cache's.
template <class Element, class Stored>
__global__ void __launch_bounds__(kAppendThreads)
    append_kernel(const __grid_constant__ AppendJob job) {
  const AppendArgs& args = job.args;
  const ForwardArgs& forward = args.forward;
  const Problem& problem = forward.problem;
  // A token's heads are numbered keys first, then values, then queries.
  const int index = blockIdx.y * kAppendThreads + threadIdx.x;
  const int chunk = index % chunks_per_head(problem), head = index / chunks_per_head(problem);
  const int block = blockIdx.x;
  ptx::follow_previous_kernel();
  if (block >= job.token_blocks) {
    if (blockIdx.y == 0) store_end(job, block - job.token_blocks);
    return;
  }

  const int sequence =
      problem.packed() ? owner_of(problem, block) : block / job.tokens_per_sequence;
  if (sequence < 0) return;
  const NewTokens tokens = NewTokens::of(args, sequence);
  const int row = problem.packed() ? block : block % job.tokens_per_sequence;
  const int token = row - tokens.first_row, old_end = problem.keys.used[sequence];
  const bool is_value = problem.kv_heads <= head && head < 2 * problem.kv_heads;
  if (!fits(args, sequence, tokens, old_end)) return;
  if (chunk * kChunk >= (is_value ? problem.value_dim : problem.head_dim)) return;

  const Chunk<Element>* source;
  void* destination;
  float descale = 1.f;
  int position = old_end + token;
  const int query_head = head - 2 * problem.kv_heads;
  if (query_head >= 0) {
    if (query_head >= problem.heads || token >= tokens.queries) return;
    source = chunks_of<Element>(forward.q, sequence, row, query_head);
    destination = chunks_of<Element>(job.rotated_q, sequence, row, query_head);
    if (!args.rotary.queries_advance) position = old_end;
  } else {
    if (token >= tokens.keys || (is_value && !args.v.data)) return;
    const CacheLayout& cache = forward.cache;
    const int page = cache.page_of(sequence, position / cache.page_size);
    if (!cache.has_page(page)) return;  // attention meets the same page, and gives NaN
    const int kv_head = head % problem.kv_heads;
    source = chunks_of<Element>(is_value ? args.v : args.k, sequence, row, kv_head);
    destination = chunks_of<Stored>(is_value ? forward.v : forward.k, page,
                                    position % cache.page_size, kv_head);
    descale = (is_value ? forward.v_descale : forward.k_descale).of(sequence, kv_head);
  }
  if (args.rotary.token_positions)
    position = args.rotary.token_positions[tokens.first_position + token];
  auto* const in_own_type = static_cast<Chunk<Element>*>(destination) + chunk;
  const bool quantises = !std::is_same_v<Element, Stored> && query_head < 0;
  const bool turns = !is_value && chunk * kChunk < args.rotary.dim;
  if (!quantises && !turns) {
    *in_own_type = source[chunk];
  } else if constexpr (!std::is_same_v<Element, Float8>) {
    const Channels channels =
        turns ? rotated(args.rotary, source, chunk, position) : unpacked(source[chunk]);
    if (quantises) {
      static_cast<Chunk<Float8>*>(destination)[chunk] = quantised(channels, descale);
    } else {
      *in_own_type = packed<Element>(channels);
    }
  }
}

auto kernel_for(const AppendArgs& args) {
  const auto [q, kv, out] = args.forward.problem.types;
  if (kv != q && kv != DType::kFloat8) {
    throw std::invalid_argument("the append kernel needs a cache of the queries' type, or of e4m3");
  }
  if (q == DType::kFloat8) {
    if (args.rotary.dim > 0) throw std::invalid_argument("the append kernel rotates no e4m3");
    return append_kernel<Float8, Float8>;
  }
  return with_element(q, [quantises = kv != q]<class Element>(Element) {
    return quantises ? append_kernel<Element, Float8> : append_kernel<Element, Element>;
  });
}

}  // namespace

ForwardArgs enqueue_append(const AppendArgs& args, const Call& call) {
  ForwardArgs forward = args.forward;
  const Problem& problem = forward.problem;
  if (problem.batch == 0) return forward;
  const auto kernel = kernel_for(args);
  const bool rotates = args.rotary.dim > 0;
  const int rows = problem.queries.rows;
  const int tokens_per_sequence = greater(rotates ? rows : 0, args.new_keys);
  const int64_t tokens = problem.packed() ? rows : int64_t{problem.batch} * tokens_per_sequence;
  if (tokens + problem.batch > INT_MAX)
    throw std::invalid_argument("too many tokens for one append");

  AppendJob job{
      args, int(tokens), tokens_per_sequence, {}, call.workspace.take<int32_t>(problem.batch)};
  forward.problem.keys.used = job.ends;
  if (rotates) {
    const int64_t row = int64_t{problem.heads} * problem.head_dim, entry = rows * row;
    void* const rotated =
        call.workspace.take<char>(problem.stored_batch() * entry * bytes_of(problem.types.q));
    forward.q = job.rotated_q = {rotated, problem.packed() ? 0 : entry, row, problem.head_dim};
  }

  const int heads = 2 * problem.kv_heads + (rotates ? problem.heads : 0);
  const dim3 blocks(tokens + problem.batch,
                    ceil_div(heads * chunks_per_head(problem), kAppendThreads));
  if (call.queue) launch(kernel, {blocks, kAppendThreads}, job, *call.queue);
  return forward;
}

}  // namespace flash::cuda::decode
