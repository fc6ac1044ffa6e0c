// A copy of all the starts and lengths in shared memory. From it the list is planned while the
// previous kernel still runs, as a team's first piece is from GuessedLengths.
#pragma once

#include "core/problem.h"

namespace flash::sm90 {

// Each of the block's threads keeps one entry of every array.
template <int kThreads>
class GuessedIndices {
 public:
  static FLASH_DEVICE bool has_room_for(const Problem& problem) { return problem.batch < kThreads; }

  // Whether any of this thread's has changed.
  FLASH_DEVICE bool read(const ForwardArgs& args) {
    const Problem& problem = args.problem;
    const auto own = [&](const int32_t* array, int size) {
      return array && int(threadIdx.x) < size ? array[threadIdx.x] : 0;
    };
    const int32_t values[kArrays] = {
        own(problem.queries.starts, problem.batch + 1), own(problem.queries.used, problem.batch),
        own(problem.keys.starts, problem.batch + 1), own(problem.keys.used, problem.batch),
        own(args.cache.first_slots, problem.batch)};
    bool changed = false;
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      changed |= copies_[array][threadIdx.x] != values[array];
      copies_[array][threadIdx.x] = values[array];
    }
    return changed;
  }

  FLASH_DEVICE void stand_in(Problem& problem, const int32_t*& first_slots) const {
    const auto replace = [&](const int32_t*& array, int copy) {
      if (array) array = copies_[copy];
    };
    replace(problem.queries.starts, 0);
    replace(problem.queries.used, 1);
    replace(problem.keys.starts, 2);
    replace(problem.keys.used, 3);
    replace(first_slots, 4);
  }

 private:
  static constexpr int kArrays = 5;
  int32_t copies_[kArrays][kThreads];
};

}  // namespace flash::sm90
