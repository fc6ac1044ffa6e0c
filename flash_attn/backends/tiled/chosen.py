"""Attention over each token's own keys, gathered for a few tokens at a time. Internal."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan

import torch
from torch import Tensor

from flash_attn._problem import Problem, extents
from flash_attn.backends.tiled import layout, tiles


def forward(
    attend: Callable[..., None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Of tensors of rank 4. `attend` is the tiled forward of one part."""
    assert problem.indices is not None
    batch, rows, heads, _ = q.shape
    chosen, room = problem.indices.flatten(0, -2).long(), k.shape[0] * k.shape[1]
    queries = q.flatten(0, 1)[:, None]
    outs = out.new_empty(batch * rows, 1, *out.shape[2:])
    lses = lse.new_empty(batch * rows, heads, 1)
    if room == 0:
        k, v = (x.new_zeros(1, 1, *x.shape[2:]) for x in (k, v))
    budget = tiles.CPU_TILE_SCORES if q.is_cpu else tiles.ACCELERATOR_TILE_SCORES
    gathered = max(chosen.shape[1], 1) * k.shape[2] * (k.shape[3] + v.shape[3])
    # A product's bits follow from its shapes.
    together = 1 if problem.num_splits else max(4 * budget // gathered, 1)
    for first in range(0, len(chosen), together):
        own = slice(first, first + together)
        exists = ~extents.outside(chosen[own], room - 1)
        slots = chosen[own] * exists
        address = slots // k.shape[1], slots % k.shape[1]
        keys, values = (
            layout.gather(x, *address).masked_fill_(~exists[..., None, None], 0.0) for x in (k, v)
        )
        dense = Problem(
            problem.scale, softcap=problem.softcap, bias=exists[:, None, None], sink=problem.sink
        )
        attend(queries[own], keys, values, dense, outs[own], lses[own])
    out.copy_(outs.view(out.shape))
    lse.copy_(lses.view(batch, rows, heads).mT)

    spoiled = ((chosen < -1) | (chosen >= room)).any(1).view(batch, rows)
    if (starts := problem.cu_seqlens_q) is not None:
        owned = extents.owners(starts, torch.arange(rows, device=q.device))[1][None]
        out.masked_fill_(~owned[..., None, None], 0.0)
        lse.masked_fill_(~owned[:, None], -inf)
        spoiled = spoiled & owned | extents.has_bad_offset(starts, rows)
    out.masked_fill_(spoiled[..., None, None], nan)
    lse.masked_fill_(spoiled[:, None], nan)
