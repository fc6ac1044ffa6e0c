// The main loop of every kernel: the streamed rows that a workgroup sees, a tile at a time.
//
// While the waves work on one stage of LDS, the next tile is on its way into their registers, and
// goes from there into the other stage. So one barrier a tile says both that the next stage is
// whole and that nobody reads the last any more.
#pragma once

#include "hip/shared_tile.h"

namespace flash::hip {

// K and V, or Q and dO.
template <class C>
struct TilePair {
  SharedTile<C> scored, other;
};

// Two, unless that would leave room for fewer workgroups than the registers do. One stage needs a
// second barrier.
template <class C, class Stage>
struct Stages {
  static constexpr int kCount = 2 * sizeof(Stage) * C::kWavesPerSimd <= kLdsBytes ? 2 : 1;

  Stage stage[kCount];
};

// Brings the rows before `end` of two strided tensors.
template <class C>
class StridedLoader {
 public:
  FLASH_DEVICE StridedLoader(const GlobalRows& scored, const GlobalRows& other, int end)
      : scored_(scored), other_(other), end_(end) {}

  FLASH_DEVICE void fetch(int first) {
    const int end = lesser(first + C::kStreamedRows, end_);
    fetch(next_scored_, scored_.from(first, end));
    fetch(next_other_, other_.from(first, end));
  }

  FLASH_DEVICE void commit(TilePair<C>& tiles) {
    next_scored_.commit(tiles.scored);
    next_other_.commit(tiles.other);
  }

 private:
  static FLASH_DEVICE void fetch(Prefetch<C>& next, const GlobalRows& rows) {
    if constexpr (C::kGeneral) {
      next.fetch([&](int row, int channel) { return rows[row].load(channel); });
    } else {
      const BufferRows buffer(rows);
      next.fetch([&](int row, int channel) { return buffer.load(row, channel); });
    }
  }

  GlobalRows scored_, other_;
  int end_;
  Prefetch<C> next_scored_, next_other_;
};

// For each tile of `rows` that `mask` visits, calls consume(stage, first_row), and then
// follow(stage, first_row) once all waves have consumed it and before any consumes that stage
// again. By then the loader's part of it may hold another tile. The loader is asked for one tile
// beyond `rows`, which it must not read.
template <class C, class Stage, class Mask, class Loader, class Consumer, class Follower>
FLASH_DEVICE void stream_tiles(Interval rows, Mask& mask, Loader& loader, Stages<C, Stage>& stages,
                               Consumer consume, Follower follow) {
  int next = mask.next(rows.begin, rows.end);
  if (next >= rows.end) return;
  loader.fetch(next);
  loader.commit(stages.stage[0]);
  workgroup_barrier();

  unsigned current = 0;
  for (int first = next; first < rows.end; first = next) {
    Stage& stage = stages.stage[current];
    next = mask.next(first + C::kStreamedRows, rows.end);
    loader.fetch(next);
    consume(stage, first);
    constexpr bool kOverwrites = Stages<C, Stage>::kCount == 1;
    if constexpr (kOverwrites) workgroup_barrier();
    current = (current + 1) % stages.kCount;
    loader.commit(stages.stage[current]);
    if constexpr (kOverwrites) follow(stage, first);
    workgroup_barrier();
    if constexpr (!kOverwrites) follow(stage, first);
  }
}

template <class C, class Stage, class Mask, class Loader, class Consumer>
FLASH_DEVICE void stream_tiles(Interval rows, Mask& mask, Loader& loader, Stages<C, Stage>& stages,
                               Consumer consume) {
  stream_tiles(rows, mask, loader, stages, consume, [](Stage&, int) {});
}

}  // namespace flash::hip
