// Transposes a dense V into the workspace, for an FP8 forward that reads each block many times.
#pragma once

#include <optional>

#include "cuda/host/call.h"
#include "cuda/sm90/tensor_maps.h"

namespace flash::sm90 {

// Gives the map that then stands for V's, if that pays and the call has a queue.
std::optional<HeadMap> transpose_values_first(const cuda::Kernel& kernel, const ForwardArgs& args,
                                              const cuda::Call& call);

}  // namespace flash::sm90
