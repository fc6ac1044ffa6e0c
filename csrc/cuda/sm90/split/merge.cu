// Combines the pieces of the split tiles. A quad of lanes takes a strip of a row's channels, and
// where there are many pieces, several quads divide them.
#include "cuda/common/device.h"
#include "cuda/common/partial.cuh"
#include "cuda/common/start.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/split/launch.h"

namespace flash::sm90 {
namespace {

using namespace cuda;

// The thread blocks of a multiprocessor take one share at a time.
constexpr int kMergeThreads = 256, kBlocksPerShare = 2;
constexpr int kQuadsPerShare = kBlocksPerShare * kMergeThreads / 4;

// A lane's part of a strip: four channels of every sixteen. A sum of NaN survives every step.
template <int kChannels>
class Strip {
 public:
  static constexpr int kFours = kChannels / 16, kPiecesInFlight = kFours == 1 ? 8 : 4;

  // How many of a warp's quads divide the pieces, as a power of two.
  static FLASH_DEVICE int way_bits(int pieces) {
    return lesser(32 - __clz(unsigned(pieces - 1) / kPiecesInFlight), 3);
  }

  // Adds up to kPiecesInFlight of `count` pieces, whose rows lie `stride` apart from `row` on.
  FLASH_DEVICE void add(const PiecePlan& plan, int row, int stride, int count, int channel) {
    const RowSums* sums = plan.sums + row;
    const float* channels = plan.outputs + int64_t{row} * plan.output_stride + channel;
    RowSums parts[kPiecesInFlight];
    float4 outputs[kPiecesInFlight][kFours] = {};
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      parts[i] = i < count ? *sums : RowSums{-INFINITY, 0.f};
#pragma unroll
      for (int four = 0; four < kFours; ++four) {
        if (i < count && 16 * four < plan.output_stride - channel)
          outputs[i][four] = *reinterpret_cast<const float4*>(channels + 16 * four);
      }
      sums += stride;
      channels += int64_t{stride} * plan.output_stride;
    }
    float max = sums_.max;
#pragma unroll
    for (const RowSums& part : parts) max = fmaxf(max, part.max);
    raise_max(max);
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const float share = weight_of(parts[i].max, max);
      sums_.sum = fmaf(share, parts[i].sum, sums_.sum);
#pragma unroll
      for (int four = 0; four < kFours; ++four) {
        const float4 part = outputs[i][four];
        float4& own = output_[four];
        own = {fmaf(share, part.x, own.x), fmaf(share, part.y, own.y), fmaf(share, part.z, own.z),
               fmaf(share, part.w, own.w)};
      }
    }
  }

  // By the whole warp. The ways lie `lanes` apart, and all get the result.
  FLASH_DEVICE void join_ways(int lanes) {
    if (lanes == 32) return;
    float max = sums_.max;
#pragma unroll 1
    for (int distance = lanes; distance < 32; distance *= 2)
      max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, distance));
    raise_max(max);
#pragma unroll 1
    for (int distance = lanes; distance < 32; distance *= 2)
      each_sum([&](float& sum) { sum += __shfl_xor_sync(kAllLanes, sum, distance); });
  }

  template <class Element>
  FLASH_DEVICE void store(const ForwardArgs& args, ResultRow at, int channel, bool is_padding,
                          bool poisoned) {
    FinishedRow finished = finish_row(sums_, sink_of(args.problem, at.head));
    if (is_padding) finished = {poisoned ? CUDART_NAN_F : 0.f, poisoned ? CUDART_NAN_F : -INFINITY};
    each_sum([&](float& sum) { sum *= finished.normaliser * args.problem.keep_scale; });
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      if (channel + 16 * four >= args.problem.value_dim) continue;
      store_result<Element, true>(args, at, channel + 16 * four, output_[four], finished.lse);
    }
  }

 private:
  template <class Visit>
  FLASH_DEVICE void each_sum(Visit visit) {
    visit(sums_.sum);
#pragma unroll
    for (float4& four : output_) visit(four.x), visit(four.y), visit(four.z), visit(four.w);
  }

  FLASH_DEVICE void raise_max(float max) {
    const float share = weight_of(sums_.max, max);
    each_sum([&](float& sum) { sum *= share; });
    sums_.max = max;
  }

  RowSums sums_ = {-INFINITY, 0.f};
  float4 output_[kFours] = {};
};

template <class Element, int kChannels>
FLASH_DEVICE void merge_strips(const PieceParams& params, const MergeShare& share, int unit,
                               Divisor row_strips) {
  const Tile& tile = share.tile;
  const int rows = rows_in_use(params.schedule, tile);
  const int way_bits = Strip<kChannels>::way_bits(share.pieces), ways = 1 << way_bits;

  // In strips, of which a warp takes `width` at a time.
  const int width = 8 >> way_bits, all = rows_stored(params.schedule, tile) * row_strips.value();
  const int size = (ceil_div<unsigned>(all, share.pieces) + width - 1) & -width;
  const int end = lesser((share.index + 1) * size, all);
  const int warp = threadIdx.x / 32 * kBlocksPerShare + blockIdx.y;
  const int quad = lane() / 4, way = quad >> (3 - way_bits);
#pragma unroll 1
  for (int first = share.index * size + warp * width; first < end;
       first += kQuadsPerShare >> way_bits) {
    const int number = first + (quad & (width - 1));
    const auto [row, strip_in_row] = row_strips.divide(number);
    const int channel = kChannels * strip_in_row + 4 * (lane() % 4);
    const int own_pieces =
        number < end && row < rows ? (share.pieces - way + ways - 1) >> way_bits : 0;
    const int units = params.units.value(), stride = ways * rows * units;
    Strip<kChannels> strip;
#pragma unroll 1
    for (int done = 0; done < own_pieces; done += strip.kPiecesInFlight) {
      const int partial = share.first_partial + (way + done * ways) * rows + row;
      strip.add(params.plan, partial * units + unit, stride, own_pieces - done, channel);
    }
    strip.join_ways(4 * width);
    if (number >= end || way > 0) continue;
    const auto [token, member] = params.packed_heads.divide(row);
    const ResultRow at{tile.batch, tile.row_start + tile.row + token,
                       unit * params.packed_heads.value() + member};
    strip.template store<Element>(params, at, channel, row >= rows, tile.poisoned);
  }
}

// Short strips take more instructions and fewer trips to memory. They serve where the share has a
// quad for each. The order of a row's sums thus follows from its own tile alone.
template <class Element>
FLASH_DEVICE void merge_share(const PieceParams& params, const MergeShare& share, int unit) {
  const int strips = rows_in_use(params.schedule, share.tile) * params.short_strips.value();
  if (strips << Strip<kShortStrip>::way_bits(share.pieces) <= kQuadsPerShare * share.pieces) {
    merge_strips<Element, kShortStrip>(params, share, unit, params.short_strips);
  } else {
    merge_strips<Element, kLongStrip>(params, share, unit, params.long_strips);
  }
}

template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kBlocksPerShare)
    merge_kernel(const __grid_constant__ PieceParams params) {
  const PiecePlan& plan = params.plan;
  ptx::admit_next_kernel();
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
  // The next kernel starts once all these thread blocks have. Listed pieces end at different times,
  // so with a part of the GPU that is while the last ones run.
  const int used = params.plan.teams ? multiprocessors : ceil_div(3 * multiprocessors, 4);
  launch(with_element(params.problem.types.out, [](auto x) { return merge_kernel<decltype(x)>; }),
         {dim3(used, kBlocksPerShare), kMergeThreads}, params, queue);
}

}  // namespace flash::sm90
