// A bias's gradient on wgmma. Persistent thread blocks take strips in turn, so that those at work
// together read the same queries. Each of two consumers holds 64 rows of a patch.
//
//   pipeline    filled by            holds                       released
//   keys        warp 0               a term's K and V            after the term
//   bias        warp 1               a patch's bias, if staged   once it is in registers
//   queries     warp 2 + consumer    Q, statistics and the Term  after S
//   gradients   warp 2 + consumer    dO                          once it is read
//
// Loading all four tensors for each term would be bound by L2. So where a patch has few terms, the
// key pipeline has just as many stages, and each keeps its contents for the length of a strip.
#include "cuda/bias/terms.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace flash::cuda::bias {
namespace {

using namespace sm90;

constexpr int kConsumers = kPatchQueries / kWarpgroupRows, kThreads = 128 * (1 + kConsumers);

struct Params {
  HeadMap q, dout, k, v;
  CUtensorMap bias;
  GradientJob job;
};

// A bias that is not staged is gathered by the consumers.
template <class Element_, int kChannels_, bool kStaged_>
struct Storage {
  using Element = Element_;
  static constexpr int kChannels = kChannels_;
  static constexpr bool kStaged = kStaged_;
  static constexpr int kKeys = kStaged ? kStagedPatchKeys : kBlockKeys;
  static constexpr int kKeyStages = sm90_key_stages(kChannels),
                       kQueryStages = kStaged ? kKeyStages / 2 : kKeyStages;

  using Queries = SharedTile<Element, kWarpgroupRows, kChannels>;
  struct Rows {
    float lse[kWarpgroupRows], delta[kWarpgroupRows];
    Term term;
  };

  SharedTile<Element, kKeys, kChannels> k[kKeyStages], v[kKeyStages];
  Queries q[kConsumers][kQueryStages], dout[kConsumers][kQueryStages];
  std::conditional_t<kStaged, SharedTile<Element, kPatchQueries, kKeys>, Options[kPatchWarps]>
      bias_or_options;
  Rows rows[kConsumers][kQueryStages];
  Pipeline<kKeyStages> keys;
  Pipeline<1> bias;
  Pipeline<kQueryStages> queries[kConsumers], gradients[kConsumers];

  FLASH_DEVICE void init_barriers() {
    keys.init(1, kPatchWarps);
    bias.init(1, kPatchWarps);
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      queries[consumer].init(1, kPatchWarps / kConsumers);
      gradients[consumer].init(1, kPatchWarps / kConsumers);
    }
  }
};

// Calls visit(patch, terms, follows) for the thread block's patches. One `follows` if an earlier
// patch of its strip had terms.
template <class Visit>
FLASH_DEVICE void each_patch(const GradientJob& job, Visit visit) {
  for (int strip = blockIdx.x; strip < job.strips; strip += gridDim.x) {
    Patch patch = first_patch_of(job, strip);
    bool follows = false;
    for (int left = lesser(job.strip_runs, job.runs - patch.run); left > 0; --left, ++patch.run) {
      const Interval terms = terms_of(job, patch);
      visit(patch, terms, follows);
      follows |= !terms.empty();
    }
  }
}

template <int kStages>
FLASH_DEVICE void advance_keys(PipelineState<kStages>& at, const GradientJob& job) {
  if (++at.stage == (job.strip_runs > 1 ? job.term_count : kStages)) at = {0, at.phase ^ 1};
}

// ---- Producer ----

template <class Shared>
FLASH_DEVICE void load_keys(const Params& params, Shared& shared) {
  const GradientJob& job = params.job;
  PipelineState<Shared::kKeyStages> at;
  each_patch(job, [&](const Patch& patch, Interval terms, bool follows) {
    for (int number = terms.begin; number < terms.end; ++number, advance_keys(at, job)) {
      if (follows) {
        shared.keys.await_empty(at);
        arrive_as_warp(shared.keys.full(at));
        continue;
      }
      const Term term = describe_term(job, patch, number);
      const HeadRows rows{term.batch, job.group.divide(term.head).quotient, term.key_length,
                          term.key_length - patch.first_key};
      shared.keys.await_empty(at);
      shared.keys.fill(at, 2 * sizeof(shared.k[0]), [&](ptx::Barrier& landed) {
        shared.k[at.stage].load(params.k, rows, landed);
        shared.v[at.stage].load(params.v, rows, landed);
      });
    }
  });
}

