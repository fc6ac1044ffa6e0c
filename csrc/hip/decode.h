// The forward pass for few queries, and for any number over a KV cache.
//
// A row is one query head of one token, so a tile reads its KV head once for the whole group. The
// keys are cut into pieces for several workgroups, as in Flash-Decoding (Dao et al., 2023).
#pragma once

#include <type_traits>

#include "hip/decode_params.h"
#include "hip/forward.h"

namespace flash::hip {

// One piece of the keys that one tile of rows sees. It stands in for an Assignment.
template <class C>
class Piece {
  static_assert(C::kBlocks == 1, "a lane has one head");

 public:
  int kv_head, head;  // the latter is this lane's
  int sequence;
  Span resident, streamed = {};  // of tokens, and of slots
  Band band;
  int index, count;  // among the tile's pieces

  FLASH_DEVICE Piece(const DecodeArgs& args, const Scratch& scratch, const Grid& grid)
      : group_(args.problem.group()) {
    const Problem& problem = args.problem;
    const Grid::Place place = grid.place_of(workgroup_index());
    const TileFinder finder = {problem, problem.queries, C::kResidentRows, group_};
    const TilePosition tile = finder.find(place.tile, scratch);
    sequence = tile.sequence;
    resident = tile.tokens;
    if (tile.in_sequence) {
      streamed = slots_of(args, sequence);
      if (!streamed.valid) resident = {resident.start, 0, resident.capacity, false};
    }
    band = make_band(problem, resident.length, streamed.length, /*takes_chunks=*/true);

    tile_first_ = finder.longest_first(tile) * C::kResidentRows;
    // RDNA has more waves than a tile has blocks. The others only load.
    const int wave_offset = wave_index() * kBlock;
    wave_first_ = wave_offset < C::kResidentRows ? tile_first_ + wave_offset : kMaxRows;
    const unsigned row = wave_first_ + lane_in_group();
    token_ = row / group_;
    kv_head = place.kv_head;
    head = kv_head * group_ + row % group_;

    const Interval keys = sight(tile_first_, C::kResidentRows).of_any;
    const int tiles = ceil_div(greater(keys.size(), 0), C::kStreamedRows);
    const int most = args.splits.most_pieces_of(resident.length);
    const int each = greater(ceil_div(tiles, most), args.splits.least_tiles);
    index = place.member;
    count = greater(ceil_div(tiles, each), 1);
    const int first = keys.begin + lesser(index, count) * each * C::kStreamedRows;
    seen_ = keys.within({first, first + each * C::kStreamedRows});
  }

  FLASH_DEVICE bool idle() const {
    return tile_first_ >= resident.capacity * group_ || index >= count;
  }
  FLASH_DEVICE const Span& queries() const { return resident; }
  FLASH_DEVICE const Span& keys() const { return streamed; }

  FLASH_DEVICE int token(int = 0) const { return token_; }
  FLASH_DEVICE bool is_used(int = 0) const { return token_ < resident.length; }
  FLASH_DEVICE bool exists() const { return token_ < resident.capacity; }

  FLASH_DEVICE Interval seen() const { return seen_; }
  FLASH_DEVICE Sight wave_sight() const { return sight(wave_first_, kBlock); }

  // This lane's row of Q or of the output.
  FLASH_DEVICE GlobalRow row_of(const HeadTensor& tensor, int channels) const {
    return GlobalRow::at(tensor, sequence, resident.start + token_, head, channels);
  }

  // Where this lane's row leaves its first piece. Only if it is used, and cut.
  FLASH_DEVICE int64_t first_place(const DecodeArgs& args) const {
    const Problem& problem = args.problem;
    const int64_t earlier_queries =
        problem.packed() ? resident.start : int64_t{sequence} * problem.queries.rows;
    return args.splits.results_before(sequence, earlier_queries) * problem.heads +
           (int64_t{token_} * problem.heads + head) * args.splits.most_pieces_of(resident.length);
  }

 private:
  // A sequence's keys lie in the slots from `start` on.
  static FLASH_DEVICE Span slots_of(const ForwardArgs& args, int sequence) {
    const Side& keys = args.problem.keys;
    if (keys.starts) return span_of(keys, sequence);
    const int capacity = args.cache.capacity();
    const int first = args.cache.first_slots ? args.cache.first_slots[sequence] : 0;
    const int end = keys.used ? keys.used[sequence] : capacity;
    const bool valid = 0 <= first && first <= end && end <= capacity;
    return valid ? Span{first, end - first, capacity - first, true} : Span{};
  }

  FLASH_DEVICE Sight sight(unsigned first_row, int rows) const {
    const int first = first_row / group_, last = (first_row + rows - 1) / group_;
    return Sight::of(band, first, last - first + 1);
  }

  int group_, tile_first_, wave_first_, token_;
  Interval seen_;
};

// Brings keys and values from pages of any size. A thread has one row of each tile, and looks its
// page up a tile early, so that no load waits for another.
//
// A page that does not exist reads as NaN, which reaches every result that it should. Pages outside
// the piece are not looked up: they may have been freed.
template <class C, class Row>
class PagedLoader {
  using Chunk = typename Row::Chunk;
  static_assert(C::kStreamedRows == Prefetch<C>::kRowsAtOnce);

