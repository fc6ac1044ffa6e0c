// A bias's gradient is dS, summed over all that share the bias: batch entries, heads or queries.
//
// A thread block holds one patch of the gradient in registers, and takes S and dP again for each of
// those terms. Two GEMMs cost less than sending every term to memory, leave the backward its single
// pass, and fix the order of the sum. Where patches are few, several thread blocks divide the
// terms, and a second kernel adds their parts.
#include <stdexcept>

#include "cuda/bias/gradient.h"
#include "cuda/bias/gradient_elements.cuh"
#include "cuda/bias/patches.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/tensor_maps.h"

namespace flash::cuda::bias {
namespace {

constexpr int kPartThreads = 256;

struct PartsJob {
  const float* parts;
  ScoreTensor total;
  int64_t size;
  int count;
};

__global__ void add_parts(const __grid_constant__ PartsJob job) {
  const int64_t index = int64_t{blockIdx.x} * kPartThreads + threadIdx.x;
  ptx::follow_previous_kernel();
  if (index >= job.size) return;
  float total = 0.f;
#pragma unroll 8
  for (int part = 0; part < job.count; ++part) total += job.parts[part * job.size + index];
  store_element(job.total, index, total);
}

// Into how many parts to divide the terms. More waves waste less of the last one.
int parts_for(int64_t patches, int terms, int multiprocessors) {
  constexpr int kMostWaves = 4, kPatchCost = 2;  // the latter in terms
  const auto time = [&](int parts) {
    return ceil_div<int64_t>(patches * parts, multiprocessors) *
           (ceil_div(terms, parts) + kPatchCost);
  };
  int best = 1;
  for (int parts = 2; parts <= terms && patches * parts <= kMostWaves * multiprocessors; ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

// How many of a column's `runs` patches make a strip. Its keys take as long to load as one patch
// does. Under a band strips differ in cost, so they are kept short enough to even out.
int strip_runs_for(const Problem& problem, int64_t columns, int runs, int multiprocessors) {
  constexpr int kLongest = 32, kLongestUnderBand = 4;
  const auto time = [&](int length) {
    return ceil_div<int64_t>(columns * ceil_div(runs, length), multiprocessors) * (length + 1);
  };
  const int longest = lesser(runs, has_band(problem) ? kLongestUnderBand : kLongest);
  int best = 1;
  for (int length = 2; length <= longest; ++length) {
    if (time(length) < time(best)) best = length;
  }
  return best;
}

}  // namespace

void enqueue_gradient(const BackwardArgs& args, bool has_wgmma, const Call& call) {
  const Problem& problem = args.problem;
  const ScoreTensor& dbias = args.dbias;
  if (dbias.key_stride == 0 && problem.keys.rows > 1) {
    throw std::invalid_argument("the gradient of a bias that all keys share follows from delta");
  }
  const int channels = greater(problem.head_dim, problem.value_dim);
  const bool on_wgmma = has_wgmma && channels <= kSm90LargestHead;
  const bool has_only_bias = !features_of(problem).without({Feature::kBias}).has_any(kScoreOptions);
  const bool is_staged = on_wgmma && has_only_bias && !problem.keys.segment_ids &&
                         !problem.mask.cells && sm90::bias_suits_tma(problem);
  const int patch_keys = is_staged ? kStagedPatchKeys : kBlockKeys;
  const int runs = ceil_div(problem.queries.rows, kPatchQueries),
            key_runs = ceil_div(problem.keys.rows, patch_keys);
  const int own_batches = dbias.batch_stride ? problem.batch : 1,
            own_heads = dbias.head_stride ? problem.heads : 1,
            own_runs = dbias.query_stride ? runs : 1;
  const int64_t slices = int64_t{own_batches} * own_heads, patches = slices * own_runs * key_runs,
                terms = int64_t{problem.batch} * problem.heads * runs / (slices * own_runs);
  if (greater(patches, terms) > kMaxRows) {
    throw std::invalid_argument("the bias's gradient has over 2^29 tiles; split the batch");
  }
  const int multiprocessors = call.device.multiprocessors;
  const int parts = parts_for(patches, terms, multiprocessors);
  const bool keeps_keys = on_wgmma && parts == 1 && terms <= sm90_key_stages(channels);
  const int strip_runs =
      keeps_keys ? strip_runs_for(problem, slices * key_runs, own_runs, multiprocessors) : 1;
  const int strips_down = ceil_div(own_runs, strip_runs);

  const int stored_parts = parts * (dbias.query_stride ? 1 : kPatchWarps);
  const int64_t size = slices * (dbias.query_stride ? problem.queries.rows : 1) * problem.keys.rows;
  ScoreTensor stored = dbias;
  if (stored_parts > 1) {
    stored.data = call.workspace.take<float>(stored_parts * size);
    stored.dtype = DType::kFloat32;
  }
  if (!call.queue) return;

  const GradientJob job{.args = args,
                        .strips = int(parts * slices * strips_down * key_runs),
                        .strip_runs = strip_runs,
                        .runs = own_runs,
                        .patch_keys = patch_keys,
                        .place_count = Divisor(slices * strips_down),
                        .key_runs = Divisor(key_runs),
                        .places = {Divisor(strips_down), Divisor(own_heads)},
                        .terms = {Divisor(runs / own_runs), Divisor(problem.heads / own_heads)},
                        .term_count = int(terms),
                        .terms_per_part = ceil_div(int(terms), parts),
                        .group = Divisor(problem.group()),
                        .has_only_bias = has_only_bias,
                        .parts = stored,
                        .part_size = size};
  if (on_wgmma) {
    launch_sm90_gradient(job, multiprocessors, *call.queue);
  } else {
    launch_sm80_gradient(job, *call.queue);
  }
  if (stored_parts == 1) return;
  launch(add_parts, {dim3(ceil_div<int64_t>(size, kPartThreads)), kPartThreads},
         PartsJob{static_cast<const float*>(stored.data), dbias, size, stored_parts}, *call.queue);
}

}  // namespace flash::cuda::bias
