// The checked longjmp refuses to move between stacks.
#undef _FORTIFY_SOURCE

#include "workgroup.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>

namespace emulator {

Position position;

namespace {

// A fiber is entered through its ucontext once. After that _longjmp switches to it, which makes no
// system call.
struct Lane {
  jmp_buf resume;
  bool started;
  Event event;
  int exchanges, barriers;
};

// Far apart by an odd number of cache lines, so that the tops of the stacks do not evict each
// other.
alignas(64) char stacks[kThreads][(64 << 10) + 17 * 64];
alignas(16) char lds[kLdsBytes];
Lane lanes[kThreads];
// Two, as a lane may reach its next exchange before the lanes after it have read this one.
Exchange exchanges[2];

struct {
  Kernel* kernel;
  const void* params;
  int ignored_barrier;
  jmp_buf host;
  const char* fault;
} launch;

[[noreturn]] void return_to_host(const char* fault) {
  launch.fault = fault;
  _longjmp(launch.host, 1);
}

void lane_main() {
  while (true) {
    launch.kernel(launch.params, lds);
    meet(Event::kExit);
  }
}

[[noreturn]] void switch_to(uint32_t thread) {
  position.thread = thread;
  Lane& lane = lanes[thread];
  if (lane.started) _longjmp(lane.resume, 1);
  lane.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = sizeof(stacks[thread])};
  makecontext(&context, lane_main, 0);
  setcontext(&context);
  return_to_host("a fiber could not start");
}

// Called when `thread` has reached `event`.
uint32_t next_thread(uint32_t thread, Event event) {
  const uint32_t lane = thread % kLanes;
  if (lane > 0 && lanes[thread - 1].event != event) {
    return_to_host("the lanes of a wave diverged at an instruction that needs them all");
  }
  if (lane < kLanes - 1) return thread + 1;
  if (event != Event::kBarrier && event != Event::kExit) return thread - lane;
  if (lanes[0].event != event) return_to_host("one wave ended while another waited at a barrier");
  if (thread < kThreads - 1) return thread + 1;
  if (event == Event::kExit) return_to_host(nullptr);
  return 0;
}

void run_workgroup(uint32_t index) {
  position.workgroup = index;
  std::memset(lds, 0xFF, sizeof(lds));
  for (Lane& lane : lanes) lane.exchanges = lane.barriers = 0;
  if (_setjmp(launch.host) == 0) switch_to(0);
}

}  // namespace

Exchange& begin_exchange() { return exchanges[lanes[position.thread].exchanges++ % 2]; }

void meet(Event event) {
  Lane& lane = lanes[position.thread];
  lane.event = event;
  if (_setjmp(lane.resume) == 0) switch_to(next_thread(position.thread, event));
}

void barrier() {
  if (lanes[position.thread].barriers++ != launch.ignored_barrier) meet(Event::kBarrier);
}

const char* run_grid(Kernel* kernel, const void* params, uint32_t workgroups, int ignored_barrier) {
  launch.kernel = kernel;
  launch.params = params;
  launch.ignored_barrier = ignored_barrier;
  for (uint32_t index = 0; index < workgroups; ++index) {
    run_workgroup(index);
    if (launch.fault != nullptr) {
      // The fibers are stranded in the middle of the kernel.
      for (Lane& lane : lanes) lane.started = false;
      return launch.fault;
    }
  }
  return nullptr;
}

}  // namespace emulator
