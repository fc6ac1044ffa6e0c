"""Runs each sequence as a dense call of its own, so that its bits depend on no other. Internal.

A product's bits follow from its shapes. On a CPU those follow from the sequence's own lengths. An
accelerator's lengths are not read back, so there every tile has one shape, and the spare rows and
columns are hidden.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan

import torch
from torch import Tensor

from flash_attn._problem import Problem, extents
from flash_attn.backends.tiled import layout
from flash_attn.backends.tiled.sequences import cache_rows, problem_of

# Rows and columns.
ACCELERATOR_TILE = 256, 1024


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
    queries, keys = extents.extents_of(q, k, problem)
    q_lengths, k_lengths = (x.length.masked_fill(x.invalid, 0) for x in (queries, keys))
    k_ends = k_lengths if problem.cu_seqlens_k is not None else keys.start + k_lengths
    tile = None if layout.is_readable(q) else ACCELERATOR_TILE
    out.zero_()
    lse.fill_(-inf)
    for b in range(len(q_lengths)):
        own, matrix = slice(b, b + 1), b if problem.cu_seqlens_q is None else 0
        start, length = queries.start[b], q_lengths[b]
        own_q = _tokens(q[matrix], start, length, ACCELERATOR_TILE[0])
        if own_q.numel() == 0:
            continue
        if problem.cu_seqlens_k is None:
            own_k, own_v = cache_rows(own, k, v, problem)
        else:
            own_k, own_v = (_tokens(x[0], keys.start[b], k_lengths[b], 1) for x in (k, v))
        own_problem = problem_of(own, problem)._replace(
            cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=q_lengths[own], seqused_k=k_ends[own]
        )
        _, rows, heads, _ = own_q.shape
        own_out, own_lse = out.new_empty(1, rows, *out.shape[2:]), lse.new_empty(1, heads, rows)
        attend(own_q, own_k, own_v, own_problem, own_out, own_lse, tile)
        _put(out[matrix], own_out[0], start, length)
        _put(lse[matrix].T, own_lse[0].T, start, length)
    spoiled = layout.axis_of(problem.cu_seqlens_q, q.shape[1], queries).invalid
    out.masked_fill_(spoiled[..., None, None], nan)
    lse.masked_fill_(spoiled[:, None], nan)


def _tokens(tensor: Tensor, start: Tensor, length: Tensor, multiple: int) -> Tensor:
    """A batch of one that begins with a sequence's tokens."""
    if layout.is_readable(tensor):
        return tensor[None, int(start) : int(start + length)]
    numbers = torch.arange(len(tensor) + -len(tensor) % multiple, device=tensor.device)
    return tensor[(start + numbers).clamp_(0, len(tensor) - 1)][None]


def _put(tensor: Tensor, tokens: Tensor, start: Tensor, length: Tensor) -> None:
    """The reverse of `_tokens`."""
    if layout.is_readable(tensor):
        tensor[int(start) : int(start + length)] = tokens
        return
    numbers = torch.arange(len(tensor), device=tensor.device) - start
    others = extents.outside(numbers, length - 1).view(-1, *[1] * (tensor.dim() - 1))
    tensor.copy_(torch.where(others, tensor, tokens[numbers.clamp(0, len(tokens) - 1)]))
