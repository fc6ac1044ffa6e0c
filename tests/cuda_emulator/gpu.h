// The emulated GPU: what tests set, and what they read back.
#pragma once

#include <vector>

namespace emulator {

struct Gpu {
  int multiprocessors = 1;
  int shared_bytes = 0;              // the most that a block may ask for
  bool reversed = false;             // runs blocks, and the warps of a block, from last to first
  int ignored_barrier = 0;           // a planted fault: warps run through their nth barrier
  bool reports_loads_early = false;  // another: a barrier does not wait for TMA

  long bank_conflicts = 0;  // in ldmatrix
  std::vector<const void*> launched;
};

inline Gpu gpu;

}  // namespace emulator
