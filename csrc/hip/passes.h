// The launches that make up each kind of call.
#pragma once

#include "core/kvcache.h"
#include "hip/call.h"

namespace flash::hip {

void enqueue(const ForwardArgs& args, const Call& call);
void enqueue(const BackwardArgs& args, const Call& call);
void enqueue(const AppendArgs& args, const Call& call);

// Fewer keys take less time than the launch that would merge their pieces.
inline constexpr int kFewestSplitKeys = 256;

// These two come after Call::prepare().
void enqueue_forward(const ForwardArgs& args, const Scratch& scratch, const Call& call);
void enqueue_decode(const KernelRow& row, const ForwardArgs& args, const Scratch& scratch,
                    const Call& call);

}  // namespace flash::hip
