// The three producer warps that copy: one each for K, V and Q.
//
// A whole block of keys comes by TMA, in boxes that each lie within a page, and so do a
// consumer's queries if they fill its rows with whole tokens. Other queries, small pages and the
// blocks at a sequence's ends are gathered row by row.
//
// A producer warp has a quarter of a scheduler and waits behind wgmma for shared memory, so a few
// hundred dependent instructions take it a whole step. What these do for each block is kept short.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/split/gather.cuh"
#include "cuda/sm90/split/storage.cuh"

namespace flash::sm90 {

inline constexpr uint32_t kNoStep = ~0u;

// The flags of a block's step. A hidden block has none, unless it is the last.
template <class Config>
FLASH_DEVICE uint32_t flags_of(const Schedule& schedule, const PlannedLeg<Config>& leg, int block) {
  const uint32_t flags = leg.classifier.classify(schedule, leg.tile, block);
  if (block == leg.blocks.begin) return (flags & ~kHidden) | Step::kEndsTile;
  return flags & kHidden ? kNoStep : flags;
}

// The next that a Mask does not hide. The leg's last block is always visited.
template <class Config>
FLASH_DEVICE int block_below(const Schedule& schedule, const PlannedLeg<Config>& leg,
                             Interval blocks, int block) {
  if (!Config::kCells || block == blocks.begin) return block - 1;
  return leg.classifier.highest_of(schedule, {blocks.begin + 1, block});
}

// The key copier also posts the steps, and reports bad pages.
template <class Config, bool kKeys>
class BlockCopier {
  using Storage = SplitStorage<Config>;
  // Of the cache's own type, which a WideningConfig's KeyValue is not.
  using Buffer = SharedTile<ElementOf<Config::kRow.types.kv>, Config::kColumns,
                            kKeys ? Config::kHeadDim : Config::kValueDim>;
  static constexpr int kColumns = Config::kColumns, kRounds = ceil_div(kColumns, 32);
  static constexpr int kNotice = 3;  // the steps that the scheduler gets to find a piece

  // Of a block: that of this lane's box, or those of its row in each round.
  struct Pages {
    int of[kRounds];
  };

