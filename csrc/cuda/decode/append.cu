// Rotates the queries and new keys, and writes keys and values to the cache.
//
// A thread takes eight channels of one head of q, k or v, and a block those of one token. One more
// block for each sequence stores its new end.
#include <climits>
#include <stdexcept>

#include "core/slots.h"
#include "cuda/common/fragment.cuh"
#include "cuda/decode/launch.h"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda::decode {
namespace {

constexpr int kAppendThreads = 128;
constexpr int kChunk = 8;

struct alignas(16) Chunk {
  uint32_t words[kChunk / 2];
};

struct AppendJob {
  AppendArgs args;
  int token_blocks, tokens_per_sequence;  // the latter unless packed
  HeadTensor rotated_q;                   // null without rotation
  int32_t* ends;
};

// A token's heads are numbered keys first, then values, then queries.
FLASH_INLINE int chunks_per_head(const Problem& problem) {
  return greater(problem.head_dim, problem.value_dim) / kChunk;
}

template <class Element>
FLASH_DEVICE Chunk* chunks_of(const HeadTensor& tensor, int entry, int row, int head) {
  static_assert(kChunk * sizeof(Element) == sizeof(Chunk));
  return reinterpret_cast<Chunk*>(static_cast<Element*>(tensor.data) +
                                  tensor.offset(entry, row, head));
}

template <class Element>
FLASH_DEVICE float channel_of(const Chunk& chunk, int channel) {
  const float2 pair = unpack_pair<Element>(chunk.words[channel / 2]);
  return channel % 2 ? pair.y : pair.x;
}

template <class Element>
FLASH_DEVICE Chunk rotated(const Rotary& rotary, const Chunk* head, int chunk, int position) {
  const Chunk own = head[chunk];
  if (chunk * kChunk >= rotary.dim) return own;
  const int half_chunks = rotary.dim / 2 / kChunk;
  const bool in_first_half = chunk < half_chunks;
  const Chunk across = head[in_first_half ? chunk + half_chunks : chunk - half_chunks];
  const int64_t first_angle =
      int64_t{position} * (rotary.dim / 2) +
      (rotary.interleaved ? chunk * kChunk / 2 : chunk % half_chunks * kChunk);
  const auto turn = [&](int channel) {
    const int64_t angle = first_angle + (rotary.interleaved ? channel / 2 : channel);
    const auto read = [&](const void* table) {
      return rotary.is_float32 ? static_cast<const float*>(table)[angle]
                               : float(static_cast<const Element*>(table)[angle]);
    };
    const bool leads_pair = rotary.interleaved ? channel % 2 == 0 : in_first_half;
    const float partner = rotary.interleaved ? channel_of<Element>(own, channel ^ 1)
                                             : channel_of<Element>(across, channel);
    // Unfused, so that the cache holds the same bits as after the portable append.
    return __fmul_rn(channel_of<Element>(own, channel), read(rotary.cos)) +
           __fmul_rn(leads_pair ? -partner : partner, read(rotary.sin));
  };
  Chunk result;
#pragma unroll
  for (int word = 0; word < kChunk / 2; ++word) {
    result.words[word] = pack_pair<Element>(turn(2 * word), turn(2 * word + 1));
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

template <class Element>
__global__ void __launch_bounds__(kAppendThreads)
    append_kernel(const __grid_constant__ AppendJob job) {
  const AppendArgs& args = job.args;
  const ForwardArgs& forward = args.forward;
  const Problem& problem = forward.problem;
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

  const Chunk* source;
  Chunk* destination;
  int position = old_end + token;
  if (const int query_head = head - 2 * problem.kv_heads; query_head >= 0) {
    if (query_head >= problem.heads || token >= tokens.queries) return;
    source = chunks_of<Element>(forward.q, sequence, row, query_head);
    destination = chunks_of<Element>(job.rotated_q, sequence, row, query_head);
    if (!args.rotary.queries_advance) position = old_end;
  } else {
    if (token >= tokens.keys) return;
    const CacheLayout& cache = forward.cache;
    const int page = cache.page_of(sequence, position / cache.page_size);
    if (!cache.has_page(page)) return;  // attention meets the same page, and gives NaN
    const int kv_head = head % problem.kv_heads;
    source = chunks_of<Element>(is_value ? args.v : args.k, sequence, row, kv_head);
    destination = chunks_of<Element>(is_value ? forward.v : forward.k, page,
                                     position % cache.page_size, kv_head);
  }
  if (args.rotary.token_positions)
    position = args.rotary.token_positions[tokens.first_position + token];
  destination[chunk] =
      is_value ? source[chunk] : rotated<Element>(args.rotary, source, chunk, position);
}

}  // namespace

ForwardArgs enqueue_append(const AppendArgs& args, const Call& call) {
  ForwardArgs forward = args.forward;
  const Problem& problem = forward.problem;
  if (problem.batch == 0) return forward;
  if (problem.types.q != problem.types.kv) {
    throw std::invalid_argument("the append kernel needs queries of the cache's type");
  }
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
  const auto kernel =
      with_element(problem.types.kv, [](auto x) { return append_kernel<decltype(x)>; });
  if (call.queue) launch(kernel, {blocks, kAppendThreads}, job, *call.queue);
  return forward;
}

}  // namespace flash::cuda::decode
