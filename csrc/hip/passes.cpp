#include "hip/passes.h"

#include "core/refusal.h"

namespace flash::hip {
namespace {

// Whether a plain kernel can stream a tensor through BufferRows.
bool suits_buffer(const HeadTensor& tensor, int channels) {
  return channels <= tensor.row_stride && tensor.row_stride < kMaxBufferStride;
}

template <class Args>
bool streams_keys_plainly(const Args& args) {
  return suits_buffer(args.k, args.problem.head_dim) &&
         suits_buffer(args.v, args.problem.value_dim);
}

bool streams_queries_plainly(const BackwardArgs& args) {
  return suits_buffer(args.q, args.problem.head_dim) &&
         suits_buffer(args.dout, args.problem.value_dim);
}

const KernelRow& choose(Pass pass, const Problem& problem, Features needed, bool may_be_plain,
                        const Call& call) {
  require(problem.packed() == (problem.keys.starts != nullptr),
          "need queries and keys both packed or both dense");
  const KernelRow* row = call.find(call.family, pass, problem, needed, may_be_plain);
  if (row == nullptr) throw no_kernel(call.family, problem, needed);
  return *row;
}

// Few queries leave the forward's tiles nearly empty. The decode kernel does better if it has heads
// to pack or keys to split.
bool suits_decode(const Problem& problem) {
  return !problem.packed() && int64_t{problem.queries.rows} * problem.group() <= kDecodeRows &&
         (problem.group() > 1 || problem.keys.rows > kFewestSplitKeys);
}

Work work_of(Pass pass, int dim, const Problem& problem) {
  const bool keys_resident = keeps_keys_resident(pass);
  const Side& side = keys_resident ? problem.keys : problem.queries;
  const Interval tiles = tiles_of(problem, side.rows, resident_rows(pass, dim));
  return {.tiles = tiles,
          .kv_heads = {0, problem.kv_heads},
          .members = keys_resident || problem.kv_heads == 0 ? 1 : problem.group(),
          .sequence_tiles = tiles.size() / greater(problem.batch, 1)};
}

template <class Args>
void run_pass(const KernelRow& row, const Args& args, const Scratch& scratch, const Call& call) {
  call.launch(row.name, args, scratch, work_of(row.pass, row.head_dim, args.problem));
}

// The tiles of the small kernels of a backward.
Work query_work(const Problem& problem) {
  return work_of(Pass::kQueryGradient, kWidestSinglePass, problem);
}

Scratch prepare_backward(const BackwardArgs& args, const Call& call) {
  Scratch scratch = call.prepare(args.problem);
  scratch.statistics =
      call.workspace.take<QueryStatistics>(args.problem.statistic_count() + 2 * kBackwardRows);
  call.launch(typed("refine_lse", args.problem), args, scratch, query_work(args.problem));
  return scratch;
}

void run_single_pass(const KernelRow& row, const BackwardArgs& args, const Call& call) {
  const Problem& problem = args.problem;
  Scratch scratch = prepare_backward(args, call);
  scratch.sum_width = row.head_dim;
  const int overhang = tiling(call.device.generation, row.pass, row.head_dim, false).streamed_rows;
  scratch.query_sums =
      call.workspace.take<float>((problem.statistic_count() + overhang) * row.head_dim);
  const Work queries = query_work(problem);
  call.launch(typed("begin_backward", problem), args, scratch, queries);
  run_pass(row, args, scratch, call);
  call.launch(typed("finish_backward", problem), args, scratch, queries);
}

// Sequences and KV heads that add into the same elements of dbias take turns, if order matters.
void run_over_keys(const KernelRow& row, const BackwardArgs& args, const Scratch& scratch,
                   const Call& call) {
  const Work all = work_of(row.pass, row.head_dim, args.problem);
  const bool ordered = args.problem.deterministic && args.wants_dbias();
  const int tiles = ordered && args.dbias.batch_stride == 0 ? all.sequence_tiles : all.tiles.size();
  const int heads = ordered && args.dbias.head_stride == 0 ? 1 : all.kv_heads.size();
  for (int tile = 0; tile < all.tiles.end; tile += tiles) {
    for (int head = 0; head < all.kv_heads.end; head += heads) {
      call.launch(row.name, args, scratch,
                  {{tile, tile + tiles}, {head, head + heads}, 1, all.sequence_tiles});
    }
  }
}

}  // namespace

void enqueue(const ForwardArgs& args, const Call& call) {
  if (args.problem.statistic_count() > 0) enqueue_forward(args, call.prepare(args.problem), call);
}

void enqueue_forward(const ForwardArgs& args, const Scratch& scratch, const Call& call) {
  const Problem& problem = args.problem;
  if (problem.statistic_count() == 0) return;
  const Features needed = features_of(args);
  const bool only_queries_packed = problem.packed() && !problem.keys.starts;
  if (needed.has_any(kCacheFeatures) || only_queries_packed || problem.tree_mask ||
      problem.types.kv == DType::kFloat8 || suits_decode(problem)) {
    const KernelRow* decode = call.find("decode", Pass::kDecode, problem, needed);
    if (decode) return enqueue_decode(*decode, args, scratch, call);
  }
  const KernelRow& row = choose(Pass::kForward, problem, needed, streams_keys_plainly(args), call);
  run_pass(row, args, scratch, call);
}

void enqueue(const BackwardArgs& args, const Call& call) {
  const Problem& problem = args.problem;
  const Features needed = features_of(problem);
  const bool plain_queries = streams_queries_plainly(args);
  const KernelRow& over_keys =
      choose(Pass::kKeyValueGradients, problem, needed, plain_queries, call);
  if (const KernelRow* single =
          call.find(call.family, Pass::kAllGradients, problem, needed, plain_queries)) {
    return run_single_pass(*single, args, call);
  }
  const KernelRow& over_queries =
      choose(Pass::kQueryGradient, problem, needed, streams_keys_plainly(args), call);
  const Scratch scratch = prepare_backward(args, call);
  run_pass(over_queries, args, scratch, call);
  run_over_keys(over_keys, args, scratch, call);
}

}  // namespace flash::hip
