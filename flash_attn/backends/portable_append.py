"""Writes new keys and values into a cache, with rotary embedding, in plain PyTorch.

Until the append, `Problem.seqused_k` holds each sequence's old end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn._problem import Problem, indices, sizes
from flash_attn._problem.extents import capacity
from flash_attn._problem.rotary import rotate


class Update(NamedTuple):
    """What a call adds to the cache. With packed queries, k and v lie in the same rows as they.

    The rotary tables are contiguous, and so is `positions`: int32 (B, Sn), or (T) if packed.
    """

    k: Tensor
    v: Tensor
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    positions: Tensor | None = None


def queries_advance(problem: Problem) -> bool:
    """Whether queries take successive rotary positions, rather than all the first new one."""
    return problem.lower is not None or problem.upper is not None


def check_ends(q: Tensor, k_cache: Tensor, problem: Problem, count: int = 0) -> None:
    """Checks that each sequence's slots exist, with `count` more, naming the public arguments."""
    sizes.check(q, k_cache, problem)
    ends, room = problem.seqused_k, capacity(k_cache, problem.block_table)
    if ends is not None:
        ends = ends.masked_fill(_pads(ends, count), 0)
    holder = "the cache" if problem.block_table is None else "a row of block_table"
    meaning = f"for {holder} to hold {count} more" if count else f"what {holder} holds"
    indices.check_range("cache_seqlens", ends, room - count, meaning)
    used = room if ends is None else ends
    indices.check_range("cache_leftpad", problem.leftpad_k, used, "its sequence's end")


def check(q: Tensor, k_cache: Tensor, update: Update, problem: Problem) -> None:
    """Names the first index that the append, or the attention after it, would find out of range."""
    old_ends, table, count = _old_ends(problem), problem.block_table, update.k.shape[1]
    check_ends(q, k_cache, problem, count)
    real = ~_pads(old_ends, count)
    if update.cos is not None:
        room = len(update.cos) - _rotary_span(q, update, problem)
        indices.check_range("cache_seqlens", old_ends, room, "to stay within rotary_cos", real)
    if table is not None:
        entries = (old_ends[:, None] + torch.arange(count, device=q.device)) // k_cache.shape[1]
        written = torch.zeros_like(table, dtype=torch.bool).scatter_(1, entries.clamp(min=0), True)
        indices.check_range(
            "block_table", table, len(k_cache) - 1, "the last page", written & real[:, None]
        )
    indices.check(q, k_cache, problem._replace(seqused_k=old_ends + count))


def of(backend: Any) -> Callable[..., None]:
    """A backend's own `append_and_attend`, or else the one below on its forward."""
    portable = functools.partial(append_and_attend, backend.forward)
    return getattr(backend, "append_and_attend", portable)


def append_and_attend(
    forward: Callable[..., None],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    update: Update,
    problem: Problem,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """`append`, and then a backend's `forward`."""
    q, ends = append(q, k_cache, v_cache, update, problem)
    forward(q, k_cache, v_cache, problem._replace(seqused_k=ends), out, lse)


def append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, update: Update, problem: Problem
) -> tuple[Tensor, Tensor]:
    """The rotated queries and the new ends. A sequence that does not fit is left alone, at -1."""
    sizes.check(q, k_cache, problem)
    old_ends, table = _old_ends(problem).long(), problem.block_table
    k, count = update.k, update.k.shape[1]
    first_slots = 0 if problem.leftpad_k is None else problem.leftpad_k
    fits = (old_ends >= first_slots) & (old_ends + count <= capacity(k_cache, table))
    fits &= first_slots >= 0
    if update.cos is not None:
        fits &= old_ends + _rotary_span(q, update, problem) <= len(update.cos)

    def positions(tokens: int) -> Tensor:
        return torch.where(
            fits[:, None], old_ends[:, None] + torch.arange(tokens, device=q.device), 0
        )

    slots = positions(count)
    if update.cos is not None and update.sin is not None:
        q_positions = positions(q.shape[1] if queries_advance(problem) else 1)
        q = rotate(q, update.cos[q_positions], update.sin[q_positions], update.interleaved)
        k = rotate(k, update.cos[slots], update.sin[slots], update.interleaved)

    if slots.numel():
        if table is not None:
            pages, slots = table.gather(1, slots // k_cache.shape[1]), slots % k_cache.shape[1]
        elif problem.cache_batch_idx is not None:
            pages = problem.cache_batch_idx[:, None].expand_as(slots)
        else:
            pages = torch.arange(len(q), device=q.device)[:, None].expand_as(slots)
        wanted = fits[:, None] & (pages >= 0) & (pages < len(k_cache))
        _write((k_cache, v_cache), (k, update.v), pages, slots, wanted)
    return q, torch.where(fits | _pads(old_ends, count), old_ends + count, -1).int()


def _pads(old_ends: Tensor, count: int) -> Tensor:
    """Flags the sequences that only pad a batch, by ending at slot 0 after the append."""
    return (old_ends == -count) & (count > 0)


def _old_ends(problem: Problem) -> Tensor:
    assert problem.seqused_k is not None
    return problem.seqused_k


def _rotary_span(q: Tensor, update: Update, problem: Problem) -> int:
    return max(update.k.shape[1], q.shape[1] if queries_advance(problem) else 1)


def _write(
    caches: tuple[Tensor, Tensor],
    tokens: tuple[Tensor, Tensor],
    pages: Tensor,
    slots: Tensor,
    wanted: Tensor,
) -> None:
    # Selecting the wanted tokens would wait for the device. So each other token repeats the write
    # of a wanted one, and if there is none, all put back what one slot already holds.
    wanted = wanted.flatten()
    numbers = torch.arange(len(wanted), device=wanted.device)
    source = torch.where(wanted, numbers, wanted.int().argmax())
    address = pages.flatten()[source].clamp(0, len(caches[0]) - 1).long(), slots.flatten()[source]
    for cache, new in zip(caches, tokens, strict=True):
        cache[address] = torch.where(wanted.any(), new.flatten(0, 1)[source], cache[address])