 public:
  FLASH_DEVICE BlockCopier(const SplitParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void run() {
    follow_legs(shared_, [&](PlannedLeg<Config>& leg, auto ask_for_next) {
      const Interval blocks = leg.blocks, boxed = leg.boxed;
      const int notice = lesser(blocks.begin + kNotice, blocks.end - 1);
      // Of these the consumers need no word. The block before the run may be hidden.
      const Interval quiet =
          Config::kCells ? Interval{0, 0}
                         : leg.fast.within({notice + 1, lesser(blocks.end, leg.fast.end) - 1});
      fast_steps_ = 0;
      sequence_ = leg.tile.batch;
      first_slot_ = leg.tile.column_start;
      kv_head_ = leg.kv_head;
      policy_ = ptx::l2_policy(leg.read_once);
      const bool holds_back =
          Config::kStages > 2 && !Config::kWidens && params_.plan.teams && leg.read_once;
      // A block ahead, which hides the latency.
      Pages next = look_up(blocks.end - 1, boxed);
#pragma unroll 1
      for (int block = blocks.end - 1, below; block >= blocks.begin; block = below) {
        const Pages pages = next;
        below = block_below(params_.schedule, leg, blocks, block);
        next = look_up(greater(below, blocks.begin), boxed);
        if (quiet.covers(block, 1)) {
          pipeline().await_empty(at_);
        } else {
          if (below < notice && notice <= block) ask_for_next();
          if (!open_step(leg, block)) continue;
        }
        if (holds_back) await_spare_stage();
        if (boxed.covers(block, 1)) {
          copy_boxes(leg, block, pages.of[0]);
        } else if (!copy_lines(leg, block, pages)) {
          copy_rows(leg, block, pages);
        }
        at_.advance();
      }
    });
    if constexpr (kKeys || Config::kWidens) {
      pipeline().await_empty(at_);
      if (kKeys && lane() == 0) shared_.steps[at_.stage] = {Step::kStop};
      if constexpr (Config::kWidens) shared_.landings[!kKeys].is_last[at_.stage] = true;
      arrive_as_warp(landing().full(at_));
    }
  }

 private:
  FLASH_DEVICE auto& pipeline() const {
    return kKeys ? shared_.key_pipeline : shared_.value_pipeline;
  }
  // Whose barrier says that a block has landed.
  FLASH_DEVICE auto& landing() const {
    if constexpr (Config::kWidens) return shared_.landings[!kKeys].pipeline;
    return pipeline();
  }
  FLASH_DEVICE int channels() const {
    return kKeys ? params_.problem.head_dim : params_.problem.value_dim;
  }
  FLASH_DEVICE Buffer& buffer() const {
    if constexpr (Config::kWidens) {  // the end of the stage
      return reinterpret_cast<Buffer*>((kKeys ? shared_.k : shared_.v) + at_.stage + 1)[-1];
    } else if constexpr (kKeys) {
      return shared_.k[at_.stage];
    } else {
      return shared_.v[at_.stage];
    }
  }

  // With too much in flight, the memory system favours some multiprocessors, and the others finish
  // late. Teams cannot even that out.
  FLASH_DEVICE void await_spare_stage() {
    auto spare = at_;
    spare.advance();
    pipeline().await_empty(spare);
  }

  // Waits for the buffer, unless the block is hidden.
  FLASH_DEVICE bool open_step(const PlannedLeg<Config>& leg, int block) {
    const uint32_t flags = flags_of(params_.schedule, leg, block);
    if (flags == kNoStep) return false;
    fast_steps_ = Config::kCells && fast_steps_ > 0 ? fast_steps_ - 1
                  : block <= leg.fast.end
                      ? leg.classifier.count_full(params_.schedule, {leg.fast.begin, block})
                      : 0;
    const Step step{flags | leg.idle_warps, block * kColumns, leg.unit, fast_steps_};
    pipeline().await_empty(at_);
    if (kKeys && lane() == 0) shared_.steps[at_.stage] = step;
    return true;
  }

  // Lanes past the block's or the table's end read the last entry again.
  FLASH_DEVICE Pages look_up(int block, Interval boxed) const {
    const CacheLayout& cache = params_.cache;
    const int32_t* entries = ptx::opaque(cache.table + int64_t{sequence_} * cache.table_width);
    const auto page_of = [&](int key) {
      const int slot = first_slot_ + block * kColumns + lesser(key, kColumns - 1);
      return entries[lesser<unsigned>(params_.page_size.divide(slot).quotient,
                                      cache.table_width - 1)];
    };
    Pages pages;
    if (!cache.table) {
#pragma unroll
      for (int& page : pages.of) page = sequence_;
    } else if (boxed.covers(block, 1)) {
      pages.of[0] = page_of(lane() * params_.box_rows);
    } else {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) pages.of[round] = page_of(32 * round + lane());
    }
    return pages;
  }

  // TMA reads a page that does not exist as zeros.
  FLASH_DEVICE void copy_boxes(Leg& leg, int block, int own_page) {
    if (kKeys && !params_.cache.has_page(own_page)) leg.tile.poisoned = true;
    ptx::Barrier& landed = landing().full(at_);
    landing().fill(at_, Buffer::kBytes, [](ptx::Barrier&) {});
    int row = params_.page_size.divide(first_slot_ + block * kColumns).remainder;
#pragma unroll 1
    for (int box = 0, key = 0; key < kColumns; ++box, key += params_.box_rows) {
      // Unlike a shuffle, this stays out of shared memory's queue.
      const int page = __reduce_or_sync(kAllLanes, lane() == box ? own_page : 0);
      if (ptx::elect_one()) {
#pragma unroll
        for (int panel = 0; panel < Buffer::kPanels; ++panel) {
          ptx::load_box(buffer().address(panel) + key * kSwizzleBytes, params_.maps[!kKeys],
                        {panel * Buffer::kPanelColumns, row, kv_head_, page}, landed, policy_);
        }
      }
      row += params_.box_rows;
      if (row == params_.page_size.value()) row = 0;
    }
    __syncwarp();
  }

