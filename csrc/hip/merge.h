// Combines the pieces of each row that the decode kernel split, in an order fixed by their number.
#pragma once

#include "hip/decode_params.h"
#include "hip/softmax.h"

namespace flash::hip {

// A workgroup takes one row. Each team of its threads covers the channels, eight to a thread, and
// the teams share out the pieces.
template <DType kType>
struct MergePieces {
  static constexpr int kTeamThreads = kWidestHead / 8, kTeams = kThreads / kTeamThreads;

  struct Partial {
    RowTotal total = {-kInfinity, 0.f};
    Float8 output = {};

    FLASH_DEVICE void absorb(const Partial& other) {
      const auto factors = combine(total, other.total);
      output = output * factors[0] + other.output * factors[1];
    }
  };

  using Params = DecodeArgs;
  struct Shared {
    RowTotal totals[kThreads];
    Float8 outputs[kThreads];
  };
  static constexpr int kWavesPerSimd = 1;

  static FLASH_DEVICE void run(const DecodeArgs& args, Shared& shared) {
    const Problem& problem = args.problem;
    const Splits& splits = args.splits;
    const uint32_t row = workgroup_index(), thread = thread_index();
    const auto [first_place, pieces] = splits.pieces[row];
    if (pieces == 1) return;

    const int channel = lesser<int>(thread % kTeamThreads * 8, problem.value_dim - 8);
    Partial own;
    for (int piece = thread / kTeamThreads; piece < pieces; piece += kTeams) {
      const int64_t place = first_place + piece;
      const float* output = splits.outputs + place * problem.value_dim + channel;
      own.absorb({splits.totals[place], *reinterpret_cast<const Float8*>(output)});
    }
    shared.totals[thread] = own.total;
    shared.outputs[thread] = own.output;
    workgroup_barrier();
    if (thread * 8 >= uint32_t(problem.value_dim)) return;

    for (int other = thread + kTeamThreads; other < kThreads; other += kTeamThreads) {
      own.absorb({shared.totals[other], shared.outputs[other]});
    }
    const uint32_t token = row % problem.queries.rows, slice = row / problem.queries.rows;
    const int head = slice % problem.heads;
    const auto out = GlobalRow::at(args.out, slice / problem.heads, token, head, problem.value_dim);
    const auto [factor, lse] = FinishedRow::of(own.total, problem, head);
    out.store(channel, narrow<kType>(own.output * factor));
    if (args.lse && thread == 0) args.lse[row] = lse;
  }
};

}  // namespace flash::hip
