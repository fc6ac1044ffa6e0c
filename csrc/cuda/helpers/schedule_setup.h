// Fills in the parts of a Schedule that live on the device.
#pragma once

#include "core/api.h"
#include "core/schedule.h"

namespace flash::cuda {

// Launches nothing for a schedule that has no such parts. A list of tiles that `runs_ahead` is made
// beside the previous kernel. An earlier kernel of the call must then have waited for the lengths,
// and none may use the list's memory.
void set_up_schedule(const Problem& problem, const Schedule& schedule, Queue queue,
                     bool runs_ahead = false);

}  // namespace flash::cuda
