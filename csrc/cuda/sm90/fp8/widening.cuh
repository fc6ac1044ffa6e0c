// The split forward for 16-bit queries over a cache in e4m3.
//
// The copiers leave a block's codes at the end of its 16-bit stage, and a fourth warpgroup widens
// them where they lie. The mainloop is ForwardConsumer, always in fp16: a pair of codes takes one
// instruction to that, and four to bf16. So bf16 queries are scaled into fp16, once for a tile.
//
// One more barrier for each stage of K and of V:
//
//   landed  the codes  filled by the copier. Two widening warps then fill `keys` or `values`.
#pragma once

#include "cuda/common/float8.cuh"
#include "cuda/sm90/split/kernel.cuh"

namespace flash::sm90 {

template <class Given>
struct WideningConfig : Given {
  using GivenQuery = typename Given::Query;
  using Query = Half;
  using KeyValue = Half;
  using Operand = Half;
};

// ---- Keys and values ----

// One warp's share of a tile: eight rows at a time, and those a panel at a time. A panel overwrites
// only codes that have been read.
template <int kRows, int kColumns>
FLASH_DEVICE void widen_tile(SharedTile<Half, kRows, kColumns>& tile, int member) {
  using Wide = SharedTile<Half, kRows, kColumns>;
  using Codes = SharedTile<Float8, kRows, kColumns>;
  constexpr int kGroupBytes = 8 * kSwizzleBytes, kTogether = greater(4 / Wide::kPanels, 1);
  constexpr int kGroups = kRows / 8 / kWideningWarps;
  // Eight lanes have two rows, which differ in bits 0 and 2. So neither reads nor writes conflict.
  const unsigned row = lane() / 8 ^ lane() / 4 % 2 * 5, column = lane() % 4 * 16;
  static_assert(kRows % (8 * kWideningWarps) == 0 && kGroups % kTogether == 0);
#pragma unroll 1
  for (int group = member * kGroups; group < (member + 1) * kGroups; group += kTogether) {
    const uint32_t wide = tile.address() + group * kGroupBytes;
    uint4 codes[kTogether][Wide::kPanels];
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kTogether * Wide::kPanels; ++i) {
        const int later = i / Wide::kPanels, panel = i % Wide::kPanels;
        visit(codes[later][panel], wide + later * kGroupBytes, panel * Wide::kPanelColumns + column);
      }
    };
    each([&](uint4& chunk, uint32_t rows, unsigned first) {
      chunk = ptx::load_chunk(rows + Wide::kBytes - Codes::kBytes + Codes::chunk_offset(row, first));
    });
    __syncwarp();
    each([&](uint4 chunk, uint32_t rows, unsigned first) {
      const auto put = [&](unsigned to, uint2 low, uint2 high) {
        ptx::store_chunk(rows + Wide::chunk_offset(row, to), {low.x, low.y, high.x, high.y});
      };
      put(first, widen<Half>(chunk.x), widen<Half>(chunk.y));
      put(first + 8, widen<Half>(chunk.z), widen<Half>(chunk.w));
    });
  }
}

// The life of a widening warp. It passes the keys' stop on.
template <int kStages, class Buffer>
FLASH_DEVICE void widen_blocks(Buffer (&buffers)[kStages], Landing<kStages>& landing,
                               Pipeline<kStages>& widened, int member) {
#pragma unroll 1
  for (PipelineState<kStages> at;; at.advance()) {
    landing.pipeline.await_full(at);
    const bool stops = uniform(landing.last_stage) == at.stage;
    if (!stops) widen_tile(buffers[at.stage], member);
    ptx::publish_to_async_proxy();
    arrive_as_warp(widened.full(at));
    if (stops) return;
  }
}

// ---- Queries ----

// A consumer warp's 16 rows.
template <class Config>
class WarpQueries {
  using Tile = typename SplitStorage<Config>::QueryTile;
  using Given = typename Config::GivenQuery;

 public:
  FLASH_DEVICE WarpQueries(Tile& tile, int warp_row)
      : first_(tile.address() + warp_row % kWarpgroupRows * kSwizzleBytes +
               ptx::opaque(lane()) * kChunkBytes) {}

  // The power of two that brings the largest finite element to fp16's last binade but one. All
  // within 2^-31 of it keep every bit.
  FLASH_DEVICE float fitting_factor() const {
    if constexpr (std::is_same_v<Given, Half>) return 1.f;
    constexpr int kLeastExponent = 64;  // as it is stored
    __nv_bfloat162 largest = {};
    each_chunk([&](uint32_t, const uint32_t (&words)[4]) {
#pragma unroll
      for (const uint32_t& word : words) {
        const auto pair = reinterpret_cast<const __nv_bfloat162&>(word);
        largest = __hmax2(largest, __habs2(pair - pair + pair));  // which ignores NaN
      }
    });
    const int exponent = __bfloat16_as_ushort(__hmax(largest.x, largest.y)) >> 7;
    const int of_all = greater(__reduce_max_sync(kAllLanes, exponent), kLeastExponent);
    return __int_as_float((2 * 127 + 14 - of_all) << 23);
  }

