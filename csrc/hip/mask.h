// Which streamed rows a workgroup visits, and which scores of a tile are hidden.
//
// Each source of masks narrows range() or skips tiles in next(), adds its BlockFlag to classify()
// and has a step in apply().
#pragma once

#include "hip/cells.h"
#include "hip/segments.h"

namespace flash::hip {

// For one query head.
template <class C, class Work = Assignment<C>>
class Mask {
 public:
  FLASH_DEVICE Mask(const Problem& problem, const Scratch& scratch, const Work& work, int head)
      : problem_(problem),
        scratch_(scratch),
        work_(work),
        cells_(problem, work, head),
        sight_(work.wave_sight()) {
    if (kMasksAbsentRows && ballot(!work.is_used(C::kBlocks - 1))) sight_.of_all = {0, 0};
  }

  // The same in every wave, and for every head. Tiles count from its beginning.
  FLASH_DEVICE Interval range() const {
    Interval seen = work_.seen();
    if constexpr (C::kHasEveryOption) {
      if (scratch_.key_segments && !seen.empty()) return segments().narrow(seen);
      if (problem_.mask.cells && !seen.empty()) seen.begin &= -C::kStreamedRows;
    }
    return seen;
  }

  // The first tile from row `first` on that the workgroup visits, or else a row from `end` on.
  // Every lane must ask together, for rising rows.
  FLASH_DEVICE int next(int first, int end) {
    if constexpr (C::kHasEveryOption) {
      if (problem_.mask.cells) return cells_.next(first, end);
    }
    return first;
  }

  // What this wave sees of the tile from row `first` on.
  FLASH_DEVICE uint32_t classify(int first) const {
    if (sight_.is_hidden(first, C::kStreamedRows)) return kHidden | kCrossesBand;
    uint32_t flags = sight_.is_full(first, C::kStreamedRows) ? 0 : kCrossesBand;
    if constexpr (C::kHasEveryOption) {
      if (scratch_.key_segments) flags |= segments().classify(first);
      if (problem_.mask.cells) flags |= cells_.classify(first);
    }
    if constexpr (kHasTree) {
      if (problem_.tree_mask && first + C::kStreamedRows > first_draft()) flags |= kHoldsDrafts;
    }
    return flags;
  }

  FLASH_DEVICE void apply(Scores<C>& scores, int first, uint32_t flags) const {
    if constexpr (C::kHasEveryOption) {
      // First, so that the others hide the NaN of a bad cell too.
      if (flags & kCrossesCells) cells_.mask(scores, first);
      if (flags & kMixesSegments) segments().mask(scores, first);
    }
    if (flags & kCrossesBand) apply_band(scores, first);
    if constexpr (kHasTree) {
      if (flags & kHoldsDrafts) apply_tree(scores, first);
    }
  }

 private:
  static constexpr bool kHasTree = C::kPass == Pass::kDecode;
  static constexpr uint32_t kHoldsDrafts = kFirstFreeFlag;
  // Their recomputed weights may overflow, and this pass sums over resident rows too.
  static constexpr bool kMasksAbsentRows = C::kSinglePass;

  FLASH_DEVICE Segments<C> segments() const { return {problem_, scratch_, work_}; }

  FLASH_DEVICE void apply_band(Scores<C>& scores, int first) const {
    scores.for_each(first, [&](int block, int slot, int row) {
      const Interval seen = work_.band.seen_by(work_.token(block));
      const unsigned count =
          kMasksAbsentRows && !work_.is_used(block) ? 0 : greater(seen.size(), 0);
      if (unsigned(row - seen.begin) >= count) {
        scores.values[block][slot] = -kInfinity;
      }
    });
  }

  FLASH_DEVICE int first_draft() const { return work_.keys().length - problem_.queries.rows; }

  // Rows that do not exist stand for the last that does.
  FLASH_DEVICE void apply_tree(Scores<C>& scores, int first) const {
    const int drafts = problem_.queries.rows;
    const uint8_t* tree = problem_.tree_mask + int64_t{work_.sequence} * problem_.tree_batch_stride;
    scores.for_each(first - first_draft(), [&](int block, int slot, int draft) {
      const unsigned row = lesser(work_.token(block), drafts - 1);
      const bool keeps = tree[row * drafts + clamp(draft, 0, drafts - 1)];
      if (draft >= 0 && !keeps) scores.values[block][slot] = -kInfinity;
    });
  }

  const Problem& problem_;
  const Scratch& scratch_;
  const Work& work_;
  Cells<C, Work> cells_;
  Sight sight_;
};

}  // namespace flash::hip
