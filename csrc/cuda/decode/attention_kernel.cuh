// Attention for few queries over many keys, split along the keys (Flash-Decoding: Dao et al.,
// 2023).
//
// A thread block takes one KV head of its worker's pieces. All four warps copy blocks of K and V
// into a pipeline of stages, and one barrier per block says both that the oldest stage has arrived
// and that the one before it is free. The warps divide the tile's rows, and where there are too few
// rows, each block's keys. A whole tile is written out, and a piece of one left for merge_kernel.
#pragma once

#include "core/slots.h"
#include "cuda/common/guessed_lengths.h"
#include "cuda/common/start.cuh"
#include "cuda/decode/warp_attention.cuh"
#include "cuda/host/kernel.h"
#include "cuda/ptx/memory.cuh"

namespace flash::cuda::decode {

// By the whole block, for every head.
template <class Config>
FLASH_DEVICE void fill_row(const ForwardArgs& forward, int sequence, int row, bool poisoned) {
  for (int head = warp(); head < forward.problem.heads; head += kWarps) {
    for (int channel = 4 * lane(); channel < forward.problem.value_dim; channel += 4 * 32) {
      store_padding<typename Config::Output, Config::kUnaligned>(forward, {sequence, row, head},
                                                                 channel, poisoned);
    }
  }
}

// Writes the rows of a packed q that belong to no sequence. If an offset is out of order or range
// that is all of them, as NaN, and the result is false.
template <class Config>
FLASH_DEVICE bool fill_unowned_rows(const ForwardArgs& forward) {
  const Problem& problem = forward.problem;
  const bool valid =
      __syncthreads_and(starts_seem_valid(problem, problem.queries, threadIdx.x, kThreads));
  const int first_owned = valid ? problem.queries.starts[0] : 0;
  const int owned = valid ? problem.queries.starts[problem.batch] - first_owned : 0;
  for (int index = blockIdx.x; index < problem.queries.rows - owned; index += gridDim.x) {
    fill_row<Config>(forward, 0, index < first_owned ? index : index + owned, !valid);
  }
  return valid;
}

// Writes the rows past each sequence's used queries.
template <class Config>
FLASH_DEVICE void fill_unused_rows(const Params& params) {
  const ForwardArgs& forward = params.args;
  for (int sequence = blockIdx.x; sequence < forward.problem.batch; sequence += gridDim.x) {
    const Span queries = span_of(forward.problem.queries, sequence);
    const Span keys = span_of(forward.problem.keys, sequence, forward.cache.first_slots);
    if (!params.plan.share.has(queries.capacity, keys.length)) continue;
    for (int row = queries.length; row < queries.capacity; ++row) {
      fill_row<Config>(forward, sequence, queries.start + row, !(queries.valid && keys.valid));
    }
  }
}

template <class Config>
FLASH_DEVICE void write_piece(const Params& params, const Piece& piece, int kv_head,
                              const WarpResults<Config>& results, bool poisoned) {
  const ForwardArgs& forward = params.args;
  const Plan& plan = params.plan;
  constexpr int kThreadsPerRow = Config::kValueDim / 4;
  static_assert(kThreads % kThreadsPerRow == 0);
  const int channel = threadIdx.x % kThreadsPerRow * 4;
  if (channel >= forward.problem.value_dim) return;
  const int ways = key_ways(piece.tile);
  for (int row = threadIdx.x / kThreadsPerRow; row < piece.tile.rows;
       row += kThreads / kThreadsPerRow) {
    const int first_warp = row / kWarpRows * ways;
    Partial parts[kWarps];
#pragma unroll
    for (int way = 0; way < kWarps; ++way) {
      if (way < ways) parts[way] = results.read(first_warp + way, row % kWarpRows, channel);
    }
    Partial partial = combine(parts);
    if (poisoned) partial.sums.sum = CUDART_NAN_F;
    const StoredPartials stored = partials_of(plan);
    const int index = (piece.first_partial + row) * plan.kv_heads.value() + kv_head;
    if (piece.resumes)
      partial = combine({partial, {results.carried_sums[row], stored.output(index, channel)}});
    if (piece.is_whole && !piece.pauses()) {
      finish<typename Config::Output, Config::kUnaligned>(
          forward, result_row(plan, piece.tile, kv_head, row), channel, partial);
    } else {
      if (channel == 0) stored.sums[index] = partial.sums;
      stored.output(index, channel) = partial.output;
    }
  }
}

template <class Config, class Chore>
FLASH_DEVICE void attend(const Params& params, const Piece& piece, int kv_head, char* shared,
                         Chore while_waiting) {
  static_assert(sizeof(WarpResults<Config>) <= kSharedBytes);
  const uint32_t stages = ptx::shared_address(shared);
  BlockLoader<Config> loader(params, piece, kv_head);
  loader.load_next(stages);

  // The queries arrive with the first block, ahead of the others.
  constexpr int kStepKeys = Config::kStepKeys, kStages = Config::kStages,
                kStageBytes = Config::kStageBytes;
  const int ways = uniform(key_ways(piece.tile));
  const int first_row = first_row_of_warp(piece.tile);
  const int first_step =
      uniform(first_row < piece.tile.rows ? (warp() & (ways - 1)) * kStepKeys : kMaxRows);
  WarpAttention<Config> attention(params, piece, kv_head, first_row);
  // An empty interval may begin anywhere.
  if (first_step < Config::kBlockKeys && !piece.keys.empty())
    attention.expect(piece.keys.begin + first_step);
#pragma unroll
  for (int stage = 1; stage < kStages - 1; ++stage) loader.load_next(stages + stage * kStageBytes);
  while_waiting();
  attention.prepare_queries();

  int stage = 0, free_stage = kStages - 1;
  const int end = uniform(piece.keys.end);
  for (int block = uniform(piece.keys.begin); block < end; block += Config::kBlockKeys) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    loader.load_next(stages + free_stage * kStageBytes);
    const int keys = lesser(end - block, Config::kBlockKeys);
#pragma unroll 1
    for (int key = first_step; key < keys; key += ways * kStepKeys) {
      attention.step(stages + stage * kStageBytes, block, key);
      attention.expect(block + key + lesser(ways * kStepKeys, Config::kBlockKeys));
    }
    free_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }

