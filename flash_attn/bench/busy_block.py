"""A block that holds a multiprocessor from another stream, as NCCL does. Internal; NVIDIA only."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

# The most that a block may have. They take half of a multiprocessor's threads and a quarter of its
# registers, so a kernel that wants nearly all of either finds no room there.
WARPS = 32
STARTED, RELEASED, TIMED_OUT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit(do_not_specialize=["limit_us"])
def hold_kernel(flags: tl.tensor, limit_us: tl.tensor) -> None:
    deadline = globaltimer() + limit_us.to(tl.int64) * 1000
    tl.store(flags + STARTED, 1)
    released = tl.load(flags + RELEASED, volatile=True)
    while (released == 0) & (globaltimer() < deadline):
        released = tl.load(flags + RELEASED, volatile=True)
    tl.store(flags + TIMED_OUT, 1 - released)


@contextmanager
def holding(limit_us: float) -> Iterator[None]:
    """Holds one until the current stream has run what is queued inside, or the limit is over."""
    flags, stream = _flags_and_stream(torch.cuda.current_device())
    flags.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        hold_kernel[(1,)](flags, int(limit_us), num_warps=WARPS)
    while not flags[STARTED.value].item():
        pass
    try:
        yield
    finally:
        flags[RELEASED.value].fill_(1)
        torch.cuda.synchronize()
    if flags[TIMED_OUT.value].item():
        raise RuntimeError(
            f"the calls did not end within {limit_us / 1e3:.0f} ms of the busy block"
        )


@cache
def _flags_and_stream(device: int) -> tuple[torch.Tensor, torch.cuda.Stream]:
    flags = torch.zeros(3, dtype=torch.int32, device=device)
    # The first use of each loads a kernel or pins memory, which would wait for the busy block.
    flags[RELEASED.value].fill_(1).item()
    return flags, torch.cuda.Stream(device)
