// What the host hands the split forward and the kernels before and after it.
#pragma once

#include <cuda.h>

#include "core/pieces.h"
#include "cuda/common/divisor.h"

namespace flash::sm90 {

// K and V count as paged: without a table, sequence b has page b.
struct PieceParams : ForwardArgs {
  Schedule schedule;
  PiecePlan plan;
  cuda::Divisor packed_heads, units;
  cuda::Divisor members;  // of a team

  static PieceParams of(const ForwardArgs& args, const PieceSchedule& planned) {
    const auto& [schedule, plan] = planned;
    const int units = schedule.units.size();
    return {args,
            schedule,
            plan,
            cuda::Divisor(schedule.heads_per_unit),
            cuda::Divisor(units),
            cuda::Divisor(schedule.tiles_per_sequence * units)};
  }
};

struct SplitParams : PieceParams {
  CUtensorMap maps[2];  // of K and V, as (channel, slot, head, page)
  int box_rows;         // of those maps, or 0 if there are none
  cuda::Divisor page_size, units_per_stream;
  float scale_log2;
  int prefetched_blocks;  // by each member of a team, while the previous kernel ends
  int dev;                // DEV
  bool outgrows_l2;
  bool has_key_bias;  // one that all the rows of a tile share
};

}  // namespace flash::sm90
