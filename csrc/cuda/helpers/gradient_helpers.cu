#include "cuda/common/device.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/helpers/gradient_helpers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"

namespace flash::cuda {
namespace {

// Eight lanes share a row of one head, each taking 8 channels in every 64.
constexpr int kThreads = 256, kRowLanes = 8;

struct HeadRow {
  int batch, row, head;
  int64_t index;  // in the order of a contiguous tensor
  int first_channel;
  bool exists;

  FLASH_DEVICE HeadRow(const Problem& problem, int rows, int heads, unsigned block = blockIdx.x) {
    index = (int64_t{block} * kThreads + threadIdx.x) / kRowLanes;
    const int64_t token = index / heads;
    head = index - token * heads;
    batch = token / rows;
    row = token - int64_t{batch} * rows;
    first_channel = threadIdx.x % kRowLanes * 8;
    exists = batch < problem.stored_batch();
  }

  template <class Element>
  FLASH_DEVICE uint4& chunk(const HeadTensor& tensor, int channel) const {
    static_assert(8 * sizeof(Element) == kChunkBytes);
    Element* elements = static_cast<Element*>(tensor.data) + tensor.offset(batch, row, head);
    return *reinterpret_cast<uint4*>(elements + channel);
  }
};

LaunchShape shape_for(const Problem& problem, int rows, int heads, unsigned tensors = 1) {
  const int64_t threads = problem.stored_batch() * rows * heads * kRowLanes;
  return {dim3(ceil_div<int64_t>(threads, kThreads), tensors), kThreads};
}

struct Chunk {
  float values[8] = {};

  FLASH_DEVICE void add(const float* from, float factor) {
    alignas(16) float loaded[8];
    reinterpret_cast<float4*>(loaded)[0] = reinterpret_cast<const float4*>(from)[0];
    reinterpret_cast<float4*>(loaded)[1] = reinterpret_cast<const float4*>(from)[1];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = fmaf(loaded[i], factor, values[i]);
  }

