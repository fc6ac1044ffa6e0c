// Runs CUDA thread blocks on the host, one fiber per thread.
//
// A warp runs as far as it can before the next one starts, so a missing barrier shows.
#pragma once

#include <functional>

namespace emulator {

inline constexpr int kMaxThreads = 1024;

// Runs `body` in `count` threads. Whenever none can go on, land_copy() is to finish one of the
// copies under way, if there is any. Throws if a thread fails, or some wait for others that never
// come.
void run_block(
    int count, const std::function<void()>& body, bool (*land_copy)() = [] { return false; });

inline int current_thread;
// A cluster's second block has the threads from `block_threads` on.
inline int cluster_size = 1, block_threads = kMaxThreads;
inline int cluster_rank() { return current_thread >= block_threads; }
inline int warp_meetings;  // so far, in all warps

// Lanes that have ended need not come.
void meet_warp();
void meet_block();
// Returns once `word` is not `value`.
void await_change(const int& word, int value);
[[noreturn]] void fail(const char* reason);

}  // namespace emulator
