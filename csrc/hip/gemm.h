// The two GEMMs between a tile in LDS and rows in registers.
//
// Both put the streamed tile on the left and resident rows in the columns. A product's result is
// laid out like its right operand, so the scores that dot_rows() gives feed Accumulator::add()
// without leaving their registers.
#pragma once

#include "hip/matrix.h"
#include "hip/shared_tile.h"

namespace flash::hip {

// A wave's resident rows, as right operands. The groups split each step of kDepth channels.
template <class C>
class ResidentRows {
 public:
  static constexpr int kSteps = C::kDim / kDepth;

  // row_of(block).load(channel) gives eight channels of this lane's row in a block.
  template <class RowOf>
  FLASH_DEVICE explicit ResidentRows(RowOf row_of) {
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      const auto row = row_of(block);
      FLASH_UNROLL
      for (int part = 0; part < kHeldParts; ++part) {
        const int group = C::kShortOfRegisters ? lane_group() : Operand::group_of(part);
        FLASH_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          parts_[block][part][step] = row.load(step * kDepth + group * 8);
        }
      }
      if constexpr (C::kLifts) units_[block] = lift_row<kSteps, kGroups, kBlock>(parts_[block][0]);
    }
  }

  FLASH_DEVICE Operand operand(int block, int step) const {
    if constexpr (C::kShortOfRegisters) return Operand::from(parts_[block][0][step]);
    Operand whole;
    FLASH_UNROLL
    for (int part = 0; part < kHeldParts; ++part) whole.parts[part] = parts_[block][part][step];
    return whole;
  }

  FLASH_DEVICE float unit(int block) const { return units_[block]; }

 private:
  static constexpr int kHeldParts = C::kShortOfRegisters ? 1 : Operand::kParts;

  Fragment parts_[C::kBlocks][kHeldParts][kSteps];
  float units_[C::kBlocks];  // only if C::kLifts
};

// A value for each pair of a resident row and a streamed row. For its resident row in each block,
// a lane has kSlots of the streamed rows, and the other groups have the rest.
template <class C>
struct Scores {
  static constexpr int kSlots = C::kStreamedRows / kGroups;

  float values[C::kBlocks][kSlots];

  static FLASH_DEVICE int streamed_row(int slot, int group = lane_group()) {
    return slot / kResults * kBlock + result_row(group, slot % kResults);
  }

  template <class Visitor>
  static FLASH_DEVICE void for_each(Visitor visit) {
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      FLASH_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) visit(block, slot);
    }
  }

  // Calls visit(block, slot, row), where the tile's streamed rows count from `first`.
  template <class Visitor>
  static FLASH_DEVICE void for_each(int first, Visitor visit) {
    // Otherwise each slot's offset would hold a register for the whole loop.
    const int own_first = dialect::opaque(first + streamed_row(0));
    for_each([&](int block, int slot) { visit(block, slot, own_first + streamed_row(slot, 0)); });
  }

  // What one product takes of a row.
  FLASH_DEVICE Float8 eight(int block, int first_slot) const {
    Float8 result;
    FLASH_UNROLL
    for (int i = 0; i < 8; ++i) result[i] = values[block][first_slot + i];
    return result;
  }
};

// The dot product of every streamed row with every resident row.
template <class C>
FLASH_DEVICE Scores<C> dot_rows(const SharedTile<C>& tile, const ResidentRows<C>& resident) {
  constexpr int kStreamedBlocks = C::kStreamedRows / kBlock;
  Operand left[2][kStreamedBlocks];
  const auto read = [&](int step) {
    FLASH_UNROLL
    for (int streamed = 0; streamed < kStreamedBlocks; ++streamed) {
      FLASH_UNROLL
      for (int part = 0; part < Operand::kParts; ++part) {
        left[step % 2][streamed].parts[part] = tile.template read<Fragment>(
            streamed * kBlock + lane_in_group(), step * kDepth + Operand::group_of(part) * 8);
      }
    }
  };

  Results sums[C::kBlocks][kStreamedBlocks] = {};
  if constexpr (kReadLead > 0) read(0);
  FLASH_UNROLL
  for (int step = 0; step < resident.kSteps; ++step) {
    if (step + kReadLead < resident.kSteps) read(step + kReadLead);
    schedule_reads();
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      const Operand right = resident.operand(block, step);
      FLASH_UNROLL
      for (int streamed = 0; streamed < kStreamedBlocks; ++streamed) {
        Results& sum = sums[block][streamed];
        sum = multiply_add<C::kType>(left[step % 2][streamed], right, sum);
        // Or the compiler would put a WMMA off until its use, and hold its operands meanwhile.
        if constexpr (kIsRdna) dialect::pin(sum);
      }
    }
  }

  Scores<C> scores;
  scores.for_each([&](int block, int slot) {
    float& score = scores.values[block][slot] = sums[block][slot / kResults][slot % kResults];
    if constexpr (C::kLifts) score *= tile.unit(scores.streamed_row(slot)) * resident.unit(block);
  });
  return scores;
}

