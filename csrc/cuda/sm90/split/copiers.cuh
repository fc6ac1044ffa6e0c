// The three producer warps that carry out the walker's orders: one each for K, V and Q.
//
// A whole block of keys comes by TMA, in boxes that each lie within a page. Queries, small pages and
// the blocks at a sequence's ends are gathered row by row, with cp.async.
#pragma once

#include "cuda/common/unaligned.cuh"
#include "cuda/sm90/split/storage.cuh"

namespace flash::sm90 {

inline constexpr int64_t kNoRow = -1;

// Fills up to 32 rows of `tile`, from `first_row`. Each lane names one, by its offset in `tensor` or
// as kNoRow for zeros. Eight lanes copy one line of a panel.
template <class Config, class Element, int kRows, int kColumns>
FLASH_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                              const HeadTensor& tensor, int channels, int alignment, int64_t own_offset) {
  const int chunk = lane() % 8, bytes = channels * int{sizeof(Element)} - chunk * kChunkBytes;
  const char* const base = static_cast<const char*>(tensor.data) + chunk * kChunkBytes;
  const auto gather = [&](int pass, auto copy) {
    const int owner = 4 * pass + lane() / 8;
    const int64_t offset = __shfl_sync(kAllLanes, own_offset, owner);
    const uint32_t to = tile.address() + (first_row + owner) * kSwizzleBytes + (chunk ^ owner % 8) * kChunkBytes;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      copy(to + panel * tile.kPanelBytes, base + offset * int{sizeof(Element)} + panel * kSwizzleBytes,
           offset >= 0 ? bytes - panel * kSwizzleBytes : 0);
    }
  };
  if (Config::kUnaligned && alignment < kChunkBytes) {
#pragma unroll 1
    for (int pass = 0; pass < 8 && first_row + 4 * pass < kRows; ++pass) {
      gather(pass, [&](uint32_t to, const char* from, int left) { copy_unaligned_chunk(to, from, left, alignment); });
    }
    ptx::publish_to_async_proxy();
    return;
  }
#pragma unroll
  for (int pass = 0; pass < 8; ++pass) {
    if (kRows % 32 && pass == kRows % 32 / 4 && first_row + 32 > kRows) break;
    gather(pass, [](uint32_t to, const char* from, int left) { ptx::copy_16_or_zero(to, from, left > 0); });
  }
}

FLASH_DEVICE void arrive_after_copies(ptx::Barrier& landed) {
  landed.expect_copies();
  arrive_as_warp(landed);
}

