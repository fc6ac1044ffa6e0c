"""Writes new keys and values into a cache, with rotary embedding, in plain PyTorch.

Until the append, `Problem.seqused_k` holds each sequence's old end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import FP8, Problem, descales, extents, sizes
from flash_attn._problem.extents import capacity
from flash_attn._problem.rotary import rotate


class Update(NamedTuple):
    """What a call adds to the cache. With packed queries, k and v lie in the same rows as they.

    The rotary tables are contiguous, and so is `positions`: int32 (B, Sn), or (T) if packed.
    k and v have q's dtype. Without v the cache is latent, and a backend sees that only in FP8.
    """

    k: Tensor
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    positions: Tensor | None = None


def queries_advance(problem: Problem) -> bool:
    """Whether queries take successive rotary positions, rather than all the first new one."""
    return problem.attention_chunk > 0 or not (
        problem.lower is problem.upper is problem.indices is None
    )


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
    forward(q, k_cache, v_cache, after(problem, ends), out, lse)


def after(problem: Problem, ends: Tensor) -> Problem:
    """The problem that follows an append with these new ends."""
    if (chosen := problem.indices) is None:
        return problem._replace(seqused_k=ends)
    if len(ends):
        owner: Any = (slice(None), None)
        if (starts := problem.cu_seqlens_q) is not None:
            owner = extents.owners(starts, torch.arange(len(chosen), device=ends.device))[0]
        chosen = chosen.masked_fill(ends[owner][..., None] < 0, checks.INT32_MAX)
    return problem._replace(indices=chosen, seqused_k=None, block_table=None, cache_batch_idx=None)


def append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, update: Update, problem: Problem
) -> tuple[Tensor, Tensor]:
    """The rotated queries and the new ends. A sequence that does not fit is left alone, at -1."""
    sizes.check(q, k_cache, problem)
    old_ends, table = old_ends_of(problem).long(), problem.block_table
    if len(old_ends) == 0:
        return q, old_ends.int()
    k, tokens, room = update.k, NewTokens(update, problem), capacity(k_cache, table)
    quantises = k_cache.dtype is FP8 and k.dtype is not FP8
    k = k.float() if quantises else k  # so that it is rounded once
    first_slots = 0 if problem.leftpad_k is None else problem.leftpad_k
    new_ends = old_ends + tokens.count
    fits = (old_ends >= first_slots) & (new_ends <= room) & (first_slots >= 0)
    if update.cos is not None and update.positions is not None:
        fits &= ~tokens.any(extents.outside(update.positions, len(update.cos) - 1))
    elif update.cos is not None:
        fits &= old_ends + rotary_span(q, tokens, problem) <= len(update.cos)
    wanted, first = tokens.of(fits), old_ends[tokens.owner]
    slots = torch.where(wanted, first + tokens.place, 0)

    if update.cos is not None and update.sin is not None:
        q_positions = k_positions = slots
        if update.positions is not None:
            q_positions = k_positions = torch.where(wanted, update.positions, 0)
        elif not queries_advance(problem):
            q_positions = torch.where(wanted, first, 0)
        elif q.shape[-3] != k.shape[-3]:
            q_positions = torch.where(wanted, first + torch.arange(q.shape[1], device=q.device), 0)
        q = rotate(q, update.cos[q_positions], update.sin[q_positions], update.interleaved)
        k = rotate(k, update.cos[k_positions], update.sin[k_positions], update.interleaved)

    if slots.numel() and room:
        if table is not None:
            pages, slots = table[tokens.owner, slots // k_cache.shape[1]], slots % k_cache.shape[1]
        elif problem.cache_batch_idx is not None:
            pages = problem.cache_batch_idx[tokens.owner].expand_as(slots)
        else:
            pages = tokens.owner.expand_as(slots)
        wanted = wanted & (pages >= 0) & (pages < len(k_cache))
        writes = []
        for cache, new, descale in (
            (k_cache, k, problem.k_descale),
            (v_cache, update.v, problem.v_descale),
        ):
            if new is not None and quantises:
                new = descales.quantised(new, descales.of_tokens(descale, new, problem))
            if new is not None:
                writes.append((cache, new))
        _write(writes, pages, slots, wanted)
    return q, torch.where(fits | pads_batch(old_ends, tokens.count), new_ends, -1).int()


class NewTokens:
    """The new tokens of at least one sequence. Their tensors broadcast to (B, Sn), or are (T)."""

    def __init__(self, update: Update, problem: Problem) -> None:
        starts, device, rows = problem.cu_seqlens_q, update.k.device, update.k.shape[-3]
        self.place = torch.arange(rows, device=device)  # among its sequence's new tokens
        self.count: Tensor | int = rows  # of each sequence
        self._owned = None
        if starts is None:
            self.owner = torch.arange(len(update.k), device=device)[:, None]
        else:
            self.owner, owned = extents.owners(starts, self.place)
            self._owned = owned & ~extents.has_bad_offset(starts, rows)
            self.place, self.count = self.place - starts[self.owner], starts.diff()

    def of(self, sequences: Tensor) -> Tensor:
        """Flags the tokens of the flagged sequences."""
        return sequences[:, None] if self._owned is None else sequences[self.owner] & self._owned

    def any(self, tokens: Tensor) -> Tensor:
        """Flags the sequences that have a flagged token."""
        if self._owned is None or isinstance(self.count, int):
            return tokens.any(1)
        flagged = (tokens & self._owned).int()
        return torch.zeros_like(self.count).index_add_(0, self.owner, flagged) > 0


def pads_batch(old_ends: Tensor, count: Tensor | int) -> Tensor:
    """Flags the sequences that only pad a batch, by ending at slot 0 after the append."""
    return (old_ends == -count) & (count > 0)


def old_ends_of(problem: Problem) -> Tensor:
    assert problem.seqused_k is not None
    return problem.seqused_k


def rotary_span(q: Tensor, tokens: NewTokens, problem: Problem) -> Tensor | int:
    """The positions that a sequence takes from its old end on."""
    if isinstance(tokens.count, Tensor):
        return tokens.count
    return max(tokens.count, q.shape[1] if queries_advance(problem) else 1)


def _write(
    writes: list[tuple[Tensor, Tensor]],
    pages: Tensor,
    slots: Tensor,
    wanted: Tensor,
) -> None:
    # Selecting the wanted tokens would wait for the device. So each other token repeats the write
    # of a wanted one, and if there is none, all put back what one slot already holds.
    wanted = wanted.flatten()
    numbers = torch.arange(len(wanted), device=wanted.device)
    source = torch.where(wanted, numbers, wanted.int().argmax())
    address = (
        pages.flatten()[source].clamp(0, len(writes[0][0]) - 1).long(),
        slots.flatten()[source],
    )
    for cache, new in writes:
        if cache.dtype is FP8:  # which few of PyTorch's kernels take
            cache, new = cache.view(torch.uint8), new.view(torch.uint8)
        cache[address] = torch.where(wanted.any(), new.flatten(0, -3)[source], cache[address])
