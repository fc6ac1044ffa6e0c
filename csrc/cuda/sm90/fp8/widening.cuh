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
#include "cuda/ptx/memory.cuh"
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

// One warp's share of a tile, in strips of eight rows by one panel, kTogether at a time. A row's
// strips go from left to right, and so overwrite only codes that have been read.
template <int kTogether, int kRows, int kColumns>
FLASH_DEVICE void widen_tile(SharedTile<Half, kRows, kColumns>& tile, int member) {
  using Wide = SharedTile<Half, kRows, kColumns>;
  using Codes = SharedTile<Float8, kRows, kColumns>;
  constexpr int kOwnRows = kRows / kWideningWarps, kStrips = greater(kTogether, Wide::kPanels);
  constexpr int kRowsOfRound = kStrips / Wide::kPanels * 8;
  static_assert(kOwnRows % kRowsOfRound == 0);
  // Eight lanes have two rows, which differ in bits 0 and 2. So neither reads nor writes conflict.
  const unsigned own_row = lane() / 8 ^ lane() / 4 % 2 * 5, own_column = lane() % 4 * 16;
  const uint32_t from = Codes::chunk_offset(own_row, own_column) + Wide::kBytes - Codes::kBytes,
                 to = Wide::chunk_offset(own_row, own_column);
#pragma unroll 1
  for (int row = member * kOwnRows; row < (member + 1) * kOwnRows; row += kRowsOfRound) {
    const auto rows_of = [&](int strip) {
      return tile.address() + (row + strip / Wide::kPanels * 8) * kSwizzleBytes;
    };
#pragma unroll
    for (int first = 0; first < kStrips; first += kTogether) {
      uint4 codes[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int panel = (first + i) % Wide::kPanels;
        codes[i] = ptx::load_chunk(rows_of(first + i) + panel / 2 * Codes::kPanelBytes +
                                   (from ^ panel % 2 * kSwizzleBytes / 2));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const uint32_t strip = rows_of(first + i) + (first + i) % Wide::kPanels * Wide::kPanelBytes;
        const auto put = [](uint32_t address, uint2 low, uint2 high) {
          ptx::store_chunk(address, {low.x, low.y, high.x, high.y});
        };
        put(strip + to, widen<Half>(codes[i].x), widen<Half>(codes[i].y));
        put(strip + (to ^ kChunkBytes), widen<Half>(codes[i].z), widen<Half>(codes[i].w));
      }
    }
  }
}

// The life of a widening warp. It passes the keys' stop on.
template <int kTogether, int kStages, class Buffer>
FLASH_DEVICE void widen_blocks(Buffer (&buffers)[kStages], Landing<kStages>& landing,
                               Pipeline<kStages>& widened, int member) {
#pragma unroll 1
  for (PipelineState<kStages> at;; at.advance()) {
    landing.pipeline.await_full(at);
    const bool stops = uniform(landing.is_last[at.stage]);
    if (!stops) widen_tile<kTogether>(buffers[at.stage], member);
    ptx::publish_to_async_proxy();
    arrive_as_warp(widened.full(at));
    if (stops) return;
  }
}

// ---- Queries ----

// One row of Q, by the quad that has its scores.
template <class Config>
class QueryRow {
  using Tile = typename SplitStorage<Config>::QueryTile;
  using Given = typename Config::GivenQuery;

 public:
  FLASH_DEVICE QueryRow(const Tile& tile, int half) {
    const unsigned thread = ptx::opaque(threadIdx.x);
    const unsigned row = thread / 32 % 4 * 16 + thread / 4 % 8 + 8 * half;
    first_ = tile.address() + row * kSwizzleBytes + thread % 8 * kChunkBytes;
  }

  // The power of two that brings the largest element to fp16's last binade but one. All that are
  // within 2^-31 of it keep every bit.
  FLASH_DEVICE float fitting_factor() const {
    if constexpr (std::is_same_v<Given, Half>) return 1.f;
    __nv_bfloat162 largest = {};
    each_chunk([&](uint32_t, const uint32_t (&words)[4]) {
#pragma unroll
      for (const uint32_t& word : words) {
        largest = __hmax2(largest, __habs2(reinterpret_cast<const __nv_bfloat162&>(word)));
      }
    });
    const float of_row = quad_max(fmaxf(fmaxf(largest.x, largest.y), 0x1p-60f));
    return __int_as_float((2 * 127 + 14 - (__float_as_int(of_row) >> 23)) << 23);
  }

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
  }

 private:
  // A lane has two chunks of each panel. Their order does not matter, and so neither does the
  // swizzle.
  template <class Visit>
  FLASH_DEVICE void each_chunk(Visit visit) const {
    const auto address = [&](unsigned first, int i) {
      return (first_ ^ i % 2 * kSwizzleBytes / 2) + (first / 2 + i / 2) * Tile::kPanelBytes;
    };
    constexpr int kAll = 2 * Tile::kPanels, kTogether = lesser(kAll, 4);
#pragma unroll 1
    for (int first = 0; first < kAll; first += kTogether) {
      uint4 chunks[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) chunks[i] = ptx::load_chunk(address(first, i));
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        uint32_t words[4] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
        visit(address(first, i), words);
      }
    }
  }

  uint32_t first_;
};

// ---- Tiles and kernel ----

template <class Config>
struct WidenedTiles : SplitTiles<Config> {
  using Closed = typename SplitTiles<Config>::Closed;

  // Readies a warp's queries, and gives the scales of their scores, for base 2. Those must be
  // positive, so the queries take the sign of K's descale. The ping-pong's barrier follows.
  static FLASH_DEVICE RowValues<float> open(typename SplitStorage<Config>::QueryTile& tile,
                                            const SplitParams& params,
                                            const PlannedLeg<Config>& leg) {
    constexpr float kLeastScale = 0x1p-100f;  // with which every logit is as good as 0
    const float descale = params.k_descale.of(leg.tile.batch, leg.kv_head);
    RowValues<float> scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow<Config> query(tile, half);
      const float factor = copysignf(query.fitting_factor(), descale);
      query.to_fp16(factor);
      const float scale = params.scale_log2 * descale * ptx::reciprocal(factor);
      scales.values[half] = scale < kLeastScale ? kLeastScale : scale;
    }
    ptx::publish_to_async_proxy();
    __syncwarp();
    return scales;
  }

  static FLASH_DEVICE Closed close(const OnlineSoftmax& softmax, RowValues<float> scales_log2) {
    const auto [scales] = scales_log2;
    return {{softmax.sums(0, scales[0] * kLn2), softmax.sums(1, scales[1] * kLn2)}};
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
    ptx::shrink_registers<Config::kTiling.converter_registers>();
    const bool of_keys = widener < kWideningWarps;
    constexpr int kTogether = Config::kTiling.converter_loads();
    widen_blocks<kTogether>(of_keys ? shared.k : shared.v, shared.landings[!of_keys],
                            of_keys ? shared.key_pipeline : shared.value_pipeline,
                            widener % kWideningWarps);
  }
}

template <class Given>
Kernel describe_widening_split() {
  using Config = WideningConfig<Given>;
  return Config::template describe<SplitStorage<Config>>(widening_split_kernel<Config>);
}

}  // namespace flash::sm90
