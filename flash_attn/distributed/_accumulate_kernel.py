"""Adds a 16-bit gradient to its fp32 sum, reading both in vectors."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def accumulate(total: Tensor, part: Tensor) -> None:
    """Both are contiguous, except that `total` (B, S, H, D) may be a slice along S."""
    batch, size = len(part), part[0].numel()
    blocks = triton.cdiv(size, _BLOCK)
    with torch.cuda.device(part.get_device()):
        _kernel[(batch * blocks,)](total, part, total.stride(0), size, blocks, _BLOCK)


@triton.jit(do_not_specialize=["blocks"])
def _kernel(
    total: tl.tensor,
    part: tl.tensor,
    total_stride: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    block: tl.constexpr,
) -> None:
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    index = (tl.program_id(0) % blocks).to(tl.int64) * block + tl.arange(0, block)
    inside = index < size
    target = total + batch * total_stride + index
    old = tl.load(target, mask=inside)
    new = tl.load(part + batch * size + index, mask=inside).to(tl.float32)
    tl.store(target, old + new, mask=inside)
