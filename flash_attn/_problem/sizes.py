"""Refuses a call beyond the sizes of docs/limits.md.

For real tensors only: on a tracer's sizes it would add bounds that `torch.export` rejects.
"""

from __future__ import annotations

from torch import Tensor

from flash_attn._core.checks import MAX_ROWS
from flash_attn._problem import Problem


def check(q: Tensor, k: Tensor, problem: Problem) -> None:
    starts, table = problem.cu_seqlens_q, problem.block_table
    sizes = {
        "q has {} tokens": q.shape[-3],
        "q has {} heads": q.shape[-2],
        "q has {} sequences": q.shape[0],
        "k has {} tokens": k.shape[-3],
        "k has {} pages or rows": k.shape[0],
    }
    if starts is not None:
        sizes["cu_seqlens_q has {} sequences"] = starts.shape[0] - 1
    if table is not None:
        sizes["a row of block_table has {} slots"] = k.shape[1] * table.shape[1]
    if problem.indices is not None:
        sizes["a token of indices has {} keys"] = problem.indices.shape[-1]
        sizes["indices address a cache of {} slots"] = k.shape[0] * k.shape[1]
    for what, size in sizes.items():
        if size > MAX_ROWS:
            raise ValueError(f"{what.format(size)}, but the limit is {MAX_ROWS}; divide the call")
