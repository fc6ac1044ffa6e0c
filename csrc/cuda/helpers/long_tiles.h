// Decides which tiles of a pass over keys a Mask leaves too long for one thread block.
#pragma once

#include "core/api.h"
#include "core/schedule.h"

namespace flash::cuda {

// Fills in `schedule.long_tiles`, from the schedule's maps.
void cut_long_tiles(const Problem& problem, const Schedule& schedule, Queue queue);

}  // namespace flash::cuda
