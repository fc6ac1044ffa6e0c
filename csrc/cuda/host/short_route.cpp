#include "cuda/host/short_route.h"

#include <algorithm>

#include "core/planning.h"

namespace flash::cuda {
namespace {

// Of a sequence: exact in a dense call, and the mean in a packed one.
int typical_length(const Problem& problem, const Side& side) {
  return side.starts ? ceil_div(side.rows, problem.batch) : side.rows;
}

int64_t slices_of(const Problem& problem) { return int64_t{problem.batch} * problem.kv_heads; }

// A slice's query heads are packed into rows.
int64_t typical_rows(const Problem& problem) {
  return int64_t{typical_length(problem, problem.queries)} * problem.group();
}

// One thread block takes a whole slice, or a part, so there must be enough of them.
bool keeps_gpu_busy(const Family& family, const Problem& problem, const Kernel& kernel) {
  const RowParts parts = row_parts(kernel, problem, family.multiprocessors);
  const int64_t slices = slices_of(problem) * parts.count;
  const int multiprocessors = family.multiprocessors;
  // A packed call pays for more launches.
  if (problem.packed() && slices < 3 * multiprocessors) return false;
  // The smallest calls take a few microseconds either way.
  constexpr int kFewTiles = 4, kFewSlices = 32, kFewestThreads = 256;
  const int64_t tiles = ceil_div<int64_t>(typical_rows(problem), kernel.tile_rows);
  if (tiles <= kFewTiles) return slices >= lesser<int64_t>(2 * multiprocessors, kFewSlices * tiles);
  return slices >= 2 * multiprocessors &&
         slices * kernel.threads >= kFewestThreads * multiprocessors;
}

// A medium backward is bound by its instructions. Unlike sm90's, it pads narrow heads to 64 and
// skips no keys that a band hides.
bool is_outrun(const Problem& problem, const Kernel& kernel) {
  if (!kernel.is_medium() || !is_backward(kernel.pass)) return false;
  return greater(problem.head_dim, problem.value_dim) <= 32 ||
         (has_band(problem) && kernel.block_columns > 128);
}

// The kernels hold offsets within a slice in 32 bits. A packed sequence may be the whole tensor.
bool offsets_fit(const Problem& problem, std::initializer_list<HeadTensor> tensors) {
  const int64_t rows = greater(problem.queries.rows, problem.keys.rows);
  return rows * greater<int64_t>(problem.group(), problem.bias.key_stride) <= kMaxRows &&
         std::ranges::all_of(tensors, [&](const HeadTensor& tensor) {
           return lesser(tensor.row_stride, tensor.head_stride) >= 0 &&
                  rows * tensor.row_stride + problem.group() * tensor.head_stride <
                      UINT32_MAX - 128;
         });
}

// The first kernel with room for `keys` that suits the call.
const Kernel* smallest_for(int keys, const Family& family, Pass pass, const Problem& problem,
                           Features needed) {
  for (const auto kernels : {family.short_keys, family.medium_keys}) {
    if (kernels.empty() || kernels.back().block_columns < keys) continue;
    for (const Kernel& kernel : kernels) {
      if (kernel.block_columns >= keys && kernel.pass == pass && kernel.takes(problem, needed) &&
          kernel.shared_bytes <= family.shared_bytes && keeps_gpu_busy(family, problem, kernel) &&
          !is_outrun(problem, kernel)) {
        return &kernel;
      }
    }
  }
  return nullptr;
}

Route route_by_keys(const Family& family, Pass pass, const Problem& problem, Features needed,
                    std::initializer_list<HeadTensor> tensors) {
  if (problem.queries.rows == 0 || problem.keys.rows == 0 || problem.batch == 0) return {};
  if (problem.packed() != bool(problem.keys.starts)) return {};
  // A packed sequence with far more queries than the rest would hold up its thread block.
  constexpr int kMostQueriesOverMean = 4, kFewQueries = 128;
  const int64_t most_queries = greater<int64_t>(
      int64_t{kMostQueriesOverMean} * typical_length(problem, problem.queries), kFewQueries);
  if (greater(slices_of(problem), most_queries * problem.group()) > kMaxRows) return {};

  const auto for_keys = [&](int keys) { return smallest_for(keys, family, pass, problem, needed); };
  const Kernel* const first = for_keys(typical_length(problem, problem.keys));
  if (!first || !offsets_fit(problem, tensors)) return {};
  if (!problem.packed()) return Route().add(*first);
  // Around a larger mean, too many sequences would fit no tile or fill theirs badly.
  if (first->is_medium()) return {};

  const auto up_to = [&](const Kernel& kernel) {
    const int keys = kernel.block_columns;
    return Route().add(kernel, {.queries = {0, int(most_queries) + 1}, .keys = {0, keys + 1}});
  };
  // Many sequences are longer than the mean, and a larger tile still suits most of those.
  const Kernel* const second = for_keys(greater(2 * first->block_columns, 64));
  return second ? up_to(*first).then(up_to(*second)) : up_to(*first);
}

}  // namespace

RowParts row_parts(const Kernel& kernel, const Problem& problem, int multiprocessors) {
  if (is_backward(kernel.pass) || problem.packed()) return {};
  // Each part loads the keys again.
  constexpr int kPartsPerBlock = 4, kFewestTiles = 4;
  const int64_t tiles = ceil_div<int64_t>(typical_rows(problem), kernel.tile_rows);
  const int wanted = kPartsPerBlock * kernel.blocks_per_multiprocessor * multiprocessors;
  const int64_t parts = lesser(ceil_div<int64_t>(wanted, slices_of(problem)), tiles / kFewestTiles);
  if (parts <= 1) return {};
  const int64_t part_tiles = ceil_div(tiles, parts);
  return {int(ceil_div(tiles, part_tiles)), int(part_tiles * kernel.tile_rows)};
}

bool sums_bias_gradient_on_chip(const Kernel& kernel, const BackwardArgs& args) {
  const Problem& problem = args.problem;
  const ScoreTensor& dbias = args.dbias;
  // The kernels have dS only after the softcap's derivative.
  return args.wants_dbias() && dbias.batch_stride == 0 && dbias.query_stride != 0 &&
         dbias.key_stride != 0 && problem.softcap == 0 && typical_rows(problem) <= kernel.tile_rows;
}

Route short_route(const Family& family, const ForwardArgs& args) {
  if (args.alignment < kChunkBytes) return {};
  return route_by_keys(family, Pass::kForward, args.problem, features_of(args),
                       {args.q, args.k, args.v, args.out});
}

Route short_route(const Family& family, const BackwardArgs& args) {
  return route_by_keys(family, Pass::kAllGradients, args.problem, features_of(args.problem),
                       {args.q, args.k, args.v, args.out, args.dout, args.dq, args.dk, args.dv});
}

}  // namespace flash::cuda
