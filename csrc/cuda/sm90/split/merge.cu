// Combines the pieces of the split tiles. A thread takes four channels of a row, and where there
// are many pieces, several threads divide them.
#include "cuda/common/device.h"
#include "cuda/common/partial.cuh"
#include "cuda/common/start.cuh"
#include "cuda/sm90/split/launch.h"

namespace flash::sm90 {
namespace {

using namespace cuda;

constexpr int kMergeThreads = 256, kBlocksPerMultiprocessor = 4, kLoadsInFlight = 4;

// As a power of two.
FLASH_DEVICE int ways_for(int pieces) {
  return pieces <= 2 * kLoadsInFlight ? 0 : pieces <= 8 * kLoadsInFlight ? 2 : 3;
}

template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kBlocksPerMultiprocessor)
    merge_kernel(const __grid_constant__ PieceParams params) {
  const PiecePlan& plan = params.plan;
  const StoredPartials partials{plan.sums, plan.outputs, plan.output_stride};
  ptx::admit_next_kernel();
  await_inputs(params);
  // Without a list, the most pieces are a guess.
  const int most_pieces =
      plan.teams ? 2 * plan.teams / params.problem.batch : plan.counts->most_pieces;
  const int most_rows = plan.teams ? plan.tile_rows : plan.counts->most_rows;
  const unsigned tiles =
      plan.teams ? plan.teams * params.schedule.tiles_per_sequence : plan.counts->split_tiles;
  const int way_bits = ways_for(plan.num_splits ? plan.num_splits : most_pieces);

  // A warp takes some channels of one row.
  const int warp_channels = 128 >> way_bits;
  const int part_bits = 32 - __clz((params.problem.value_dim - 1) >> (7 - way_bits));
  const int64_t tasks = int64_t{tiles} * most_rows * params.units.value() << part_bits;
  const int warps = gridDim.x * (kMergeThreads / 32);
  for (int64_t task = (blockIdx.x * kMergeThreads + threadIdx.x) / 32; task < tasks;
       task += warps) {
    const int channel =
        (task & ((1 << part_bits) - 1)) * warp_channels + (4 * lane() & (warp_channels - 1));
    const auto [tile_row, unit] = params.units.divide(task >> part_bits);
    const int row = tile_row / tiles;
    const CutTile cut = plan.split_tiles[tile_row - row * tiles];
    if (cut.pieces <= 1) continue;
    if (row >= rows_stored(params.schedule, cut.tile)) continue;
    const int rows = rows_in_use(params.schedule, cut.tile);

    const bool exists = channel < params.problem.value_dim;
    const Partial whole = combine_pieces<kLoadsInFlight>(
        exists && row < rows ? cut.pieces : 0, 1 << way_bits, [&, unit = unit](int piece) {
          return partials.read(
              (cut.first_partial + piece * rows + row) * params.units.value() + unit, channel);
        });
    if (!exists || 4 * lane() >= warp_channels) continue;
    const auto [offset, member] = params.packed_heads.divide(row);
    const int token = cut.tile.row + offset;
    const ResultRow at{cut.tile.batch, cut.tile.row_start + token,
                       unit * params.packed_heads.value() + member};
    if (row < rows) {
      finish<Element, true>(params, at, channel, whole);
    } else {
      store_padding<Element, true>(params, at, channel, cut.tile.poisoned);
    }
  }
}

}  // namespace

void merge_pieces(const PieceParams& params, int multiprocessors, Queue queue) {
  launch(with_element(params.problem.types.out, [](auto x) { return merge_kernel<decltype(x)>; }),
         {dim3(kBlocksPerMultiprocessor * multiprocessors), kMergeThreads}, params, queue);
}

}  // namespace flash::sm90
