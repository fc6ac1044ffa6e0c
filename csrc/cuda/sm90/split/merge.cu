// Combines the pieces of the split tiles. A thread takes four channels of a row, and where there
// are many pieces, several threads divide them.
#include "cuda/common/device.h"
#include "cuda/common/partial.cuh"
#include "cuda/common/start.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/split/launch.h"

namespace flash::sm90 {
namespace {

using namespace cuda;

// The thread blocks of a multiprocessor take one share at a time.
constexpr int kMergeThreads = 256, kBlocksPerShare = 4, kLoadsInFlight = 5;

// As a power of two. With more, a piece's lanes would read less than a sector.
FLASH_DEVICE int ways_for(int pieces) {
  return lesser(32 - __clz(unsigned(pieces - 1) / kLoadsInFlight), 4);
}

template <class Element>
FLASH_DEVICE void merge_share(const PieceParams& params, const MergeShare& share, int unit) {
  const PiecePlan& plan = params.plan;
  const Tile& tile = share.tile;
  const StoredPartials partials{plan.sums, plan.outputs, plan.output_stride};
  const int rows = rows_in_use(params.schedule, tile), way_bits = ways_for(share.pieces);

  // In fours of channels, of which a warp takes `width` at a time.
  const int width = 32 >> way_bits,
            all = rows_stored(params.schedule, tile) * params.row_fours.value();
  const int size = round_up<unsigned>(ceil_div<unsigned>(all, share.pieces), width);
  const int end = lesser((share.index + 1) * size, all);
  const int warp = threadIdx.x / 32 * kBlocksPerShare + blockIdx.y;
  for (int first = share.index * size + warp * width; first < end;
       first += kBlocksPerShare * kMergeThreads >> way_bits) {
    const int four = first + (lane() & (width - 1));
    const auto [row, four_in_row] = params.row_fours.divide(four);
    const int channel = 4 * four_in_row, pieces = four < end && row < rows ? share.pieces : 0;
    const int first_partial = share.first_partial + row;
    const Partial whole = combine_pieces<kLoadsInFlight>(pieces, 1 << way_bits, [&](int piece) {
      return partials.read((first_partial + piece * rows) * params.units.value() + unit, channel);
    });
    if (four >= end || lane() >= width) continue;
    const auto [token, member] = params.packed_heads.divide(row);
    const ResultRow at{tile.batch, tile.row_start + tile.row + token,
                       unit * params.packed_heads.value() + member};
    if (row < rows) {
      finish<Element, true>(params, at, channel, whole);
    } else {
      store_padding<Element, true>(params, at, channel, tile.poisoned);
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kBlocksPerShare)
    merge_kernel(const __grid_constant__ PieceParams params) {
  const PiecePlan& plan = params.plan;
  await_inputs(params);
  const int count =
      plan.teams ? 2 * plan.workers : plan.counts->merge_shares * params.units.value();
  for (int number = blockIdx.x; number < count; number += gridDim.x) {
    const auto [entry, unit] = params.units.divide(number);
    if (number + gridDim.x < count)
      ptx::prefetch_to_l1(
          &plan.merge_shares[params.units.divide(number + gridDim.x).quotient].pieces);
    const MergeShare share = plan.merge_shares[entry];
    if (share.pieces > 0) merge_share<Element>(params, share, unit);
  }
}

}  // namespace

void merge_pieces(const PieceParams& params, int multiprocessors, Queue queue) {
  launch(with_element(params.problem.types.out, [](auto x) { return merge_kernel<decltype(x)>; }),
         {dim3(multiprocessors, kBlocksPerShare), kMergeThreads}, params, queue);
}

}  // namespace flash::sm90
