// A copy of the key lengths in shared memory. From it, a thread block plans its first piece while
// the previous kernel still runs. That one may yet change them, so they are then read again.
#pragma once

#include "core/problem.h"

namespace flash::cuda {

// Whether any of this thread's has changed.
FLASH_INLINE bool read_lengths(const Problem& problem, int32_t* copy, int thread, int threads) {
  bool changed = false;
  if (!problem.keys.used) return changed;
  for (int sequence = thread; sequence < problem.batch; sequence += threads) {
    const int length = problem.keys.used[sequence];
    changed |= length != copy[sequence];
    copy[sequence] = length;
  }
  return changed;
}

class GuessedLengths {
 public:
  // With more, two thread blocks of the decode kernel would take 32 KB from L1.
  static constexpr int kMostSequences = 160;

  // Whether a call's pieces follow from nothing else on the device.
  static bool suffice_for(const ForwardArgs& args, int most_sequences = kMostSequences) {
    const Problem& problem = args.problem;
    return !problem.packed() && !problem.queries.used && !args.cache.first_slots &&
           (!problem.keys.used || problem.batch <= most_sequences);
  }

  FLASH_INLINE bool read(const Problem& problem, int thread, int threads) {
    return read_lengths(problem, lengths_, thread, threads);
  }

  FLASH_INLINE Side in_place_of(Side keys) const {
    if (keys.used) keys.used = lengths_;
    return keys;
  }

 private:
  int32_t lengths_[kMostSequences];
};

}  // namespace flash::cuda
