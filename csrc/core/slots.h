// The tiles of a call whose lengths are known only on the device.
#pragma once

#include "core/schedule.h"
#include "core/sequence.h"

namespace flash {

// The verdict of one of `threads` threads on a packed call's starts. All must agree.
FLASH_INLINE bool starts_seem_valid(const Problem& problem, const Side& rows, int thread,
                                    int threads) {
  if (!problem.packed()) return true;
  bool valid = 0 <= rows.starts[0] && rows.starts[0] <= rows.rows;  // even in an empty batch
  for (int sequence = thread; sequence < problem.batch; sequence += threads) {
    valid &= has_valid_bounds(problem.queries, sequence);
    valid &= has_valid_bounds(problem.keys, sequence);
  }
  return valid;
}

// Whether one of `threads` threads finds a packed sequence in the share, or rows that none owns.
// Any may.
FLASH_INLINE bool finds_any_in(Share share, const Problem& problem, int thread, int threads) {
  const Side& queries = problem.queries;
  bool found = queries.starts[0] > 0 || queries.starts[problem.batch] < queries.rows;
  for (int sequence = thread; sequence < problem.batch; sequence += threads) {
    found |= share.has(span_of(queries, sequence).capacity, span_of(problem.keys, sequence).length);
  }
  return found;
}

// The tile that a slot of the list's capacity stands for. It is empty, with `row` past
// `row_capacity`, in slots that no sequence needs.
class SlotReader {
 public:
  FLASH_INLINE SlotReader(const Problem& problem, const Schedule& schedule, bool starts_are_valid,
                          const int32_t* first_slots = nullptr)
      : problem_(problem),
        schedule_(schedule),
        rows_(schedule_.rows_of(problem_)),
        first_slots_(first_slots),
        starts_are_valid_(starts_are_valid) {}

  FLASH_INLINE Tile operator()(int slot) const {
    if (!problem_.packed()) {
      const int tiles = schedule_.tiles_per_sequence;
      return in_sequence(schedule_.batches.begin + slot / tiles, slot % tiles);
    }
    if (!starts_are_valid_) return padding(0, rows_.rows, slot, true);

    // The last sequence whose slots begin at or before this one.
    int sequence = -1;
    for (int last = problem_.batch; sequence < last;) {
      const int middle = (sequence + last + 1) >> 1;
      if (first_slot(middle) <= slot) {
        sequence = middle;
      } else {
        last = middle - 1;
      }
    }
    return in_packed(sequence, slot - first_slot(sequence));
  }

  // Only if the starts are valid. Sequences -1 and `batch` are the rows before and after all
  // others.
  FLASH_INLINE Tile in_packed(int sequence, int tile) const {
    if (sequence < 0) return padding(0, rows_.starts[0], tile, false);
    if (sequence == problem_.batch) return padding(rows_.starts[sequence], rows_.rows, tile, false);
    return in_sequence(sequence, tile);
  }

  FLASH_INLINE Tile in_sequence(int sequence, int tile) const {
    return in_sequence(sequence, tile, schedule_.columns_of(problem_));
  }

  FLASH_INLINE Tile in_sequence(int sequence, int tile, const Side& all_columns) const {
    const Span rows = span_of(rows_, sequence);
    const Span columns = span_of(all_columns, sequence, first_slots_);
    const bool is_taken = schedule_.keys_resident
                              ? schedule_.share.has(columns.capacity, rows.length)
                              : schedule_.share.has(rows.capacity, columns.length);
    if (!is_taken) return {};
    return {sequence,      first_row(tile), rows.start,     rows.length,
            rows.capacity, columns.start,   columns.length, !(rows.valid && columns.valid)};
  }

 private:
  // One spare slot for each sequence covers its partial tile, so no prefix sum is needed.
  FLASH_INLINE int first_slot(int sequence) const {
    return sequence < 0 ? 0 : rows_.starts[sequence] / schedule_.tile_rows + sequence + 1;
  }

  FLASH_INLINE int first_row(int tile) const {
    return lesser(tile, schedule_.tiles_per_sequence) * schedule_.tile_rows;
  }

  FLASH_INLINE Tile padding(int begin, int end, int tile, bool poisoned) const {
    return {0, first_row(tile), begin, 0, end - begin, 0, 0, poisoned};
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const Side& rows_;
  const int32_t* first_slots_;
  bool starts_are_valid_;
};

}  // namespace flash
