"""`_accumulate`'s work in one pass over memory. PyTorch needs two for a merge of mixed dtypes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def accumulate(total: Tensor, part: Tensor, share: Tensor | None) -> None:
    """Adds `part` to `total`, or with `share` (B, S, H) moves `total` that far towards `part`.

    All are contiguous, except that `total` (B, S, H, D) may be a slice along S.
    """
    batch, size = len(part), part[0].numel()
    blocks = triton.cdiv(size, _BLOCK)
    with torch.cuda.device(part.get_device()):
        _kernel[(batch * blocks,)](
            total, part, share, total.stride(0), size, blocks, part.shape[-1], _BLOCK
        )


@triton.jit(do_not_specialize=["blocks"])
def _kernel(
    total: tl.tensor,
    part: tl.tensor,
    share: tl.tensor,
    total_stride: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    channels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    index = (tl.program_id(0) % blocks).to(tl.int64) * block + tl.arange(0, block)
    inside = index < size
    target = total + batch * total_stride + index
    old = tl.load(target, mask=inside)
    new = tl.load(part + batch * size + index, mask=inside).to(tl.float32)
    if share is None:
        result = old + new
    else:
        weight = tl.load(share + batch * (size // channels) + index // channels, mask=inside)
        result = old * (1 - weight) + new * weight
    tl.store(target, result, mask=inside)