  auto& results = *reinterpret_cast<WarpResults<Config>*>(shared);
  const bool poisoned = __syncthreads_or(piece.poisoned || loader.met_bad_page());
  attention.publish(results, piece.tile.rows - first_row);
  if (piece.resumes && threadIdx.x < piece.tile.rows) {
    const int row = piece.first_partial + threadIdx.x;
    results.carried_sums[threadIdx.x] =
        params.plan.sums[row * params.plan.kv_heads.value() + kv_head];
  }
  __syncthreads();
  write_piece(params, piece, kv_head, results, poisoned);
}

// Keeps DRAM busy while the previous kernel ends. L2 is coherent, so nothing can go stale, and a
// piece that was a wrong guess only wastes the effort.
template <class Config>
FLASH_DEVICE void prefetch_first_blocks(const Params& params, const Piece& piece, int kv_head) {
  using Element = typename Config::KeyValue;
  constexpr int kLineChannels = kLineBytes / sizeof(Element);
  const ForwardArgs& forward = params.args;
  const int end =
      lesser(piece.keys.end, piece.keys.begin + params.plan.prefetched_blocks * Config::kBlockKeys);
  for (int key = piece.keys.begin + threadIdx.x; key < end; key += kThreads) {
    const auto [entry, row] = params.plan.page_size.divide(key);
    const int page = forward.cache.page_of(piece.tile.sequence, entry);
    const auto prefetch = [&, row = row](const HeadTensor& tensor, int channels) {
      const auto* first =
          static_cast<const Element*>(tensor.data) + tensor.offset(page, row, kv_head);
      for (int channel = 0; channel < channels; channel += kLineChannels) {
        ptx::prefetch_line(first + channel);
      }
    };
    if (!forward.cache.has_page(page)) continue;
    prefetch(forward.k, forward.problem.head_dim);
    prefetch(forward.v, forward.problem.value_dim);
  }
}

// Writes the rows that no piece has. False if that was all of them.
template <class Config>
FLASH_DEVICE bool fill_other_rows(const Params& params) {
  const Problem& problem = params.args.problem;
  if (problem.packed() && !fill_unowned_rows<Config>(params.args)) return false;
  if (problem.queries.used) fill_unused_rows<Config>(params);
  return true;
}

template <class Config>
__global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared[];
  // In shared memory, because the widest heads leave no registers for them.
  __shared__ Run run;
  __shared__ Piece piece, next_piece;
  __shared__ bool has_next;
  __shared__ int32_t few_lengths[GuessedLengths::kMostSequences];
  __shared__ int discarded[kWarps];
  const Problem& problem = params.args.problem;
  const auto [worker, kv_head] = params.plan.kv_heads.divide(blockIdx.x);
  // A copy in the stages serves only to find the first piece.
  const bool guesses = params.plan.guesses,
             are_few = problem.batch <= GuessedLengths::kMostSequences;
  int32_t* const lengths = are_few ? few_lengths : reinterpret_cast<int32_t*>(shared);
  const Schedule<Config> opening(params, guesses ? lengths : nullptr, worker, kv_head == 0);
  const Schedule<Config> schedule(params, guesses && are_few ? few_lengths : nullptr, worker,
                                  kv_head == 0);
  const auto have_lengths_changed = [&] {
    return problem.keys.used &&
           __syncthreads_or(read_lengths(problem, lengths, threadIdx.x, kThreads));
  };
  touch_parameters(params, discarded);
  if (guesses) {
    have_lengths_changed();
  } else {
    ptx::follow_previous_kernel();
    if (!fill_other_rows<Config>(params)) {
      if (threadIdx.x == 0) schedule.cancel_job();
      return;
    }
  }

  bool has_piece;
  for (bool is_guess = guesses;; is_guess = false) {
    if (warp() == 0) {
      const Run whole_run = opening.find_run();
      if (lane() == 0) run = whole_run;
    }
    has_piece = __syncthreads_or(threadIdx.x == 0 && opening.take_piece(run, piece));
    if (!is_guess) break;
    if (has_piece && piece.read_once) prefetch_first_blocks<Config>(params, piece, kv_head);
    ptx::follow_previous_kernel();
    if (!have_lengths_changed()) break;
  }
  if (threadIdx.x == 0) schedule.prepare_job();
  __syncwarp();

  while (has_piece) {
    attend<Config>(params, piece, kv_head, shared, [&] {
      if (threadIdx.x == 0) {
        schedule.file_job(run, piece);
        has_next = schedule.take_piece_after(piece, run, next_piece);
      }
      __syncwarp();
    });
    if (!has_next) break;
    __syncthreads();  // before the piece and the results are overwritten
    if (threadIdx.x == 0) piece = next_piece;
    __syncthreads();
  }
}

template <class Config>
Kernel describe_decode() {
  return {Config::kRow,
          {.function = reinterpret_cast<const void*>(attention_kernel<Config>),
           .tile_rows = kTileRows,
           .block_columns = Config::kBlockKeys,
           .threads = kThreads,
           .shared_bytes = kSharedBytes}};
}

}  // namespace flash::cuda::decode
