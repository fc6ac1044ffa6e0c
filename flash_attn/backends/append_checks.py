"""Names what is wrong with an append, on any backend, before the cache is touched. Internal."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import FP8, Problem, indices, is_latent, sizes
from flash_attn._problem.extents import capacity
from flash_attn.backends.portable_append import (
    NewTokens,
    Update,
    old_ends_of,
    pads_batch,
    rotary_span,
)

LONE_KEYS = "k and v must be given together, unless v_cache is a view of k_cache's first channels"


def check_ends(q: Tensor, k_cache: Tensor, problem: Problem, count: Tensor | int = 0) -> None:
    """Checks that each sequence's slots exist, with `count` more, naming the public arguments."""
    sizes.check(q, k_cache, problem)
    ends, room = problem.seqused_k, capacity(k_cache, problem.block_table)
    holder = "the cache" if problem.block_table is None else "a row of block_table"
    if isinstance(count, Tensor):
        meaning = f"for {holder} to hold its new tokens"
    else:
        meaning = f"for {holder} to hold {count} more" if count else f"what {holder} holds"
    used: Tensor | int = room
    if ends is not None:
        real = ~pads_batch(ends, count) if isinstance(count, Tensor) or count else None
        indices.check_range("cache_seqlens", ends, room - count, meaning, real)
        used = ends if real is None else ends * real
    indices.check_range("cache_leftpad", problem.leftpad_k, used, "its sequence's end")


def check(q: Tensor, k_cache: Tensor, update: Update, problem: Problem) -> None:
    """Names the first index that the append, or the attention after it, would find out of range."""
    sizes.check(q, k_cache, problem)
    old_ends, table = old_ends_of(problem), problem.block_table
    if problem.cu_seqlens_q is not None:
        checks.check_offsets("cu_seqlens_q", problem.cu_seqlens_q.tolist(), len(q))
    if len(old_ends) == 0:
        return
    tokens = NewTokens(update, problem)
    check_ends(q, k_cache, problem, tokens.count)
    real = ~pads_batch(old_ends, tokens.count)
    written = tokens.of(real).expand(update.k.shape[:-2])
    if update.cos is not None and update.positions is not None:
        last, meaning = len(update.cos) - 1, "the last row of rotary_cos"
        indices.check_range("rotary_positions", update.positions, last, meaning, written)
    elif update.cos is not None:
        span = rotary_span(q, tokens, problem)
        room, meaning = len(update.cos) - span, "to stay within rotary_cos"
        indices.check_range("cache_seqlens", old_ends, room, meaning, real & (span > 0))
    if table is not None:
        entries = (old_ends[tokens.owner] + tokens.place) // k_cache.shape[1]
        wanted = torch.zeros_like(table, dtype=torch.bool)
        wanted[tokens.owner.expand_as(written)[written], entries[written]] = True
        indices.check_range("block_table", table, len(k_cache) - 1, "the last page", wanted)
    indices.check(q, k_cache, problem._replace(seqused_k=old_ends + tokens.count))


def check_latent_descales(k_cache: Tensor, v_cache: Tensor, problem: Problem) -> None:
    """Of an append with a descale. A latent cache stores K and V once, so at one scale."""
    if not is_latent(k_cache, v_cache):
        return
    of_k, of_v = problem.k_descale, problem.v_descale
    if of_k is None or of_v is None:
        fault = f"{'k' if of_k is None else 'v'}_descale is None"
    elif indices.checks_enabled(k_cache) and not of_k.allclose(of_v, 0, 0, equal_nan=True):
        fault = "they differ"
    else:
        return
    raise ValueError(
        "v_cache is a view of k_cache, so an append needs equal k_descale and v_descale, "
        f"but {fault}"
    )


def with_latent_values(update: Update, k_cache: Tensor, v_cache: Tensor) -> Update:
    """Of one without v. In FP8 it stays so, since v would be divided by another descale."""
    if k_cache.numel() and not is_latent(k_cache, v_cache):
        raise ValueError(LONE_KEYS)
    if k_cache.dtype is FP8:
        return update
    return update._replace(v=update.k[..., : v_cache.shape[-1]])
