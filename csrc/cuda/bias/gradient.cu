// A bias's gradient is dS, summed over all that share the bias: batch entries, heads or queries.
//
// A thread block holds one patch of the gradient in registers, and takes S and dP again for each of
// those terms. Two GEMMs cost less than sending every term to memory, leave the backward its single
// pass, and fix the order of the sum. Where patches are few, several thread blocks divide the
// terms, and a second kernel adds their parts.
#include <stdexcept>

#include "core/blocks.h"
#include "core/sequence.h"
#include "cuda/bias/gradient.h"
#include "cuda/common/score_options.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/gemm.cuh"

namespace flash::cuda::bias {
namespace {

constexpr int kPatchWarps = 8, kPatchThreads = 32 * kPatchWarps;
constexpr int kPatchQueries = 16 * kPatchWarps, kPatchKeys = 64;
// Heads of any size pass through in slices of channels.
constexpr int kSliceChannels = 32, kSliceStages = 3;

// A number as (batch entry, head, run of queries).
struct Places {
  Divisor runs, heads;

  struct Place {
    int batch, head, run;
  };
  FLASH_DEVICE Place operator[](int number) const {
    const auto [slice, run] = runs.divide(number);
    const auto [batch, head] = heads.divide(slice);
    return {batch, head, run};
  }
};

struct GradientJob {
  BackwardArgs args;
  // Each of the three counts either among the patches or among their terms.
  Places patches, terms;
  Divisor key_runs, group;
  int term_count, terms_per_part, slices;
  bool has_only_bias;  // of the score options
  float* parts;        // each laid out like the gradient. The only one is the gradient itself.
  int64_t part_size;
};

// One (batch entry, head, run of queries) that shares a patch. Its addresses take longer to work
// out than its GEMMs do to run, so each thread prepares one term for all.
struct alignas(16) Term {
  const char *q, *dout, *k, *v;  // the patch's first rows
  int queries, keys;             // that exist from there on
  int batch, head;
  int64_t first_statistic;
  int first_query;
  bool is_full;  // so that it needs no mask
};

template <class Element>
struct PatchStorage {
  struct Slices {
    sm80::SharedTile<Element, kPatchQueries, kSliceChannels> q, dout;
    sm80::SharedTile<Element, kPatchKeys, kSliceChannels> k, v;
  } stages[kSliceStages];
  Term terms[kPatchThreads];
  OptionValues<kPatchKeys, false> options[kPatchWarps];
};

template <class Element>
class Patch {
  using Scores = Fragment<kPatchKeys>;
  using Block = ScoreBlock<kPatchKeys, false>;

 public:
  FLASH_DEVICE Patch(const GradientJob& job, PatchStorage<Element>& shared)
      : job_(job),
        problem_(job.args.problem),
        shared_(shared),
        place_(job.patches[job.key_runs.divide(blockIdx.x).quotient]),
        first_key_(job.key_runs.divide(blockIdx.x).remainder * kPatchKeys) {}

  FLASH_DEVICE void run() {
    Scores sum{};
    const int first = blockIdx.y * job_.terms_per_part;
    const int end = is_visible() ? lesser(first + job_.terms_per_part, job_.term_count) : first;
    for (int term = first; term < end; term += kPatchThreads) {
      __syncthreads();
      term_count_ = lesser(end - term, kPatchThreads);
      if (threadIdx.x < term_count_) shared_.terms[threadIdx.x] = describe(term + threadIdx.x);
      __syncthreads();
      add_terms(sum);
    }
    float* const to = job_.parts + place_.batch * job_.args.dbias.batch_stride +
                      place_.head * job_.args.dbias.head_stride + first_key_ + lane_column();
    if (job_.args.dbias.query_stride == 0) {
      store_column_sums(sum, to + (blockIdx.y * kPatchWarps + warp()) * job_.part_size);
    } else {
      store(sum, to + blockIdx.y * job_.part_size);
    }
  }

 private:
  static FLASH_DEVICE int warp() { return threadIdx.x / 32; }

  FLASH_DEVICE Tile whole_tile() const {
    const int queries = problem_.queries.rows;
    return {place_.batch, place_.run * kPatchQueries, 0, queries, queries, 0, problem_.keys.rows};
  }

