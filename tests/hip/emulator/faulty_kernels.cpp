// Kernels that break the hardware's rules, which the emulator must report.
#include "hip/wave.h"

namespace flash::hip {

struct Faulty {
  using Params = float*;
  using Shared = float;
};

struct DivergentShuffle : Faulty {
  static void run(Params result, Shared&) {
    if (lane_index() % 2 == 0) *result = sum_over_groups(1.f);
  }
};

struct DivergentBarrier : Faulty {
  static void run(Params, Shared&) {
    if (wave_index() == 2) workgroup_barrier();
  }
};

struct UninitialisedLds : Faulty {
  static void run(Params result, Shared& shared) { *result = shared; }
};

FLASH_HIP_KERNEL(divergent_shuffle, DivergentShuffle)
FLASH_HIP_KERNEL(divergent_barrier, DivergentBarrier)
FLASH_HIP_KERNEL(uninitialised_lds, UninitialisedLds)

}  // namespace flash::hip