  // The ping-pong's barrier comes between this and the warpgroup's GEMM.
  FLASH_DEVICE void to_fp16(float factor) const {
    if (std::is_same_v<Given, Half> && factor == 1.f) return;
    each_chunk([&](uint32_t address, uint32_t (&words)[4]) {
#pragma unroll
      for (uint32_t& word : words) {
        const float2 pair = unpack_pair<Given>(word);
        word = pack_pair<Half>(pair.x * factor, pair.y * factor);
      }
      ptx::store_chunk(address, words);
    });
    ptx::publish_to_async_proxy();
  }

 private:
  template <class Visit>
  FLASH_DEVICE void each_chunk(Visit visit) const {
    constexpr int kRounds = 16 * kSwizzleBytes / (32 * kChunkBytes);
#pragma unroll 1
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const auto address = [&](int round) {
        return first_ + panel * Tile::kPanelBytes + round * 32 * kChunkBytes;
      };
      uint4 chunks[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) chunks[round] = ptx::load_chunk(address(round));
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        uint32_t words[4] = {chunks[round].x, chunks[round].y, chunks[round].z, chunks[round].w};
        visit(address(round), words);
      }
    }
  }

  uint32_t first_;
};

// ---- Tiles and kernel ----

template <class Config>
struct WidenedTiles : SplitTiles<Config> {
  using Closed = typename SplitTiles<Config>::Closed;

  // Readies a warp's queries, and gives the scale of its scores, for base 2. That must be positive,
  // so the queries take the sign of K's descale.
  static FLASH_DEVICE float open(typename SplitStorage<Config>::QueryTile& tile,
                                 const SplitParams& params, PlannedLeg<Config>& leg, int warp_row) {
    constexpr float kLeastScale = 0x1p-100f;  // with which every logit is as good as 0
    const float descale = uniform(params.k_descale.of(leg.tile.batch, leg.kv_head));
    const WarpQueries<Config> queries(tile, warp_row);
    const float factor = copysignf(queries.fitting_factor(), descale);
    queries.to_fp16(factor);
    const float exact = params.problem.scale * descale * ptx::reciprocal(factor);
    const float scale = exact < kLeastScale ? kLeastScale : exact;
    leg.warp_scales[warp_row / 16] = scale;  // by every lane, so that each may read it
    return scale * kLog2e;
  }

  static FLASH_DEVICE Closed close(const OnlineSoftmax& softmax, const SplitParams&,
                                   const PlannedLeg<Config>& leg, int warp_row) {
    const float scale = leg.warp_scales[warp_row / 16];
    return {{softmax.sums(0, scale), softmax.sums(1, scale)}};
  }

  static FLASH_DEVICE void store(Fragment<Config::kValueDim>& out, Closed closed,
                                 const SplitParams& params, SplitStorage<Config>& shared,
                                 const PlannedLeg<Config>& leg, int warp_row) {
    const float descale = params.v_descale.of(leg.tile.batch, leg.kv_head);
    out.scale_rows({descale, descale});
    SplitTiles<Config>::store(out, closed, params, shared, leg, warp_row);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiling.threads(), 1)
    widening_split_kernel(const __grid_constant__ SplitParams params) {
  auto& shared = ptx::swizzled_shared<SplitStorage<Config>>();
  const int warp = uniform(threadIdx.x / 32);
  open_split(params, shared, shared.discarded, warp);

  const int widener = warp - kProducerWarps - Config::kConsumerWarps;
  if (warp < kProducerWarps) {
    produce_legs<Config>(params, shared, warp);
  } else if (widener < 0) {
    ptx::grow_registers<Config::kTiling.consumer_registers()>();
    ForwardConsumer<Config, WidenedTiles<Config>>(params, shared, warp - kProducerWarps).run();
  } else {
    ptx::shrink_registers<Config::kTiling.widener_registers>();
    const bool of_keys = widener < kWideningWarps;
    widen_blocks(of_keys ? shared.k : shared.v, shared.landings[!of_keys],
                 of_keys ? shared.key_pipeline : shared.value_pipeline, widener % kWideningWarps);
  }
}

template <class Given>
Kernel describe_widening_split() {
  using Config = WideningConfig<Given>;
  return Config::template describe<SplitStorage<Config>>(widening_split_kernel<Config>);
}

}  // namespace flash::sm90
