#undef _FORTIFY_SOURCE  // under which _longjmp may not change stacks

#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <stdexcept>

namespace emulator {
namespace {

enum class State { kAtWarpMeeting, kAtBarrier, kEnded };

struct Fiber {
  alignas(64) char stack[48 * 1024];
  jmp_buf resume;
  bool exists;
  State state;
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
int running;
const std::function<void()>* running_body;

// _setjmp, unlike swapcontext, makes no system call.
void pause(State state) {
  fibers[running].state = state;
  if (!_setjmp(fibers[running].resume)) _longjmp(scheduler, 1);
}

void fiber_loop() {
  for (;; pause(State::kEnded)) (*running_body)();
}

[[gnu::noinline]] State advance(int thread) {
  running = thread;
  if (_setjmp(scheduler)) return fibers[running].state;
  Fiber& fiber = fibers[running];
  if (fiber.exists) _longjmp(fiber.resume, 1);
  fiber.exists = true;
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack.ss_sp = fiber.stack;
  entry.uc_stack.ss_size = sizeof(fiber.stack);
  makecontext(&entry, fiber_loop, 0);
  setcontext(&entry);
  throw std::runtime_error("the emulator could not start a fiber");
}

void expect_agreement(State first, State other) {
  if (first == other) return;
  for (Fiber& fiber : fibers) fiber.exists = false;
  throw std::runtime_error("emulated threads diverged at a barrier or a warp-wide instruction");
}

State advance_warp(int first_thread) {
  while (true) {
    const State state = advance(first_thread);
    for (int lane = 1; lane < 32; ++lane) expect_agreement(state, advance(first_thread + lane));
    if (state != State::kAtWarpMeeting) return state;
  }
}

}  // namespace

void run_block(int count, const std::function<void()>& body) {
  running_body = &body;
  State state;
  do {
    state = advance_warp(0);
    for (int first = 32; first < count; first += 32) expect_agreement(state, advance_warp(first));
  } while (state != State::kEnded);
}

int current_thread() { return running; }
void meet_warp() { pause(State::kAtWarpMeeting); }
void meet_block() { pause(State::kAtBarrier); }

}  // namespace emulator