template <class Shared>
FLASH_DEVICE void load_biases(const Params& params, Shared& shared) {
  PipelineState<1> at;
  each_patch(params.job, [&](const Patch& patch, Interval terms, bool) {
    if (terms.empty()) return;
    shared.bias.await_empty(at);
    shared.bias.fill(at, sizeof(shared.bias_or_options), [&](ptx::Barrier& landed) {
      const ptx::Corner corner{patch.first_key, patch.first_query(), patch.head, patch.batch};
      shared.bias_or_options.load(params.bias, corner, landed);
    });
    at.advance();
  });
}

[[maybe_unused]] FLASH_DEVICE HeadRows query_rows(const Term& term) {
  return {term.batch, term.head, term.query_length, term.queries()};
}

// The stages do not cover DRAM's latency, so a few of the strips that will read a later term's
// queries bring them into L2. `left` begins with the present term.
template <class Shared>
FLASH_DEVICE void prefetch_queries(const Params& params, Patch patch, Interval left, int consumer) {
  constexpr int kStripsPerPrefetch = 4, kTermsAhead = 3;
  const GradientJob& job = params.job;
  if (patch.first_key / Shared::kKeys % kStripsPerPrefetch != 0) return;
  if (job.strip_runs > 1) {
    ++patch.run;
  } else if (left.begin += kTermsAhead; left.empty()) {
    return;
  }
  const Term term =
      describe_term(job, patch, left.begin, consumer * kWarpgroupRows, kWarpgroupRows);
  if (term.queries() <= 0) return;
  const int64_t statistic =
      term.first_statistic(job.args.problem) + lesser(2 * lane(), term.queries() - 1);
  ptx::prefetch_line(job.args.lse + statistic);
  ptx::prefetch_line(job.args.delta + statistic);
  if (ptx::elect_one()) {
    Shared::Queries::prefetch(params.q, query_rows(term));
    Shared::Queries::prefetch(params.dout, query_rows(term));
  }
  __syncwarp();
}

