// Runs CUDA thread blocks on the host, one fiber per thread.
//
// A warp runs as far as it can before the next one starts, so a missing barrier shows.
#pragma once

#include <functional>

namespace emulator {

inline constexpr int kMaxThreads = 256;

// Runs `body` in `count` threads. Throws if some wait for others that never come.
void run_block(int count, const std::function<void()>& body);

int current_thread();
void meet_warp();
void meet_block();

}  // namespace emulator