// For each resident row, a weighted sum of streamed rows.
//
// This product needs the tile transposed, and takes four instructions' results for each span.
// gfx950 transposes as it reads, so result m has the span's channels from 16m on. Elsewhere lane i
// reads channels 4i to 4i + 3 and deals them out, so result m has channels m, m + 4 and so on.
template <class C>
class Accumulator {
 public:
  FLASH_DEVICE void add(const SharedTile<C>& tile, const Scores<C>& weights) {
    constexpr int kSteps = Scores<C>::kSlots / 8 * kSpans;
    Quads quads[2];
    if constexpr (kReadLead > 0) quads[0] = read(tile, 0, 0);
    Weights right;
    FLASH_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int next = step + kReadLead, span = step % kSpans;
      if (next < kSteps) quads[next % 2] = read(tile, next / kSpans * 8, next % kSpans);
      schedule_reads();
      if (span == 0) right = round(tile, weights, step / kSpans * 8);
      add_span(quads[step % 2], right, span);
    }
  }

  FLASH_DEVICE void scale(int block, float factor) {
    FLASH_UNROLL
    for (Results& sum : sums_[block]) sum *= factor;
  }

  // Calls visit(channel, sums) for each run of four channels that this lane has of a block's row.
  template <class Visitor>
  FLASH_DEVICE void for_each_quad(int block, Visitor visit) const {
    // Otherwise the channels of one sweep's results would hold registers all through the next.
    int group = lane_group();
    if constexpr (C::kShortOfRegisters) dialect::pin(group);
    FLASH_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const Results* sums = sums_[block] + 4 * span;
      FLASH_UNROLL
      for (int i = 0; i < kResults; ++i) {
        if constexpr (kReadsTransposed) {
          visit(span * kSpan + i * kBlock + result_row(group, 0), sums[i]);
        } else {
          visit(span * kSpan + 4 * result_row(group, i),
                Float4{sums[0][i], sums[1][i], sums[2][i], sums[3][i]});
        }
      }
    }
  }

  // Writes the sums times `factor`, or `filler` where the row is not `used`.
  FLASH_DEVICE void store(int block, GlobalRow target, float factor, bool used,
                          float filler) const {
    for_each_quad(block, [&](int channel, Float4 sums) {
      target.store(channel, narrow<C::kType>(used ? sums * factor : Float4(filler)));
    });
  }

 private:
  static constexpr int kSpans = C::kDim / kSpan;

  // A span of the rows of eight slots, as it comes from LDS.
  struct Quads {
    HalfFragment quad[Operand::kParts][8];

    FLASH_DEVICE Operand left(int m) const {
      Operand result = {};
      FLASH_UNROLL
      for (int part = 0; part < Operand::kParts; ++part) {
        const HalfFragment* rows = quad[part];
        Fragment& values = result.parts[part];
        if constexpr (kReadsTransposed) {
          values.lo = rows[2 * m];
          values.hi = rows[2 * m + 1];
        } else {
          const auto word = [&](int i) {
            return __builtin_bit_cast(Vector<uint32_t, 2>, rows[i])[m / 2];
          };
          values = halves_of(m % 2, word);
        }
      }
      return result;
    }
  };

  struct Weights {
    Operand operands[C::kBlocks];
    float units[C::kBlocks];  // only if C::kLifts
  };

  static FLASH_DEVICE Quads read(const SharedTile<C>& tile, int first_slot, int span) {
    Quads quads;
    FLASH_UNROLL
    for (int part = 0; part < Operand::kParts; ++part) {
      const auto row = [&](int slot) {
        return Scores<C>::streamed_row(first_slot + slot, Operand::group_of(part));
      };
      FLASH_UNROLL
      for (int i = 0; i < 8; ++i) {
        HalfFragment& quad = quads.quad[part][i];
        if constexpr (kReadsTransposed) {
          quad = tile.read_transposed(row(i % 2 * 4), span * kSpan + i / 2 * kBlock);
        } else {
          quad = tile.template read<HalfFragment>(row(i), span * kSpan + lane_in_group() * 4);
        }
      }
    }
    return quads;
  }

  static FLASH_DEVICE Weights round(const SharedTile<C>& tile, const Scores<C>& weights,
                                    int first_slot) {
    Weights rounded;
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      Float8 values = weights.eight(block, first_slot);
      if constexpr (C::kLifts) {
        FLASH_UNROLL
        for (int i = 0; i < 8; ++i) values[i] *= tile.unit(weights.streamed_row(first_slot + i));
        rounded.units[block] = lift_weights(values);
      }
      rounded.operands[block] = Operand::from(narrow_quickly<C::kType>(values));
    }
    return rounded;
  }

  FLASH_DEVICE void add_span(const Quads& quads, const Weights& right, int span) {
    FLASH_UNROLL
    for (int m = 0; m < 4; ++m) {
      if constexpr (kIsRdna) schedule_reads();
      const Operand left = quads.left(m);
      FLASH_UNROLL
      for (int block = 0; block < C::kBlocks; ++block) {
        Results& sum = sums_[block][4 * span + m];
        if constexpr (C::kLifts) {
          sum +=
              multiply_add<C::kType>(left, right.operands[block], Results{}) * right.units[block];
        } else {
          sum = multiply_add<C::kType>(left, right.operands[block], sum);
        }
      }
    }
  }

  Results sums_[C::kBlocks][4 * kSpans] = {};
};

}  // namespace flash::hip