 public:
  FLASH_DEVICE PagedLoader(const ForwardArgs& args, const Piece<C>& work)
      : args_(args), work_(work) {
    look_up(work.seen().begin);
  }

  FLASH_DEVICE void fetch(int first) {
    const bool found = args_.cache.has_page(page_);
    // All ones are NaN in every type.
    const Chunk filler = is_seen(first) && !found ? ~Chunk{} : Chunk{};
    const auto load = [&](Prefetch<C, Chunk>& next, const HeadTensor& cache, int channels) {
      const Row row = Row::at(cache, page_, row_, work_.kv_head, found ? channels : 0);
      next.fetch([&](int, int channel) { return row.load(channel, filler); });
    };
    load(next_k_, args_.k, args_.problem.head_dim);
    load(next_v_, args_.v, args_.problem.value_dim);
    look_up(first + C::kStreamedRows);
  }

  FLASH_DEVICE void commit(TilePair<C>& tiles) {
    next_k_.commit(tiles.scored);
    next_v_.commit(tiles.other);
  }

 private:
  FLASH_DEVICE bool is_seen(int first) const {
    return first + Prefetch<C>::own_row() < work_.seen().end;
  }

  FLASH_DEVICE void look_up(int first) {
    page_ = -1;
    if (!is_seen(first)) return;
    const unsigned slot = work_.streamed.start + first + Prefetch<C>::own_row();
    row_ = slot % args_.cache.page_size;
    page_ = args_.cache.page_of(work_.sequence, slot / args_.cache.page_size);
  }

  const ForwardArgs& args_;
  const Piece<C>& work_;
  int page_, row_ = 0;
  Prefetch<C, Chunk> next_k_, next_v_;
};

// An FP8 cache is widened on its way into LDS, so the products are those of a 16-bit one.
template <class C, DType kCacheType>
struct Decode {
  static constexpr bool kHasCodes = kCacheType == DType::kFloat8;
  static_assert(kHasCodes || kCacheType == C::kType);

  using Params = Launch<DecodeArgs>;
  using Shared = Stages<C, TilePair<C>>;
  static constexpr int kWavesPerSimd = C::kWavesPerSimd;

  static FLASH_DEVICE void run(const Params& params, Shared& stages) {
    const DecodeArgs& args = params.args;
    const Problem& problem = args.problem;
    const Piece<C> work(args, params.scratch, params.grid);
    if (work.idle()) return;

    const auto query = [&](int) {
      return work.row_of(args.q, work.is_used() ? problem.head_dim : 0);
    };
    const auto unit = [&](const Descale& descale) {
      const bool used = kHasCodes && !work.seen().empty();
      return used ? kCodeUnit * descale.of(work.sequence, work.kv_head) : 1.f;
    };
    Attention<C, Piece<C>> wave = {.mask = {problem, params.scratch, work, work.head},
                                   .rules = {problem, work, work.head, unit(args.k_descale)},
                                   .q = ResidentRows<C>(query)};
    PagedLoader<C, std::conditional_t<kHasCodes, CodeRow, GlobalRow>> loader(args, work);
    stream_tiles(work.seen(), wave.mask, loader, stages,
                 [&](const TilePair<C>& tiles, int first) { wave.attend(tiles, first); });
    if constexpr (kHasCodes) wave.out.scale(0, unit(args.v_descale));

    const RowTotal total = wave.softmax.total(0);
    const int pieces = work.is_used() ? work.count : 1;
    if (!work.exists() || work.index >= pieces) return;
    const int64_t row =
        problem.statistic_index(work.sequence, work.head, work.resident.start + work.token());
    const int64_t first_place = work.first_place(args);
    if (args.splits.pieces && work.index == 0) args.splits.pieces[row] = {first_place, pieces};
    if (pieces == 1) {
      finish(args, work, row, total, wave.out);
    } else {
      leave(args, first_place + work.index, total, wave.out);
    }
  }

  static FLASH_DEVICE void finish(const DecodeArgs& args, const Piece<C>& work, int64_t row,
                                  RowTotal total, const Accumulator<C>& out) {
    const auto [factor, lse] = FinishedRow::of(total, args.problem, work.head);
    const float filler = work.resident.valid ? 0.f : kNaN;
    out.store(0, work.row_of(args.out, args.problem.value_dim), factor, work.is_used(), filler);
    if (args.lse) args.lse[row] = work.is_used() ? lse : filler - kInfinity;
  }

  static FLASH_DEVICE void leave(const DecodeArgs& args, int64_t place, RowTotal total,
                                 const Accumulator<C>& out) {
    args.splits.totals[place] = total;
    float* output = args.splits.outputs + place * args.problem.value_dim;
    out.for_each_quad(0, [&](int channel, Float4 sums) {
      if (channel < args.problem.value_dim) *reinterpret_cast<Float4*>(output + channel) = sums;
    });
  }
};

}  // namespace flash::hip
