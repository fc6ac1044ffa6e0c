// A bias's gradient on mma.sync: a thread block for each patch.
#include "cuda/bias/terms.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/gemm.cuh"

namespace flash::cuda::bias {
namespace {

constexpr int kPatchThreads = 32 * kPatchWarps;
// Heads of any size pass through in slices of channels.
constexpr int kSliceChannels = 32, kSliceStages = 3;

// A term's addresses take longer to work out than its GEMMs do to run, so each thread prepares one
// term for all.
struct alignas(16) LocatedTerm : Term {
  const char *q, *dout, *k, *v;  // the patch's first rows
};

template <class Element>
struct PatchStorage {
  struct Slices {
    sm80::SharedTile<Element, kPatchQueries, kSliceChannels> q, dout;
    sm80::SharedTile<Element, kBlockKeys, kSliceChannels> k, v;
  } stages[kSliceStages];
  LocatedTerm terms[kPatchThreads];
  Options options[kPatchWarps];
};

template <class Element>
class PatchSum {
 public:
  FLASH_DEVICE PatchSum(const GradientJob& job, PatchStorage<Element>& shared)
      : job_(job),
        problem_(job.args.problem),
        shared_(shared),
        patch_(first_patch_of(job, blockIdx.x)),
        slices_(ceil_div(greater(problem_.head_dim, problem_.value_dim), kSliceChannels)) {}

  FLASH_DEVICE void run() {
    Scores sum{};
    const Interval terms = terms_of(job_, patch_);
    for (int term = terms.begin; term < terms.end; term += kPatchThreads) {
      __syncthreads();
      term_count_ = lesser(terms.end - term, kPatchThreads);
      if (threadIdx.x < term_count_) shared_.terms[threadIdx.x] = locate(term + threadIdx.x);
      __syncthreads();
      add_terms(sum);
    }
    store_sum(sum, job_, patch_, warp(), patch_.first_key);
  }

 private:
  static FLASH_DEVICE int warp() { return threadIdx.x / 32; }

  FLASH_DEVICE LocatedTerm locate(int number) const {
    const Term term = describe_term(job_, patch_, number);
    const int kv_head = job_.group.divide(term.head).quotient;
    const auto rows = [&](const HeadTensor& tensor, int row, int head) {
      return static_cast<const char*>(tensor.data) +
             tensor.offset(term.batch, row, head) * int{sizeof(Element)};
    };
    return {term, rows(job_.args.q, term.first_query, term.head),
            rows(job_.args.dout, term.first_query, term.head),
            rows(job_.args.k, patch_.first_key, kv_head),
            rows(job_.args.v, patch_.first_key, kv_head)};
  }

  FLASH_DEVICE void add_terms(Scores& sum) {
    loaded_term_ = loaded_slice_ = 0;
#pragma unroll 1
    for (int stage = 0; stage < kSliceStages - 1; ++stage) load_next(stage);
    Statistics next = statistics_of(shared_.terms[0]);
    const Scores bias = gather_bias(problem_, patch_, warp(), patch_.first_key);

    for (int term = 0, stage = 0, free_stage = kSliceStages - 1; term < term_count_; ++term) {
      const Statistics statistics = next;
      next = statistics_of(shared_.terms[lesser(term + 1, term_count_ - 1)]);
      Scores scores[1] = {}, gradients[1] = {};
#pragma unroll 1
      for (int slice = 0; slice < slices_; ++slice) {
        ptx::wait_for_copies<kSliceStages - 2>();
        __syncthreads();
        load_next(free_stage);
        const auto& slices = shared_.stages[stage];
        multiply_add(scores, slices.q, slices.k);
        multiply_add(gradients, slices.dout, slices.v);
        free_stage = stage;
        stage = stage + 1 == kSliceStages ? 0 : stage + 1;
      }
      add_term(sum, scores[0], gradients[0], bias, job_, shared_.terms[term], statistics,
               16 * warp(), patch_.first_key, &shared_.options[warp()]);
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
      const LocatedTerm& term = shared_.terms[loaded_term_];
      const int channel = loaded_slice_ * kSliceChannels;
      const auto load = [&](auto& to, const char* first, const HeadTensor& tensor, int rows,
                            int channels) {
        const sm80::StridedRows from(first + channel * sizeof(Element),
                                     tensor.row_stride * sizeof(Element), {0, rows});
        to.template load<kPatchThreads>(from, channels - channel);
      };
      auto& slices = shared_.stages[stage];
      const int queries = term.queries(), keys = term.key_length - patch_.first_key;
      load(slices.q, term.q, job_.args.q, queries, problem_.head_dim);
      load(slices.k, term.k, job_.args.k, keys, problem_.head_dim);
      load(slices.dout, term.dout, job_.args.dout, queries, problem_.value_dim);
      load(slices.v, term.v, job_.args.v, keys, problem_.value_dim);
      if (++loaded_slice_ == slices_) loaded_slice_ = 0, ++loaded_term_;
    }
    ptx::commit_copies();
  }

  FLASH_DEVICE Statistics statistics_of(const Term& term) const {
    const auto of_rows = [&](const float* values) {
      return RowValues<float>{{statistic(values, problem_, term, 16 * warp(), 0),
                               statistic(values, problem_, term, 16 * warp(), 1)}};
    };
    return {of_rows(job_.args.lse), of_rows(job_.args.delta)};
  }

  const GradientJob& job_;
  const Problem& problem_;
  PatchStorage<Element>& shared_;
  const Patch patch_;
  const int slices_;
  int term_count_;                  // in shared memory
  int loaded_term_, loaded_slice_;  // the next to be loaded
};

template <class Element>
__global__ void __launch_bounds__(kPatchThreads, 1)
    bias_gradient_kernel(const __grid_constant__ GradientJob job) {
  ptx::follow_previous_kernel();
  PatchSum<Element>(job, ptx::dynamic_shared<PatchStorage<Element>>()).run();
}

}  // namespace

void launch_sm80_gradient(const GradientJob& job, Queue queue) {
  const DType dtype = job.args.problem.types.q;
  launch(with_element(dtype, [](auto x) { return bias_gradient_kernel<decltype(x)>; }),
         {dim3(job.strips), kPatchThreads, sizeof(PatchStorage<Half>)}, job, queue);
}

}  // namespace flash::cuda::bias
