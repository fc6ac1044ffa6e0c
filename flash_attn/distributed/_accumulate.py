"""Joins the results of a ring's blocks, in fp32 (or fp64 for fp64 inputs)."""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor

from flash_attn._problem import lse_dtype
from flash_attn.backends import triton


def wide_zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return like.new_zeros(shape, dtype=lse_dtype(like.dtype))


def merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Folds attention over further keys into `out` and `lse`, in place."""
    if triton.can_merge(part.device, lse.numel()):
        triton.merge((out[None], part[None]), (lse[None], part_lse[None]), out, lse)
        return
    share = torch.where(part_lse == -inf, 0.0, torch.sigmoid(part_lse - lse)).mT[..., None]
    lse.copy_(torch.logaddexp(lse, part_lse))
    out.mul_(1 - share).addcmul_(part, share)


def add(total: Tensor, part: Tensor) -> None:
    if _has_kernel(part):
        from flash_attn.distributed._accumulate_kernel import accumulate

        accumulate(total, part)
    else:
        total.add_(part)


def _has_kernel(part: Tensor) -> bool:
    return part.numel() > 0 and part.dtype is not torch.float64 and triton.is_at_hand(part.device)