  // False, having done nothing, unless the block suits gather_lines().
  FLASH_DEVICE bool copy_lines(const PlannedLeg<Config>& leg, int block, Pages pages) {
    bool suits = params_.has_whole_lines && leg.seen.covers(block * kColumns, kColumns);
#pragma unroll
    for (int page : pages.of) suits &= params_.cache.has_page(page);
    if (!__all_sync(kAllLanes, suits)) return false;
    const auto* const data = static_cast<const char*>((kKeys ? params_.k : params_.v).data);
    const ChunkStrides& strides = params_.chunk_strides[kKeys ? 1 : 2];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int slot = first_slot_ + block * kColumns + 32 * round + lane();
      const int chunk =
          strides.offset(pages.of[round], params_.page_size.divide(slot).remainder, kv_head_);
      gather_lines(buffer(), 32 * round, ptx::advanced<kChunkBytes>(data, chunk));
    }
    arrive_after_gathering(landing().full(at_));
    return true;
  }

  // A key outside `leg.seen` is read as zeros, since its slot may hold NaN and its page may
  // have been freed.
  FLASH_DEVICE void copy_rows(PlannedLeg<Config>& leg, int block, Pages pages) {
    const HeadTensor& tensor = kKeys ? params_.k : params_.v;
    const ChunkStrides& strides = params_.chunk_strides[kKeys ? 1 : 2];
    const RowSource source{tensor.data, channels(), params_.alignment, params_.is_compact, chunks_};
    const Interval seen = leg.seen.within({block * kColumns, (block + 1) * kColumns});
    const int first_key = block * kColumns + lane();
    const auto row_of = [&](int key) {
      return params_.page_size.divide(first_slot_ + key).remainder;
    };
    int places[kRounds];
    bool misses_page = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = first_key + 32 * round, page = pages.of[round];
      const bool is_seen = seen.covers(key, 1), exists = params_.cache.has_page(page);
      const int chunk =
          ptx::opaque(strides.offset(page, row_of(key), kv_head_));  // without a branch
      places[round] = is_seen && exists ? (source.is_compact ? chunk : page) : kNoRow;
      misses_page |= is_seen && !exists;
    }
    if (kKeys && misses_page) leg.tile.poisoned = true;
#pragma unroll 1
    for (int first = 0; first < kColumns; first += 32) {
      gather_rows<Config>(buffer(), first, source, places[0], [&](int page) {
        return tensor.offset(page, row_of(first_key + first), kv_head_);
      });
#pragma unroll
      for (int round = 1; round < kRounds; ++round) places[round - 1] = places[round];
    }
    arrive_after_gathering(landing().full(at_));
  }

  const SplitParams& params_;
  Storage& shared_;
  PipelineState<Config::kStages> at_;
  int sequence_, first_slot_, kv_head_, fast_steps_;
  uint64_t policy_;
  const uint32_t chunks_ = chunks_within(buffer(), channels());
};

// It also prepares a general kernel's options.
template <class Config>
class QueryCopier {
  using Query = typename Config::Query;
  // Whether a consumer without rows may find anything in its buffer.
  static constexpr bool kIgnoresIdleScores = Config::kTiling.skips_idle_warps && !Config::kWidens;

