// The emulated GPU: what tests set, and what they read back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace emulator {

struct Gpu {
  int multiprocessors = 1;
  int shared_bytes = 0;              // the most that a block may ask for
  bool reversed = false;             // runs blocks, and the warps of a block, from last to first
  int ignored_barrier = 0;           // a planted fault: warps run through their nth barrier
  bool reports_loads_early = false;  // another: a barrier does not wait for TMA

  // Integers that each block sees at this address until it has waited for the previous kernel.
  uintptr_t stale_address = 0;
  std::vector<int32_t> stale_values;
  bool is_stale = false;

  void show_stale_values(bool stale) {
    if (std::exchange(is_stale, stale) == stale) return;
    std::swap_ranges(stale_values.begin(), stale_values.end(),
                     reinterpret_cast<int32_t*>(stale_address));
  }

  long bank_conflicts = 0;  // in ldmatrix
  std::vector<const void*> launched;
};

inline Gpu gpu;

}  // namespace emulator
