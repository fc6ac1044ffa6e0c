// How two thread blocks share a tile of 128 rows.
//
// A lone block of 64 rows needs its keys faster than L2 gives them. So the two members of a cluster
// follow the same legs, and each loads half of a block's boxes for both. Nothing else is shared.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace flash::sm90 {

// Of this thread block's rows, within the tile.
FLASH_DEVICE int first_own_row() { return ptx::cluster_rank() * kWarpgroupRows; }

// A Pipeline<1> from the first member's scheduler to the copiers of both.
class LegPipeline {
 public:
  FLASH_DEVICE void init(int reading_warps) {
    full_.init(1);
    empty_.init(reading_warps * ptx::cluster_size());
  }

  FLASH_DEVICE void await_empty(PipelineState<1> at) { empty_.wait(at.phase ^ 1); }
  FLASH_DEVICE void await_full(PipelineState<1> at) { full_.wait(at.phase); }

  template <class Entry>
  FLASH_DEVICE void post(const Entry& entry) {
    constexpr int kWords = sizeof(Entry) / 4;
    static_assert(kWords <= 32, "a lane sends a word");
    __syncwarp();
    if (ptx::cluster_size() > 1) {
      if (lane() == 0) ptx::arrive_expecting_in(1, full_, sizeof(Entry));
      if (lane() < kWords)
        ptx::send_word(1, reinterpret_cast<const uint32_t*>(&entry)[lane()], full_);
    }
    arrive_as_warp(full_);
  }

  FLASH_DEVICE void release(PipelineState<1>) {
    __syncwarp();
    if (ptx::elect_one()) ptx::arrive_in(0, empty_);
  }

 private:
  ptx::Barrier full_, empty_;
};

// Where a warp of each member waits for the other. Each arrives at home first, so that neither
// barrier can get a whole phase ahead of its warp.
class Meeting {
 public:
  FLASH_DEVICE void init() { both_.init(2); }

  FLASH_DEVICE void attend(PipelineState<1>& at) {
    __syncwarp();
    if (ptx::elect_one()) {
      both_.arrive();
      ptx::arrive_in(ptx::cluster_rank() ^ 1, both_);
    }
    both_.wait(at.phase);
    at.advance();
  }

 private:
  ptx::Barrier both_;
};

}  // namespace flash::sm90