// Calls visit(order) for each order but the last, which says to stop.
template <class Storage, class Visit>
FLASH_DEVICE void follow_orders(Storage& shared, Visit visit) {
  for (PipelineState<Storage::kOrders> at;; at.advance()) {
    shared.order_pipeline.await_full(at);
    const auto& order = shared.orders[at.stage];
    if (uniform(order.step.flags) & Step::kStop) break;
    visit(order);
    shared.order_pipeline.release(at);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// The key copier also posts the steps.
template <class Config, bool kKeys, class Buffer>
FLASH_DEVICE void copy_blocks(const SplitParams& params, SplitStorage<Config>& shared,
                              Buffer (&buffers)[Config::kStages], Pipeline<Config::kStages>& pipeline) {
  PipelineState<Config::kStages> at;
  const auto take_stage = [&](const Step& step) {
    pipeline.await_empty(at);
    if (kKeys && lane() == 0) shared.steps[at.stage] = step;
  };
  const auto copy_boxes = [&](const Order<Config::kColumns>& order, ptx::Barrier& landed) {
    const uint64_t policy = ptx::l2_policy(order.read_once);
    int row = params.page_size.divide(order.first_slot).remainder;
    const int kv_head = order.kv_head;
#pragma unroll 1
    for (int key = 0, page = order.pages[0]; key < Config::kColumns; key += params.box_rows) {
      const int next_page = order.pages[lesser(key + params.box_rows, Config::kColumns - 1)];
#pragma unroll
      for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        ptx::load_box(buffers[at.stage].address(panel) + key * kSwizzleBytes, params.maps[!kKeys],
                      {panel * Buffer::kPanelColumns, row, kv_head, page}, landed, policy);
      }
      page = next_page;
      row += params.box_rows;
      if (row == params.page_size.value()) row = 0;
    }
  };
  const auto copy_rows = [&](const Order<Config::kColumns>& order) {
    const HeadTensor& tensor = kKeys ? params.k : params.v;
#pragma unroll 1
    for (int first = 0; first < Config::kColumns; first += 32) {
      const int page = order.pages[lesser(first + lane(), Config::kColumns - 1)];
      const int row = params.page_size.divide(order.first_slot + first + lane()).remainder;
      gather_rows<Config>(buffers[at.stage], first, tensor,
                          kKeys ? params.problem.head_dim : params.problem.value_dim, params.alignment,
                          page == kNoPage ? kNoRow : tensor.offset(page, row, order.kv_head));
    }
  };

  follow_orders(shared, [&](const Order<Config::kColumns>& order) {
    take_stage(order.step);
    if (uniform(order.by_boxes)) {
      pipeline.fill(at, Buffer::kBytes, [&](ptx::Barrier& landed) { copy_boxes(order, landed); });
    } else {
      copy_rows(order);
      arrive_after_copies(pipeline.full(at));
    }
    at.advance();
  });
  if constexpr (kKeys) {
    take_stage({Step::kStop});
    arrive_as_warp(pipeline.full(at));
  }
}

// The query warp, which also prepares a general kernel's options.
template <class Config>
class QueryCopier {
  using Query = typename Config::Query;

 public:
  FLASH_DEVICE QueryCopier(const SplitParams& params, SplitStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void run() {
    follow_orders(shared_, [&](const Order<Config::kColumns>& order) {
      if (uniform(order.begins_leg)) copy_queries(shared_.work[++serial_]);
      if constexpr (Config::kGeneral) prepare_options(shared_.work[serial_].tile, order.step);
    });
  }

 private:
  // Rows without a query are zeros, or their neighbour would sway the warp's pivots.
  FLASH_DEVICE int64_t offset_of(const Leg& leg, int row) const {
    const PackedHeads heads{params_.packed_heads, leg.unit};
    const Tile& tile = leg.tile;
    const int token = heads.token(row);
    if (token >= lesser(tile.row_length - tile.row, params_.schedule.tile_rows)) return kNoRow;
    return params_.q.offset(tile.batch, tile.row_start + tile.row + token, heads.head(row));
  }

  FLASH_DEVICE void copy_queries(const Leg& leg) {
    // They come from DRAM, and their buffers are the last to come free.
#pragma unroll 1
    for (int row = lane(); row < Config::kRows && serial_ > 0; row += 32) {
      const int64_t offset = offset_of(leg, row);
      for (int channel = 0; channel < params_.problem.head_dim && offset != kNoRow; channel += kSwizzleBytes / sizeof(Query)) {
        ptx::prefetch_line(static_cast<const Query*>(params_.q.data) + offset + channel);
      }
    }
#pragma unroll 1
    for (int row = 0; row < Config::kRows; row += 32) {
      const int consumer = row / kWarpgroupRows, first = row % kWarpgroupRows;
      auto& pipeline = shared_.query_pipelines[consumer];
      const int64_t offset = offset_of(leg, row + lane());
      if (first == 0) pipeline.await_empty(query_at_);
      gather_rows<Config>(shared_.q[consumer][query_at_.stage], first, params_.q,
                          params_.problem.head_dim, params_.alignment, offset);
      if (first > 0) arrive_after_copies(pipeline.full(query_at_));
    }
    query_at_.advance();
  }

  FLASH_DEVICE void prepare_options(const Tile& tile, Step step) {
    const Problem& problem = params_.problem;
    const ScoreTensor& bias = problem.bias;
    uint32_t bits[Config::kColumns / 32];
    if (params_.has_key_bias) {
#pragma unroll
      for (int i = 0; i < Config::kColumns / 32; ++i) {
        const int key = lesser(step.column + 32 * i + lane(), problem.keys.rows - 1);
        bits[i] = load_bias_bits(bias, tile.batch * bias.batch_stride + step.head * bias.head_stride + key * bias.key_stride);
      }
    }
    shared_.option_pipeline.await_empty(option_at_);
    if (problem.rng_state) shared_.options[option_at_.stage].prepare(problem, tile, step);
    if (params_.has_key_bias) {
#pragma unroll
      for (int i = 0; i < Config::kColumns / 32; ++i) {
        shared_.key_bias[option_at_.stage].set(32 * i + lane(), bias_from_bits(bias.dtype, bits[i]));
      }
    }
    arrive_as_warp(shared_.option_pipeline.full(option_at_));
    option_at_.advance();
  }

  const SplitParams& params_;
  SplitStorage<Config>& shared_;
  PipelineState<Config::kResidentStages> query_at_;
  PipelineState<Config::kStages> option_at_;
  int serial_ = -1;
};

}  // namespace flash::sm90
