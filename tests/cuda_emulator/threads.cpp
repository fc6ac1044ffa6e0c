#undef _FORTIFY_SOURCE  // under which _longjmp may not change stacks

#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <stdexcept>

#include "gpu.h"

namespace emulator {
namespace {

enum class State { kReady, kAtWarpMeeting, kAtBarrier, kEnded };

struct Fiber {
  // Not a multiple of the page size, or the stacks' tops would evict each other from the cache.
  alignas(64) char stack[48 * 1024 + 512];
  jmp_buf resume;
  bool exists;
  State state;
  int barriers;
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* running_body;
const char* failure;

void pause(State state);

void fiber_loop() {
  for (;; pause(State::kEnded)) (*running_body)();
}

// Switches to the warp's first lane from `thread` on that has not ended, or else to the scheduler.
[[noreturn]] void switch_to(int thread, int warp_end) {
  while (thread < warp_end && fibers[thread].state == State::kEnded) ++thread;
  if (thread == warp_end) _longjmp(scheduler, 1);
  Fiber& fiber = fibers[current_thread = thread];
  if (fiber.exists) _longjmp(fiber.resume, 1);
  fiber.exists = true;
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack.ss_sp = fiber.stack;
  entry.uc_stack.ss_size = sizeof(fiber.stack);
  makecontext(&entry, fiber_loop, 0);
  setcontext(&entry);
  fail("the emulator could not start a fiber");
}

// _setjmp, unlike swapcontext, makes no system call.
void pause(State state) {
  fibers[current_thread].state = state;
  if (!_setjmp(fibers[current_thread].resume)) {
    switch_to(current_thread + 1, (current_thread | 31) + 1);
  }
}

[[noreturn]] void abandon_block(const char* reason) {
  for (Fiber& fiber : fibers) fiber.exists = false;
  failure = nullptr;
  throw std::runtime_error(reason);
}

[[gnu::noinline]] void advance_lanes(int first_thread) {
  if (!_setjmp(scheduler)) switch_to(first_thread, first_thread + 32);
  if (failure) abandon_block(failure);
}

constexpr char kDiverged[] = "emulated threads diverged at a barrier or a warp-wide instruction";

// Up to its next barrier, or its end.
State advance_warp(int first_thread) {
  while (true) {
    advance_lanes(first_thread);
    ++warp_meetings;
    int lanes[4] = {};
    for (int lane = 0; lane < 32; ++lane) ++lanes[int(fibers[first_thread + lane].state)];
    if (lanes[int(State::kEnded)] == 32) return State::kEnded;
    if (lanes[int(State::kAtBarrier)] == 32) return State::kAtBarrier;
    if (lanes[int(State::kAtBarrier)] > 0) abandon_block(kDiverged);
  }
}

}  // namespace

void run_block(int count, const std::function<void()>& body) {
  running_body = &body;
  for (int thread = 0; thread < count; ++thread) {
    fibers[thread].state = State::kReady;
    fibers[thread].barriers = 0;
  }
  for (int ended = 0; ended == 0;) {
    for (int first = 0; first < count; first += 32) {
      ended += 32 * (advance_warp(gpu.reversed ? count - 32 - first : first) == State::kEnded);
    }
    if (ended % count) abandon_block(kDiverged);
  }
}

void meet_warp() { pause(State::kAtWarpMeeting); }

void meet_block() {
  if (++fibers[current_thread].barriers != gpu.ignored_barrier) pause(State::kAtBarrier);
}

void fail(const char* reason) {
  failure = reason;
  _longjmp(scheduler, 1);
}

}  // namespace emulator