  // In any term, as far as sizes tell.
  FLASH_DEVICE bool is_visible() const {
    if (problem_.queries.used || problem_.keys.used || job_.terms.runs.value() > 1) return true;
    const Tile tile = whole_tile();
    return !Sight::of(band_of(problem_, tile, false), tile.row, kPatchQueries)
                .is_hidden(first_key_, kPatchKeys);
  }

  FLASH_DEVICE Term describe(int number) const {
    const auto [later_batch, later_head, later_run] = job_.terms[number];
    const int batch = place_.batch + later_batch, head = place_.head + later_head;
    const int kv_head = job_.group.divide(head).quotient;
    const int query = (place_.run + later_run) * kPatchQueries;
    const Band band = make_band(problem_, span_of(problem_.queries, batch).length,
                                span_of(problem_.keys, batch).length, /*takes_chunks=*/true);
    const auto rows = [&](const HeadTensor& tensor, int row, int head) {
      return static_cast<const char*>(tensor.data) +
             tensor.offset(batch, row, head) * int{sizeof(Element)};
    };
    return {.q = rows(job_.args.q, query, head),
            .dout = rows(job_.args.dout, query, head),
            .k = rows(job_.args.k, first_key_, kv_head),
            .v = rows(job_.args.v, first_key_, kv_head),
            .queries = band.rows - query,
            .keys = band.columns - first_key_,
            .batch = batch,
            .head = head,
            .first_statistic = problem_.statistic_index(batch, head, query),
            .first_query = query,
            .is_full = !problem_.keys.segment_ids && !problem_.mask.cells &&
                       query + kPatchQueries <= band.rows &&
                       Sight::of(band, query, kPatchQueries).is_full(first_key_, kPatchKeys)};
  }

  FLASH_DEVICE void add_terms(Scores& sum) {
    loaded_term_ = loaded_slice_ = 0;
#pragma unroll 1
    for (int stage = 0; stage < kSliceStages - 1; ++stage) load_next(stage);
    Statistics next = statistics_of(shared_.terms[0]);
    Scores bias{};
    Block(problem_, whole_tile(), place_.head, 16 * warp(), first_key_).add_bias(bias, 1.f);

    for (int term = 0, stage = 0, free_stage = kSliceStages - 1; term < term_count_; ++term) {
      const Statistics statistics = next;
      next = statistics_of(shared_.terms[lesser(term + 1, term_count_ - 1)]);
      Scores scores[1] = {}, gradients[1] = {};
#pragma unroll 1
      for (int slice = 0; slice < job_.slices; ++slice) {
        ptx::wait_for_copies<kSliceStages - 2>();
        __syncthreads();
        load_next(free_stage);
        const auto& slices = shared_.stages[stage];
        multiply_add(scores, slices.q, slices.k);
        multiply_add(gradients, slices.dout, slices.v);
        free_stage = stage;
        stage = stage + 1 == kSliceStages ? 0 : stage + 1;
      }
      add_term(sum, scores[0], gradients[0], bias, shared_.terms[term], statistics);
    }
  }

  template <class Left, class Right>
  static FLASH_DEVICE void multiply_add(Scores (&sum)[1], const Left& left, const Right& right) {
    using sm80::Over;
    sm80::multiply_add<Element, kSliceChannels>(
        sum, sm80::left_operand<Over::kColumns>(left, 16 * warp()),
        sm80::right_operand<Over::kColumns>(right));
  }

  // Commits a group even after the last slice, so that waiting can count groups.
  FLASH_DEVICE void load_next(int stage) {
    if (loaded_term_ < term_count_) {
      const Term& term = shared_.terms[loaded_term_];
      const int channel = loaded_slice_ * kSliceChannels;
      const auto load = [&](auto& to, const char* first, const HeadTensor& tensor, int rows,
                            int channels) {
        const sm80::StridedRows from(first + channel * sizeof(Element),
                                     tensor.row_stride * sizeof(Element), {0, rows});
        to.template load<kPatchThreads>(from, channels - channel);
      };
      auto& slices = shared_.stages[stage];
      load(slices.q, term.q, job_.args.q, term.queries, problem_.head_dim);
      load(slices.k, term.k, job_.args.k, term.keys, problem_.head_dim);
      load(slices.dout, term.dout, job_.args.dout, term.queries, problem_.value_dim);
      load(slices.v, term.v, job_.args.v, term.keys, problem_.value_dim);
      if (++loaded_slice_ == job_.slices) loaded_slice_ = 0, ++loaded_term_;
    }
    ptx::commit_copies();
  }

