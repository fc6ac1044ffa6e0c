// A thread block's way through its tiles. A step is one block of a tile's scores.
#pragma once

#include "core/blocks.h"
#include "core/slots.h"
#include "cuda/common/fragment.cuh"

namespace flash::cuda {

struct alignas(16) Step {
  // Beside the block's own BlockFlags. A step is never hidden, which frees that bit.
  enum Flag : uint32_t {
    kEndsTile = kHidden,
    kStop = kFirstFreeFlag,  // not a block: there is no more work
    kExtreme = 2 * kStop,    // a query has an LSE that needs exact_exponent()
    // And a bit for each further warp: none of its rows sees this block.
    kFirstWarpIdle = 4 * kStop,
  };

  uint32_t flags;
  int column;                // the first, counted within the sequence
  int head;                  // the query head
  int fast_steps_after = 0;  // that have no flag, and so need not be read

  FLASH_DEVICE bool has(uint32_t any_of) const { return flags & any_of; }

  // From shared memory, by a whole warp.
  FLASH_DEVICE Step read() const {
    return {uniform(flags), column, head, uniform(fast_steps_after)};
  }
};

template <class Config>
using BlocksOf = TileBlocks<Config::kPacksHeads ? 0 : Config::kRows, Config::kColumns,
                            Config::kSegments, Config::kCells>;

template <class Config>
FLASH_DEVICE BlocksOf<Config> find_blocks(const Problem& problem, const Schedule& schedule,
                                          const Work& work) {
  static_assert(!Config::kCells || (Config::kRows <= 192 && Config::kColumns <= 128),
                "map_blocks reads three cells each way");
  return {schedule, work.tile, band_of(problem, work.tile, Config::kKeysResident, Config::kChunks),
          Config::kBackward, work.unit * schedule.heads_per_unit};
}

// A thread block's one tile, if any, in a schedule that is_unlisted(). By a whole warp.
FLASH_DEVICE bool find_unlisted_work(const Problem& problem, const Schedule& schedule, Work& work) {
  const bool valid =
      __all_sync(kAllLanes, starts_seem_valid(problem, schedule.rows_of(problem), lane(), 32));
  const unsigned units = schedule.units.size();
  const Tile tile = SlotReader(problem, schedule, valid)(blockIdx.x / units);
  if (tile.row >= tile.row_capacity) return false;
  work = {tile, schedule.units.begin + int(blockIdx.x % units)};
  return true;
}

}  // namespace flash::cuda
