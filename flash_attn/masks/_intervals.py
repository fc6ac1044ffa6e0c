"""Masks that give each key the queries that see it, as in FlashMask (Wang et al., 2024)."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem.mask import Mask
from flash_attn.masks import _arguments
from flash_attn.masks._cells import bounds, by_cell, classify

_LAYOUT = "(batch, heads, keys, intervals)"


def from_intervals(starts: Tensor, ends: Tensor, Sq: int) -> Mask:
    """Query i sees key j if starts[b, h, j, n] <= i < ends[b, h, j, n] for some n.

    It never waits for the device, so a graph can capture it.

    Args:
        starts: int32 or int64 (B, H, Sk, n). Intervals may be empty, overlap, and reach beyond
            the queries.
        ends: Like starts.
        Sq: The number of queries.
    """
    starts = _arguments.indices("starts", starts, _LAYOUT)
    ends = _arguments.indices("ends", ends, _LAYOUT)
    checks.check_shape("ends", ends.shape, starts.shape, "of starts")
    if ends.device != starts.device:
        raise ValueError(f"ends is on {ends.device}, but starts is on {starts.device}")
    queries, (batch, heads, keys, count) = _arguments.size("Sq", Sq), starts.shape

    # So that an empty interval widens no cell's reach.
    empty = ends <= starts
    starts, ends = starts.masked_fill(empty, queries), ends.masked_fill(empty, 0)
    # Over the keys of each cell: (B, H, 1, key cells, n).
    first_start, last_start = by_cell(starts[:, :, None], 3).aminmax(dim=4)
    first_end, last_end = by_cell(ends[:, :, None], 3).aminmax(dim=4)
    top, bottom = (x[:, None] for x in bounds(queries, starts.device))
    shape = batch, heads, top.shape[0], first_start.shape[3]
    some = every = torch.zeros(shape, dtype=torch.bool, device=starts.device)
    for n in range(count):
        some = some | (first_start[..., n] < bottom) & (last_end[..., n] > top)
        every = every | (last_start[..., n] <= top) & (first_end[..., n] >= bottom)
    return Mask(classify(some, every), None, torch.stack([starts, ends], -1), queries, keys)
