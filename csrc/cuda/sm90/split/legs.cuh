// What the scheduler warp hands on, in the split forward and in the wide one.
#pragma once

#include "core/pieces.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/scheduler.cuh"

namespace flash::sm90 {

// What the consumers take for a tile: a piece, or up to longest_leg() keys of one.
struct Leg : Piece {
  bool resumes;  // an earlier leg has left its sums
  bool pauses;   // a later one follows
};

// With all that its copiers would otherwise have to work out.
template <class Config>
struct PlannedLeg : Leg {
  bool read_once;  // its keys will not be wanted again while they could still be in L2
  int kv_head;
  uint32_t idle_warps;  // as flags of a Step
  Interval seen;        // keys that may be read
  Interval boxed;       // blocks that can come by TMA
  Interval fast;        // blocks that the fast loop takes
  TileBlocks<0, Config::kColumns, Config::kSegments, Config::kCells> classifier;
};

// The life of a copier. Calls visit(leg, ask_for_next) for each leg, which must call ask_for_next()
// once.
template <class Storage, class Visit>
FLASH_DEVICE void follow_legs(Storage& shared, Visit visit) {
  PipelineState<1> at;
  for (unsigned serial = 0;; ++serial, at.advance()) {
    shared.leg_pipeline.await_full(at);
    auto& leg = shared.work[serial];
    if (uniform(leg.unit) == kNoUnit) break;
    visit(leg, [&] { shared.leg_pipeline.release(at); });
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace flash::sm90
