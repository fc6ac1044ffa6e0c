// The two ways in which a thread block comes by its pieces: from the list, or as one of a team. All
// lanes of a warp call next() together, and one writes the piece. It is false after the last. Then
// they call file(), which tells the merge.
#pragma once

#include "core/blocks.h"
#include "core/slots.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/guessed_lengths.h"
#include "cuda/sm90/split/params.h"

namespace flash::sm90 {

using namespace cuda;

class ListedPieces {
 public:
  FLASH_DEVICE explicit ListedPieces(const PieceParams& params)
      : params_(params), first_queue_(blockIdx.x < params.plan.counts->streaming_workers) {}

  FLASH_DEVICE bool next(Piece& piece) {
    const PiecePlan& plan = params_.plan;
    for (; emptied_ < kPieceQueues; ++emptied_) {
      const int queue = first_queue_ ^ emptied_;
      const int listed = plan.counts->listed[queue];
      if (listed == 0) continue;
      const int ticket = uniform(lane() == 0 ? atomicAdd(&plan.counts->tickets[queue], 1) : 0);
      if (ticket >= listed * params_.units.value()) continue;
      // All heads of a stream start together, and so read DRAM in whole tokens.
      const bool streams = queue == kStreamQueue;
      const auto [entry, unit] =
          list_place(params_.schedule, streams ? 1 : params_.schedule.chunk_tiles, listed, ticket);
      if (lane() == 0) {
        piece = plan.list[(streams ? plan.counts->listed[kComputeQueue] : 0) + entry];
        piece.unit = unit;
      }
      return true;
    }
    return false;
  }

  FLASH_DEVICE void file() {}  // the list has done that

 private:
  const PieceParams& params_;
  int first_queue_, emptied_ = 0;
};

// A lane stands for a sequence, 32 at a time.
template <int kColumns, bool kChunks>
class TeamPieces {
 public:
  // Only file() writes to global memory, so a first piece may be found from guessed lengths.
  FLASH_DEVICE explicit TeamPieces(const PieceParams& params, const GuessedLengths* guess = nullptr)
      : params_(params), guess_(guess) {
    // Downwards, which leaves the first sequences at hand.
    int length = 0;
    first_sequence_ = round_up<unsigned>(params.problem.batch, 32);
#pragma unroll 1
    while (first_sequence_ > 0) length += move_to(first_sequence_ - 32);
    teams_ = Teams::for_line(params.plan.teams, __reduce_add_sync(kAllLanes, length));
  }

  FLASH_DEVICE bool next(Piece& piece) {
    waiting_ &= waiting_ - 1;
    while (!waiting_) {
      if (has_begun_ && first_sequence_ + 32 >= params_.problem.batch) return false;
      const int start = __shfl_sync(kAllLanes, stretch_.end, 31);
      const int length = has_begun_ ? move_to(first_sequence_ + 32) : own_length();
      has_begun_ = true;
      stretch_.end = start + running_sum(length);
      stretch_.begin = stretch_.end - length;
      const Interval sharing = teams_.sharing(stretch_);
      if (__shfl_sync(kAllLanes, sharing.begin, 0) > team()) return false;
      waiting_ = __ballot_sync(kAllLanes, length > 0 && sharing.covers(team(), 1));
    }
    if (has_piece()) describe(piece);
    return true;
  }

  FLASH_DEVICE void file() {
    if (!params_.plan.may_split || tile_and_unit().remainder > 0) return;
    if (lane() < 2 && !has_filed_) own_share(lane()).pieces = 0;
    has_filed_ = true;
    __syncwarp();
    const Interval sharing = teams_.sharing(stretch_);
    if (!has_piece() || sharing.size() == 1) return;
    own_share(team() == sharing.begin) = {tile_, first_partial(sharing), sharing.size(),
                                          team() - sharing.begin};
  }

 private:
  FLASH_DEVICE int team() const { return params_.members.divide(blockIdx.x).quotient; }
  FLASH_DEVICE Divisor::Result tile_and_unit() const {
    return params_.units.divide(params_.members.divide(blockIdx.x).remainder);
  }
  FLASH_DEVICE bool has_piece() const { return lane() == __ffs(waiting_) - 1; }

  FLASH_DEVICE MergeShare& own_share(bool begins_tile) const {
    const int number = begins_tile * params_.plan.workers + blockIdx.x;
    return params_.plan.merge_shares[params_.units.divide(number).quotient];
  }
  FLASH_DEVICE int first_partial(Interval sharing) const {
    return teams_.first_place(tile_and_unit().quotient, sharing) * params_.plan.tile_rows;
  }

  // Gives own_length().
  FLASH_DEVICE int move_to(int first_sequence) {
    const Problem& problem = params_.problem;
    const SlotReader slots(problem, params_.schedule, true, params_.cache.first_slots);
    const Side keys = guess_ ? guess_->in_place_of(problem.keys) : problem.keys;
    const int sequence = (first_sequence_ = first_sequence) + lane();
    tile_ = sequence < problem.batch ? slots.in_sequence(sequence, tile_and_unit().quotient, keys)
                                     : Tile{};
    const Band band = band_of(problem, tile_, false, kChunks);
    blocks_ = blocks_of(Sight::of(band, 0, band.rows).of_any, kColumns);
    if (blocks_.empty()) blocks_ = {0, 1};
    return own_length();
  }

  // 0 if there is no such sequence, or another kernel has it.
  FLASH_DEVICE int own_length() const { return tile_.row_capacity ? Teams::length_of(blocks_) : 0; }

  FLASH_DEVICE void describe(Piece& piece) const {
    const Interval sharing = teams_.sharing(stretch_);
    const int own_partial =
        first_partial(sharing) + (team() - sharing.begin) * rows_in_use(params_.schedule, tile_);
    piece = {tile_, teams_.part(team(), sharing, stretch_, blocks_),
             sharing.size() > 1 ? own_partial : kWholeTile, tile_and_unit().remainder};
  }

  const PieceParams& params_;
  const GuessedLengths* guess_;
  bool has_begun_ = false, has_filed_ = false;
  Teams teams_;
  int first_sequence_;
  Tile tile_ = {};
  Interval blocks_;  // that any of the sequence's tiles sees
  Interval stretch_ = {0, 0};
  uint32_t waiting_ = 0;  // lanes with a piece for this team, from the one at hand on
};

}  // namespace flash::sm90
