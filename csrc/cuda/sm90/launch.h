// Turns a call into sm90 launches.
#pragma once

#include <optional>

#include "core/api.h"
#include "core/workspace.h"

namespace flash::sm90 {

// Without a queue, these launch nothing and only take what they would need from `workspace`.
void enqueue(const ForwardArgs& args, int device, Workspace& workspace, std::optional<Queue> queue);
void enqueue(const BackwardArgs& args, int device, Workspace& workspace,
             std::optional<Queue> queue);

}  // namespace flash::sm90
