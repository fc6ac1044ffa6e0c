// A copy of the key lengths in shared memory. From it, a thread block plans its first piece while
// the previous kernel still runs. That one may yet change them, so they are then read again.
#pragma once

#include "core/problem.h"

namespace flash::cuda {

class GuessedLengths {
 public:
  // Whether a call's pieces follow from nothing else on the device.
  static bool suffice_for(const ForwardArgs& args) {
    const Problem& problem = args.problem;
    return !problem.packed() && !problem.queries.used && !args.cache.first_slots &&
           (!problem.keys.used || problem.batch <= kMostSequences);
  }

  // Whether any of this thread's has changed.
  FLASH_INLINE bool read(const Problem& problem, int thread, int threads) {
    bool changed = false;
    if (!problem.keys.used) return changed;
    for (int sequence = thread; sequence < problem.batch; sequence += threads) {
      const int length = problem.keys.used[sequence];
      changed |= length != lengths_[sequence];
      lengths_[sequence] = length;
    }
    return changed;
  }

  FLASH_INLINE Side in_place_of(Side keys) const {
    if (keys.used) keys.used = lengths_;
    return keys;
  }

 private:
  // With more, two thread blocks of the decode kernel would take 32 KB from L1.
  static constexpr int kMostSequences = 160;
  int32_t lengths_[kMostSequences];
};

}  // namespace flash::cuda