  struct Statistics {
    RowValues<float> lse, delta;
  };

  // For one of the lane's two rows. It is 0 in a row that does not exist.
  static FLASH_DEVICE float statistic(const float* values, const Term& term, int half) {
    const int row = 16 * warp() + lane_row() + 8 * half;
    return row < term.queries ? (values + term.first_statistic)[row] : 0.f;
  }

  FLASH_DEVICE Statistics statistics_of(const Term& term) const {
    const auto of_rows = [&](const float* values) {
      return RowValues<float>{{statistic(values, term, 0), statistic(values, term, 1)}};
    };
    return {of_rows(job_.args.lse), of_rows(job_.args.delta)};
  }

  // The bias comes after the softcap, so the cap's derivative has no part in this dS.
  FLASH_DEVICE void add_term(Scores& sum, Scores& scores, Scores& gradients, const Scores& bias,
                             const Term& term, const Statistics& statistics) const {
    const RowValues<float>& lse = statistics.lse;
    const bool extreme =
        __any_sync(kAllLanes, is_extreme(lse.values[0]) || is_extreme(lse.values[1]));
    if (term.is_full && job_.has_only_bias && !extreme) {
      const RowValues<float> offsets{
          {exponent_offset(lse.values[0]), exponent_offset(lse.values[1])}};
      sum.each([&](float& total, Slot at) {
        const float logit = fmaf(scores[at], problem_.scale, bias[at]);
        const float weight = ptx::exp2(fmaf(logit, kLog2e, offsets[at]));
        total = fmaf(weight, gradients[at] - statistics.delta[at], total);
      });
      return;
    }

    const int queries = term.first_query + term.queries;
    const Tile tile{term.batch, term.first_query, 0, queries, queries, 0, first_key_ + term.keys};
    const Block block(problem_, tile, term.head, 16 * warp(), first_key_);
    auto& options = shared_.options[warp()];
    options.prepare(problem_, tile, {.column = first_key_, .head = term.head});
    __syncwarp();
    const float scale = cap_and_add_alibi(scores, block, problem_, options, [](Slot, float) {});
    scores.each([&](float& score, Slot at) { score = fmaf(score, scale, bias[at]); });
    if (!term.is_full) block.mask(scores, MaskSources::all_of(problem_));
    if (problem_.rng_state) block.drop(gradients, options.row_stream, options.column_keys);
    SoftmaxRecomputation<kPatchKeys> softmax;
    softmax.prepare(
        scores, 1.f, statistics.lse,
        [&](Slot at) { return statistic(job_.args.residues, term, at.half); }, extreme);
    sum.each([&](float& total, Slot at) {
      const float excess = fmaf(gradients[at], problem_.keep_scale, -statistics.delta[at]);
      total = fmaf(softmax.probability(scores, at), excess, total);
    });
  }

  // `to` is the lane's first column in row 0.
  FLASH_DEVICE void store(Scores& sum, float* to) const {
    const int keys = problem_.keys.rows, left = keys - first_key_ - lane_column();
    const int first_row = place_.run * kPatchQueries + 16 * warp() + lane_row();
    const bool in_pairs = keys % 2 == 0;
    sum.each([&](float value, Slot at) {
      const int row = first_row + 8 * at.half;
      if (row >= problem_.queries.rows || at.column >= left) return;
      float* const element = to + int64_t{row} * keys + at.column;
      if (!in_pairs) {
        *element = value;
      } else if (at.column % 2 == 0) {
        *reinterpret_cast<float2*>(element) = {value, sum.values[at.index + 1]};
      }
    });
  }

