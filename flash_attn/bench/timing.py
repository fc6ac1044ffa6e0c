"""The ways a call is timed. Each stopwatch gives one sample, in microseconds. Internal."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from flash_attn._torch import private
from flash_attn.bench.results import REST_SECONDS

BURST_US = 15_000
SUSTAIN_SECONDS = 1.0
HOST_CALLS = 200
# At least any GPU's clock, so that a spin lasts no less than was asked for.
CYCLES_PER_US = 2_500
LONGEST_SPIN_US = 50_000

Stopwatch = Callable[[], float]


def stopwatch(
    method: str, call: Callable[[], object], device: torch.device, rest: float = REST_SECONDS
) -> Stopwatch:
    """`call` has run before, so it has nothing left to compile or plan."""
    if method == "host":
        return lambda: wall_clock(call, HOST_CALLS, device, wait=False)
    if method == "sustained":
        return lambda: _sustained(call, device)
    if method == "busy":
        return _BesideBusyBlock(call, device, rest)
    if device.type == "cuda":
        return _RestedGpu(call, device, rest)
    calls = burst_length(wall_clock(call, 1, device), least=1)
    return lambda: wall_clock(call, calls, device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class _RestedGpu:
    """A short burst on a rested card, queued behind a spin so that host time stays out.

    The card is power-limited: without the rest, a kernel pays for the one timed before it.
    """

    def __init__(self, call: Callable[[], object], device: torch.device, rest: float) -> None:
        self.call, self.rest = call, rest
        host_us = wall_clock(call, 1, device, wait=False)
        self.spin_us = 1_000 + 2 * host_us
        self.call_us = self._burst(1)[0]
        self.calls = burst_length(self.call_us, least=3)
        self.spin_us = min(1_000 + 2 * host_us * self.calls, LONGEST_SPIN_US)

    def __call__(self) -> float:
        while True:
            time.sleep(self.rest)
            with self._company():
                microseconds, host_was_late = self._burst(self.calls)
            if not host_was_late or self.spin_us >= LONGEST_SPIN_US:
                return microseconds
            self.spin_us = min(3 * self.spin_us, LONGEST_SPIN_US)

    def _company(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _burst(self, calls: int) -> tuple[float, bool]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        private.spin(int(self.spin_us * CYCLES_PER_US))
        start.record()
        for _ in range(calls):
            self.call()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / calls, host_was_late


class _BesideBusyBlock(_RestedGpu):
    """The same burst, while another stream holds one multiprocessor."""

    def _company(self) -> AbstractContextManager[None]:
        from flash_attn.bench import busy_block  # which needs Triton

        # Only a call that waits for the held multiprocessor takes so long.
        return busy_block.holding(limit_us=10 * (LONGEST_SPIN_US + self.calls * self.call_us))


def burst_length(call_us: float, least: int) -> int:
    return min(max(round(BURST_US / call_us), least), 20)


def _sustained(call: Callable[[], object], device: torch.device) -> float:
    """The pace of the second second of uninterrupted calls."""
    calls = max(round(SUSTAIN_SECONDS * 1e6 / wall_clock(call, 3, device)), 1)
    wall_clock(call, calls, device)
    return wall_clock(call, calls, device)


def wall_clock(
    call: Callable[[], object], calls: int, device: torch.device, wait: bool = True
) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    queued = time.perf_counter()
    synchronize(device)
    return ((time.perf_counter() if wait else queued) - start) * 1e6 / calls