template <class Shared>
FLASH_DEVICE void load_queries(const Params& params, Shared& shared, int consumer) {
  const GradientJob& job = params.job;
  auto &queries = shared.queries[consumer], &gradients = shared.gradients[consumer];
  PipelineState<Shared::kQueryStages> at;
  each_patch(job, [&](const Patch& patch, Interval terms, bool) {
    for (int number = terms.begin; number < terms.end; ++number, at.advance()) {
      const Term term =
          describe_term(job, patch, number, consumer * kWarpgroupRows, kWarpgroupRows);
      const HeadRows rows = query_rows(term);
      const int64_t first = term.first_statistic(job.args.problem);
      auto& small = shared.rows[consumer][at.stage];
      queries.await_empty(at);
#pragma unroll
      for (int row = lane(); row < kWarpgroupRows; row += 32) {
        const bool exists = row < rows.count;
        const int64_t index = exists ? first + row : 0;
        ptx::copy_or_zero<4>(ptx::shared_address(small.lse + row), job.args.lse + index, exists);
        ptx::copy_or_zero<4>(ptx::shared_address(small.delta + row), job.args.delta + index,
                             exists);
      }
      queries.full(at).expect_copies();
      if (lane() == 0) small.term = term;
      queries.fill(at, sizeof(typename Shared::Queries), [&](ptx::Barrier& landed) {
        shared.q[consumer][at.stage].load(params.q, rows, landed);
      });
      gradients.await_empty(at);
      gradients.fill(at, sizeof(typename Shared::Queries), [&](ptx::Barrier& landed) {
        shared.dout[consumer][at.stage].load(params.dout, rows, landed);
      });
      prefetch_queries<Shared>(params, patch, {number, terms.end}, consumer);
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// ---- Consumer ----

// A warp's block of a staged bias, which has to stay rounded to fit the registers.
template <class Element>
struct PackedBias : PackedFragment<kBlockKeys> {
  FLASH_DEVICE float operator[](Slot at) const {
    const float2 pair = unpack_pair<Element>(words[at.index / 2]);
    return at.index % 2 ? pair.y : pair.x;
  }
};

// A warp's 16 rows of a tile.
template <int kColumns>
FLASH_DEVICE void read_rows(PackedFragment<kColumns>& to, const auto& tile, int first_row,
                            int first_column) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    ptx::load_matrices(
        to.words + column / 4,
        tile.chunk_address(first_row + lane() % 16, first_column + column + lane() / 16 * 8));
  }
}

template <class Shared>
class Consumer {
  static constexpr int kChannels = Shared::kChannels, kBlocks = Shared::kKeys / kBlockKeys;
  using Bias = std::conditional_t<Shared::kStaged, PackedBias<typename Shared::Element>, Scores>;

 public:
  FLASH_DEVICE Consumer(const GradientJob& job, Shared& shared, int warp)
      : job_(job), shared_(shared), warp_(warp), consumer_(warp / 4) {}

  FLASH_DEVICE void run() {
    each_patch(job_, [&](const Patch& patch, Interval terms, bool) {
      Scores sums[kBlocks] = {};
      if (!terms.empty()) {
        Bias biases[kBlocks];
        read_bias(biases, patch);
#pragma unroll 1
        for (int left = terms.size(); left > 0; --left) add_next_term(sums, biases, patch);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        store_sum(sums[block], job_, patch, warp_, patch.first_key + block * kBlockKeys);
      }
    });
  }

 private:
  FLASH_DEVICE void read_bias(Bias (&biases)[kBlocks], const Patch& patch) {
    if constexpr (Shared::kStaged) {
      shared_.bias.await_full(bias_at_);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        read_rows(biases[block], shared_.bias_or_options, 16 * warp_, block * kBlockKeys);
      }
      ptx::publish_to_async_proxy();  // so that TMA cannot overtake those reads
      shared_.bias.release(bias_at_);
      bias_at_.advance();
    } else {
      biases[0] = gather_bias(job_.args.problem, patch, warp_, patch.first_key);
    }
  }

  FLASH_DEVICE void add_next_term(Scores (&sums)[kBlocks], Bias (&biases)[kBlocks],
                                  const Patch& patch) {
    shared_.keys.await_full(key_at_);
    shared_.queries[consumer_].await_full(query_at_);
    const auto& rows = shared_.rows[consumer_][query_at_.stage];
    const int row = warp_row() + lane_row();
    const Statistics statistics{{{rows.lse[row], rows.lse[row + 8]}},
                                {{rows.delta[row], rows.delta[row + 8]}}};
    if constexpr (Shared::kStaged) {
      // Lest they be unpacked once for all terms.
      for (Bias& bias : biases) ptx::pin(bias.words);
      // The warps of a consumer issue their GEMMs together, so each looks at all its rows.
      const bool is_plain =
          rows.term.is_full & !is_extreme(rows.lse[lane()]) & !is_extreme(rows.lse[lane() + 32]);
      if (__all_sync(kAllLanes, is_plain)) {
        add_plain_term(sums, biases, statistics);
      } else {
        add_any_term(sums, biases, statistics, rows.term, patch.first_key, nullptr);
      }
    } else {
      add_any_term(sums, biases, statistics, rows.term, patch.first_key,
                   &shared_.bias_or_options[warp_]);
    }
    shared_.keys.release(key_at_);
    query_at_.advance();
    advance_keys(key_at_, job_);
  }

  // Each block's dP is computed under its exponentials.
  FLASH_DEVICE void add_plain_term(Scores (&sums)[kBlocks], const Bias (&biases)[kBlocks],
                                   const Statistics& statistics) {
    Fragment<Shared::kKeys> scores;
    Scores gradients;
    start_scores(scores, 0);
    shared_.gradients[consumer_].await_full(query_at_);
    // Shared memory's bandwidth is scarce, so dO is read only once where registers allow.
    constexpr bool kHoldsDout = kChannels == 64;
    PackedFragment<kChannels> dout;
    if constexpr (kHoldsDout)
      read_rows(dout, shared_.dout[consumer_][query_at_.stage], warp_row(), 0);
    const auto start_block = [&](int block) {
      if constexpr (kHoldsDout) {
        start_accumulating(gradients, dout, shared_.v[key_at_.stage].rows(block * kBlockKeys),
                           /*fresh=*/true);
      } else {
        start_gradients(gradients, block);
      }
    };
    start_block(0);
    finish_gemms<1>(scores);
    shared_.queries[consumer_].release(query_at_);
    if constexpr (kHoldsDout) shared_.gradients[consumer_].release(query_at_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block > 0) start_block(block);
      float* const weights = scores.values + block * Scores::kSize;
      if (here()) {
        sums[block].each([&](float, Slot at) {
          weights[at.index] = plain_weight(weights[at.index], job_.args.problem.scale,
                                           biases[block][at], statistics.lse[at]);
        });
      }
      finish_gemms<0>(gradients);
      if (block + 1 == kBlocks || here()) {
        sums[block].each([&](float& sum, Slot at) {
          sum = fmaf(weights[at.index], gradients[at] - statistics.delta[at], sum);
        });
      }
    }
    if constexpr (!kHoldsDout) shared_.gradients[consumer_].release(query_at_);
  }

  // Always true. Only a branch keeps ptxas from putting off all arithmetic until the last wait.
  FLASH_DEVICE bool here() const { return ptx::opaque(job_.term_count) > 0; }

  FLASH_DEVICE void add_any_term(Scores (&sums)[kBlocks], const Bias (&biases)[kBlocks],
                                 const Statistics& statistics, const Term& term, int first_key,
                                 auto options) {
    shared_.gradients[consumer_].await_full(query_at_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Scores scores, gradients;
      start_scores(scores, block);
      start_gradients(gradients, block);
      finish_gemms<0>(scores, gradients);
      add_term(sums[block], scores, gradients, biases[block], job_, term, statistics, warp_row(),
               first_key + block * kBlockKeys, options);
    }
    shared_.queries[consumer_].release(query_at_);
    shared_.gradients[consumer_].release(query_at_);
  }

  template <int kKeys>
  FLASH_DEVICE void start_scores(Fragment<kKeys>& scores, int block) const {
    start(scores, shared_.q[consumer_][query_at_.stage].rows(),
          shared_.k[key_at_.stage].rows(block * kBlockKeys));
  }

  FLASH_DEVICE void start_gradients(Scores& gradients, int block) const {
    start(gradients, shared_.dout[consumer_][query_at_.stage].rows(),
          shared_.v[key_at_.stage].rows(block * kBlockKeys));
  }

  // With one query stage its descriptors are constant, and ptxas would hoist them until they spill.
  static FLASH_DEVICE void start(auto& result, auto left, auto right) {
    if constexpr (Shared::kQueryStages == 1) left.address = ptx::opaque(left.address);
    start_gemm<kChannels>(result, left, right);
  }

  FLASH_DEVICE int warp_row() const { return warp_ % 4 * 16; }

  const GradientJob& job_;
  Shared& shared_;
  const int warp_, consumer_;
  PipelineState<Shared::kKeyStages> key_at_;
  PipelineState<Shared::kQueryStages> query_at_;
  PipelineState<1> bias_at_;
};

