// What the host hands the split forward and the kernels before and after it.
#pragma once

#include <cuda.h>

#include "core/pieces.h"
#include "cuda/common/divisor.h"

namespace flash::sm90 {

// The channels of a row that a quad of lanes merges at a time.
inline constexpr int kShortStrip = 16, kLongStrip = 64;

// K and V count as paged: without a table, sequence b has page b.
struct PieceParams : ForwardArgs {
  Schedule schedule;
  PiecePlan plan;
  cuda::Divisor packed_heads, units;
  cuda::Divisor members;                    // of a team
  cuda::Divisor short_strips, long_strips;  // in a row of the output

  static PieceParams of(const ForwardArgs& args, const PieceSchedule& planned) {
    const auto& [schedule, plan] = planned;
    const int units = schedule.units.size();
    return {args,
            schedule,
            plan,
            cuda::Divisor(schedule.heads_per_unit),
            cuda::Divisor(units),
            cuda::Divisor(schedule.tiles_per_sequence * units),
            cuda::Divisor(ceil_div(args.problem.value_dim, kShortStrip)),
            cuda::Divisor(ceil_div(args.problem.value_dim, kLongStrip))};
  }
};

struct ChunkStrides {
  uint32_t batch_stride, row_stride, head_stride;

  FLASH_INLINE int offset(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
};

struct SplitParams : PieceParams {
  CUtensorMap maps[2];    // of K and V, as (channel, slot, head, page)
  CUtensorMap query_map;  // as (channel, head, token, batch), with boxes of a consumer's rows
  int box_rows;           // of K and V, or 0 if they have no maps
  bool boxes_queries;     // whether Q has one
  cuda::Divisor page_size, units_per_stream;
  float scale_log2;
  bool guesses;                   // whether teams plan from GuessedLengths
  ChunkStrides chunk_strides[3];  // of Q, K and V
  bool is_compact;       // those are aligned and each within 32 GB, so an int counts their chunks
  bool has_whole_lines;  // and the rows of K and V begin on a line and fill their tiles' panels
  bool outgrows_l2;
  bool has_key_bias;  // one that all the rows of a tile share
};

}  // namespace flash::sm90