  // Of a gradient that the queries share, each warp leaves a part.
  FLASH_DEVICE void store_column_sums(Scores& sum, float* to) const {
    const int left = problem_.keys.rows - first_key_ - lane_column();
    sum.each([&](float value, Slot at) {
      if (at.half == 1) return;
      value += sum.values[at.index + 2];
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        value += __shfl_xor_sync(kAllLanes, value, distance);
      }
      if (lane_row() == 0 && at.column < left) to[at.column] = value;
    });
  }

  const GradientJob& job_;
  const Problem& problem_;
  PatchStorage<Element>& shared_;
  const Places::Place place_;
  const int first_key_;
  int term_count_;                  // in shared memory
  int loaded_term_, loaded_slice_;  // the next to be loaded
};

template <class Element>
__global__ void __launch_bounds__(kPatchThreads, 1)
    bias_gradient_kernel(const __grid_constant__ GradientJob job) {
  ptx::follow_previous_kernel();
  Patch<Element>(job, ptx::dynamic_shared<PatchStorage<Element>>()).run();
}

struct PartsJob {
  const float* parts;
  float* total;
  int64_t size;
  int count;
};

__global__ void add_parts(const __grid_constant__ PartsJob job) {
  const int64_t index = int64_t{blockIdx.x} * kPatchThreads + threadIdx.x;
  ptx::follow_previous_kernel();
  if (index >= job.size) return;
  float total = 0.f;
#pragma unroll 8
  for (int part = 0; part < job.count; ++part) total += job.parts[part * job.size + index];
  job.total[index] = total;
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

}  // namespace

void enqueue_gradient(const BackwardArgs& args, const Call& call) {
  const Problem& problem = args.problem;
  const ScoreTensor& dbias = args.dbias;
  if (dbias.key_stride == 0 && problem.keys.rows > 1) {
    throw std::invalid_argument("the gradient of a bias that all keys share follows from delta");
  }
  const int runs = ceil_div(problem.queries.rows, kPatchQueries),
            key_runs = ceil_div(problem.keys.rows, kPatchKeys);
  const int own_batches = dbias.batch_stride ? problem.batch : 1,
            own_heads = dbias.head_stride ? problem.heads : 1,
            own_runs = dbias.query_stride ? runs : 1;
  const int64_t places = int64_t{own_batches} * own_heads * own_runs, patches = places * key_runs,
                terms = int64_t{problem.batch} * problem.heads * runs / places;
  if (greater(patches, terms) > kMaxRows) {
    throw std::invalid_argument("the bias's gradient has over 2^29 tiles; split the batch");
  }
  const int parts = parts_for(patches, terms, call.device.multiprocessors);
  const int stored_parts = parts * (dbias.query_stride ? 1 : kPatchWarps);
  const int64_t size = int64_t{own_batches} * own_heads *
                       (dbias.query_stride ? problem.queries.rows : 1) * problem.keys.rows;
  float* const total = static_cast<float*>(dbias.data);
  const GradientJob job{
      .args = args,
      .patches = {Divisor(own_runs), Divisor(own_heads)},
      .terms = {Divisor(runs / own_runs), Divisor(problem.heads / own_heads)},
      .key_runs = Divisor(key_runs),
      .group = Divisor(problem.group()),
      .term_count = int(terms),
      .terms_per_part = ceil_div(int(terms), parts),
      .slices = ceil_div(greater(problem.head_dim, problem.value_dim), kSliceChannels),
      .has_only_bias = !features_of(problem).without({Feature::kBias}).has_any(kScoreOptions),
      .parts = stored_parts > 1 ? call.workspace.take<float>(stored_parts * size) : total,
      .part_size = size};
  if (!call.queue) return;

  launch(with_element(problem.types.q, [](auto x) { return bias_gradient_kernel<decltype(x)>; }),
         {dim3(patches, parts), kPatchThreads, sizeof(PatchStorage<Half>)}, job, *call.queue);
  if (stored_parts == 1) return;
  launch(add_parts, {dim3(ceil_div<int64_t>(size, kPatchThreads)), kPatchThreads},
         PartsJob{job.parts, total, size, stored_parts}, *call.queue);
}

}  // namespace flash::cuda::bias