  // An assignment would be compiled to four stores.
  template <class Element>
  FLASH_DEVICE void store(uint4& to) const {
    const auto word = [&](int i) { return pack_pair<Element>(values[i], values[i + 1]); };
    ptx::store_global_chunk(&to, {word(0), word(2), word(4), word(6)});
  }
};

struct QueryJob {
  BackwardArgs args;
  QuerySums sums;
};

template <class Element>
__global__ void __launch_bounds__(kThreads) compute_delta(const __grid_constant__ QueryJob job) {
  const BackwardArgs& args = job.args;
  const Problem& problem = args.problem;
  // From the end, so that L2 is left with what the next kernel starts on.
  const HeadRow at(problem, problem.queries.rows, problem.heads, gridDim.x - 1 - blockIdx.x);
  ptx::follow_previous_kernel();
  if (at.index < QuerySums::stored_rows(problem)) {
    const int quads = job.sums.channels() / 4;
    float4* sums = reinterpret_cast<float4*>(job.sums.data) + at.index * quads;
    for (int i = at.first_channel / 8; i < quads; i += kRowLanes) sums[i] = {};
  }
  const uint32_t present = __ballot_sync(kAllLanes, at.exists);
  if (!at.exists) return;

  const int64_t index = problem.statistic_index(at.batch, at.head, at.row);
  const float lse = args.lse[index], dlse = args.dlse ? args.dlse[index] : 0.f;
  float sum = 0.f;
#pragma unroll 2
  for (int channel = at.first_channel; channel < problem.value_dim; channel += 64) {
    const uint4 out = at.chunk<Element>(args.out, channel),
                dout = at.chunk<Element>(args.dout, channel);
    sum += dot<Element>(out, dout);
  }
  for (int distance = 1; distance < kRowLanes; distance *= 2) {
    sum += __shfl_xor_sync(present, sum, distance);
  }
  if (at.first_channel == 0) args.delta[index] = delta_of(sum, lse, dlse);
}

template <class Element>
__global__ void __launch_bounds__(kThreads) round_query_sums(const __grid_constant__ QueryJob job) {
  const BackwardArgs& args = job.args;
  const Problem& problem = args.problem;
  // From the end, which is what L2 still holds.
  const HeadRow at(problem, problem.queries.rows, problem.heads, gridDim.x - 1 - blockIdx.x);
  ptx::follow_previous_kernel();
  if (!at.exists) return;

  // No block adds to a row that a bad index has poisoned, but its LSE tells.
  const float lse = args.lse[problem.statistic_index(at.batch, at.head, at.row)];
  const float factor = isnan(lse) ? lse : problem.scale;
#pragma unroll 2
  for (int channel = at.first_channel; channel < problem.head_dim; channel += 64) {
    Chunk chunk;
    chunk.add(job.sums.group_at(problem, at.batch, at.head, at.row, channel), factor);
    chunk.store<Element>(at.chunk<Element>(args.dq, channel));
  }
}

struct PartsJob {
  Problem problem;
  int rows, heads, parts;
  struct {
    GradientOutput output;
    int channels;
  } gradients[2];  // by blockIdx.y
};

template <class Element>
__global__ void __launch_bounds__(kThreads) add_partial_sums(const __grid_constant__ PartsJob job) {
  const HeadRow at(job.problem, job.rows, job.heads);
  ptx::follow_previous_kernel();
  if (!at.exists) return;

  const auto [output, channels] = job.gradients[blockIdx.y];
  const float* sums = output.partial_sums + at.index * job.parts * channels;
  for (int channel = at.first_channel; channel < channels; channel += 64) {
    Chunk chunk;
    for (int part = 0; part < job.parts; ++part) chunk.add(sums + part * channels + channel, 1.f);
    chunk.store<Element>(at.chunk<Element>(output.rounded, channel));
  }
}

struct PiecesJob {
  Problem problem;
  PassOutputs outputs;
  LongTiles tiles;
  int tile_rows, parts;
};

// It counts pieces as batch entries, and a tile's first adds them all. blockIdx.y is 0 for dK.
template <class Element>
__global__ void __launch_bounds__(kThreads) add_piece_sums(const __grid_constant__ PiecesJob job) {
  const Problem& problem = job.problem;
  HeadRow at(problem, job.tile_rows, problem.kv_heads);
  const int first = at.batch, row = at.row;
  ptx::follow_previous_kernel();
  if (first >= job.tiles.verdict->pieces) return;
  const auto [tile, index, count] = job.tiles.pieces[first];
  if (index > 0 || tile.row + row >= tile.row_capacity) return;
  at.batch = tile.batch, at.row = tile.row + row;

  const int channels = blockIdx.y == 0 ? problem.head_dim : problem.value_dim;
  const int units = problem.kv_heads * job.parts;
  for (int channel = at.first_channel; channel < channels; channel += 64) {
    Chunk chunk;
    for (int unit = at.head * job.parts; unit < (at.head + 1) * job.parts; ++unit) {
#pragma unroll 4
      for (int piece = first; piece < first + count; ++piece) {
        const int64_t line = (int64_t{piece} * job.tile_rows + row) * units + unit;
        // Read even where it was never written, so that no load waits for another.
        Chunk term;
        term.add(job.outputs.piece_sums[blockIdx.y] + line * channels + channel, 1.f);
        const bool exists = !job.tiles.blocks[piece * units + unit].empty();
#pragma unroll
        for (int i = 0; i < 8; ++i) chunk.values[i] += exists ? term.values[i] : 0.f;
      }
    }
    chunk.store<Element>(at.chunk<Element>(job.outputs.resident[blockIdx.y].rounded, channel));
  }
}

}  // namespace

void begin_backward(const BackwardArgs& args, QuerySums sums, Queue queue) {
  const Problem& problem = args.problem;
  const auto kernel =
      with_element(problem.types.out, [](auto x) { return compute_delta<decltype(x)>; });
  launch(kernel, shape_for(problem, problem.queries.rows, problem.heads), QueryJob{args, sums},
         queue);
}

void finish_query_gradient(const BackwardArgs& args, QuerySums sums, Queue queue) {
  const Problem& problem = args.problem;
  const auto kernel =
      with_element(problem.types.q, [](auto x) { return round_query_sums<decltype(x)>; });
  launch(kernel, shape_for(problem, problem.queries.rows, problem.heads), QueryJob{args, sums},
         queue);
}

void finish_parts(const Problem& problem, bool keys_resident, const PassOutputs& outputs, int parts,
                  Queue queue) {
  PartsJob job{problem, (keys_resident ? problem.keys : problem.queries).rows,
               keys_resident ? problem.kv_heads : problem.heads, parts};
  unsigned count = 0;
  const auto& [score, value] = outputs.resident;
  if (score.partial_sums) job.gradients[count++] = {score, problem.head_dim};
  if (value.partial_sums) job.gradients[count++] = {value, problem.value_dim};
  const auto kernel = with_element(keys_resident ? problem.types.kv : problem.types.q,
                                   [](auto x) { return add_partial_sums<decltype(x)>; });
  launch(kernel, shape_for(problem, job.rows, job.heads, count), job, queue);
}

void finish_pieces(const Problem& problem, const PassOutputs& outputs, const LongTiles& tiles,
                   int tile_rows, int parts, Queue queue) {
  const int threads = tiles.capacity * tile_rows * problem.kv_heads * kRowLanes;
  launch(with_element(problem.types.kv, [](auto x) { return add_piece_sums<decltype(x)>; }),
         {dim3(ceil_div(threads, kThreads), 2), kThreads},
         PiecesJob{problem, outputs, tiles, tile_rows, parts}, queue);
}

}  // namespace flash::cuda
