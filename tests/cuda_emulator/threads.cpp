#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <span>
#include <stdexcept>

#include "gpu.h"

namespace emulator {
namespace {

enum class State { kReady, kAtWarpMeeting, kAtBarrier, kWaiting, kEnded };

// Fibers switch at every warp-wide instruction, and the compiler's jumps are far cheaper than
// libc's.
using Place = void* [5];

// It may not share a function with __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump_to(Place& place) { __builtin_longjmp(place, 1); }

struct Fiber {
  // Not a multiple of the page size, or the stacks' tops would evict each other from the cache.
  alignas(64) char stack[48 * 1024 + 512];
  Place resume;
  bool exists;
  State state;
  int barriers;
  const int* awaited;
  int stale_value;
};

Fiber fibers[kMaxThreads];
Place scheduler;
const std::function<void()>* running_body;
const char* failure;

void pause(State state);

void fiber_loop() {
  for (;; pause(State::kEnded)) (*running_body)();
}

// Switches to the warp's first lane from `thread` on that is ready, or else to the scheduler.
[[noreturn]] void switch_to(int thread, int warp_end) {
  while (thread < warp_end && fibers[thread].state != State::kReady) ++thread;
  if (thread == warp_end) jump_to(scheduler);
  Fiber& fiber = fibers[current_thread = thread];
  if (fiber.exists) jump_to(fiber.resume);
  fiber.exists = true;
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack.ss_sp = fiber.stack;
  entry.uc_stack.ss_size = sizeof(fiber.stack);
  makecontext(&entry, fiber_loop, 0);
  setcontext(&entry);
  fail("the emulator could not start a fiber");
}

void pause(State state) {
  fibers[current_thread].state = state;
  if (!__builtin_setjmp(fibers[current_thread].resume)) {
    switch_to(current_thread + 1, (current_thread | 31) + 1);
  }
}

[[noreturn]] void abandon_block(const char* reason) {
  for (Fiber& fiber : fibers) fiber.exists = false;
  failure = nullptr;
  throw std::runtime_error(reason);
}

[[gnu::noinline]] void advance_lanes(int first_thread) {
  if (!__builtin_setjmp(scheduler)) switch_to(first_thread, first_thread + 32);
  if (failure) abandon_block(failure);
}

constexpr char kDiverged[] = "emulated threads diverged at a barrier or a warp-wide instruction";

int count_in(State state, std::span<const Fiber> threads) {
  return std::ranges::count(threads, state, &Fiber::state);
}

void wake(State state, std::span<Fiber> threads) {
  for (Fiber& fiber : threads) {
    if (fiber.state != state) continue;
    if (state != State::kWaiting || *fiber.awaited != fiber.stale_value)
      fiber.state = State::kReady;
  }
}

// Up to its next barrier, a wait that is not over, or its end. False if it was there already.
bool advance_warp(int first_thread) {
  const std::span lanes(fibers + first_thread, 32);
  for (bool moved = false;; moved = true) {
    if (count_in(State::kWaiting, lanes) > 0) {
      wake(State::kWaiting, lanes);
    } else if (const int at_barrier = count_in(State::kAtBarrier, lanes)) {
      if (at_barrier < 32) abandon_block(kDiverged);
    } else {
      ++warp_meetings;
      wake(State::kAtWarpMeeting, lanes);
    }
    if (count_in(State::kReady, lanes) == 0) return moved;
    advance_lanes(first_thread);
  }
}

}  // namespace

void run_block(int count, const std::function<void()>& body, bool (*land_copy)()) {
  const std::span threads(fibers, count);
  const int warps = (count + 31) / 32;
  running_body = &body;
  for (Fiber& absent : std::span(fibers + count, fibers + 32 * warps)) absent.state = State::kEnded;
  for (Fiber& fiber : threads) {
    fiber.state = State::kReady;
    fiber.barriers = 0;
  }
  while (count_in(State::kEnded, threads) < count) {
    bool moved = false;
    for (int turn = 0; turn < warps; ++turn) {
      moved |= advance_warp(32 * (gpu.reversed ? warps - 1 - turn : turn));
    }
    if (count_in(State::kAtBarrier, threads) == count) {
      wake(State::kAtBarrier, threads);
    } else if (!moved && !land_copy()) {
      abandon_block(count_in(State::kWaiting, threads) ? "emulated threads wait for ever"
                                                       : kDiverged);
    }
  }
}

void meet_warp() { pause(State::kAtWarpMeeting); }

void meet_block() {
  if (++fibers[current_thread].barriers != gpu.ignored_barrier) pause(State::kAtBarrier);
}

void await_change(const int& word, int value) {
  fibers[current_thread].awaited = &word;
  fibers[current_thread].stale_value = value;
  pause(State::kWaiting);
}

void fail(const char* reason) {
  failure = reason;
  jump_to(scheduler);
}

}  // namespace emulator