template <class Shared>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_bias_gradient(const __grid_constant__ Params params) {
  // This file is compiled for every target, and only Hopper launches it.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
  auto& shared = ptx::swizzled_shared<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    ptx::publish_to_async_proxy();
  }
  __syncthreads();
  ptx::follow_previous_kernel();

  if (warp >= kProducerWarps) {
    ptx::grow_registers<240>();
    Consumer<Shared>(params.job, shared, warp - kProducerWarps).run();
    return;
  }
  ptx::shrink_registers<24>();
  if (warp == 0) {
    load_keys(params, shared);
  } else if (warp >= 2) {
    load_queries(params, shared, warp - 2);
  } else if constexpr (Shared::kStaged) {
    load_biases(params, shared);
  }
#endif
}

template <class Element, int kChannels>
void launch_for(const Params& params, bool staged, int blocks, Queue queue) {
  const auto launch_with = [&]<class Shared>(std::type_identity<Shared>) {
    static_assert(sizeof(Shared) <= 227 * 1024);
    launch(wgmma_bias_gradient<Shared>, {dim3(blocks), kThreads, sizeof(Shared)}, params, queue);
  };
  if (staged) {
    launch_with(std::type_identity<Storage<Element, kChannels, true>>{});
  } else {
    launch_with(std::type_identity<Storage<Element, kChannels, false>>{});
  }
}

}  // namespace

void launch_sm90_gradient(const GradientJob& job, int multiprocessors, Queue queue) {
  const BackwardArgs& args = job.args;
  const Problem& problem = args.problem;
  const DType dtype = problem.types.q;
  const int queries = problem.queries.rows, keys = problem.keys.rows;
  const bool staged = job.patch_keys == kStagedPatchKeys;
  const Params params{
      .q = head_map(args.q, dtype, queries, problem.head_dim, kWarpgroupRows),
      .dout = head_map(args.dout, dtype, queries, problem.value_dim, kWarpgroupRows),
      .k = head_map(args.k, dtype, keys, problem.head_dim, job.patch_keys),
      .v = head_map(args.v, dtype, keys, problem.value_dim, job.patch_keys),
      .bias = staged ? bias_map(problem, kPatchQueries) : CUtensorMap{},
      .job = job};
  const bool is_small = greater(problem.head_dim, problem.value_dim) <= 64;
  const auto launcher = with_element(dtype, [&](auto x) {
    return is_small ? launch_for<decltype(x), 64> : launch_for<decltype(x), kSm90LargestHead>;
  });
  launcher(params, staged, lesser(job.strips, multiprocessors), queue);
}

}  // namespace flash::cuda::bias