 public:
  FLASH_DEVICE QueryCopier(const SplitParams& params, SplitStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  FLASH_DEVICE void run() {
    follow_legs(shared_, [&](const PlannedLeg<Config>& leg, auto ask_for_next) {
      ask_for_next();
      copy_queries(leg);
      if constexpr (Config::kGeneral) {
#pragma unroll 1
        for (int block = leg.blocks.end - 1; block >= leg.blocks.begin;
             block = block_below(params_.schedule, leg, leg.blocks, block)) {
          const uint32_t flags = flags_of(params_.schedule, leg, block);
          if (flags == kNoStep) continue;
          prepare_options(leg.tile, {flags, block * Config::kColumns, leg.unit});
        }
      }
    });
  }

 private:
  FLASH_DEVICE void copy_queries(const Leg& leg) {
    const Tile& tile = leg.tile;
    const PackedHeads heads{params_.packed_heads, leg.unit};
    const int rows = rows_in_use(params_.schedule, tile), first_token = tile.row_start + tile.row;
    const auto offset_in = [&, batch = tile.batch](const auto& strides, int row) {
      return strides.offset(batch, first_token + heads.token(row), heads.head(row));
    };
    // They come from DRAM, and their buffers are the last to come free.
#pragma unroll 1
    for (int row = lane(); row < rows && !is_first_; row += 32) {
      const Query* query = static_cast<const Query*>(params_.q.data) + offset_in(params_.q, row);
#pragma unroll
      for (int channel = 0; channel < Config::kHeadDim; channel += kSwizzleBytes / sizeof(Query)) {
        if (channel < params_.problem.head_dim) ptx::prefetch_line(query + channel);
      }
    }
    is_first_ = false;
    const RowSource source{params_.q.data, params_.problem.head_dim, params_.alignment,
                           params_.is_compact, chunks_};
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      const int first_row = consumer * kWarpgroupRows;
      auto& pipeline = shared_.query_pipelines[consumer];
      auto& buffer = shared_.q[consumer][query_at_.stage];
      if (params_.boxes_queries && first_row + kWarpgroupRows <= rows) {
        const ptx::Corner corner{0, heads.head(0), first_token + heads.token(first_row),
                                 params_.problem.packed() ? 0 : tile.batch};
        pipeline.await_empty(query_at_);
        pipeline.fill(query_at_, buffer.kBytes, [&](ptx::Barrier& landed) {
          buffer.load(params_.query_map, corner, landed);
        });
        __syncwarp();
        continue;
      }
      pipeline.await_empty(query_at_);
      const int gathered = kIgnoresIdleScores && first_row >= rows ? 0 : kWarpgroupRows;
#pragma unroll 1
      for (int first = 0; first < gathered; first += 32) {
        // Rows without a query are zeros, or their neighbour would sway the warp's pivots.
        const int row = first_row + first + lane();
        const int place = row >= rows         ? kNoRow
                          : source.is_compact ? offset_in(params_.chunk_strides[0], row)
                                              : row;
        gather_rows<Config>(buffer, first, source, place,
                            [&](int row) { return offset_in(params_.q, row); });
      }
      arrive_after_gathering(pipeline.full(query_at_));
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
        bits[i] = load_bias_bits(bias, tile.batch * bias.batch_stride +
                                           step.head * bias.head_stride + key * bias.key_stride);
      }
    }
    shared_.option_pipeline.await_empty(option_at_);
    if (problem.rng_state) shared_.options[option_at_.stage].prepare(problem, tile, step);
    if (params_.has_key_bias) {
#pragma unroll
      for (int i = 0; i < Config::kColumns / 32; ++i) {
        shared_.key_bias[option_at_.stage].set(32 * i + lane(),
                                               bias_from_bits(bias.dtype, bits[i]));
      }
    }
    arrive_as_warp(shared_.option_pipeline.full(option_at_));
    option_at_.advance();
  }

  const SplitParams& params_;
  SplitStorage<Config>& shared_;
  PipelineState<Config::kResidentStages> query_at_;
  PipelineState<Config::kStages> option_at_;
  bool is_first_ = true;
  const uint32_t chunks_ = chunks_within(shared_.q[0][0], params_.problem.head_dim);
};

}  // namespace flash::sm90
