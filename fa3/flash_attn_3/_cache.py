"""Attention to a KV cache, with FlashAttention-3's wider rules for the append. Internal.

The main function appends, rotates and attends at once, if new keys lie in the queries' rows and
turn by their slots. Any other call is taken apart here into those three steps.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn import flash_attn_with_kvcache
from flash_attn._core import checks
from flash_attn._problem import FP8, descales, extents, indices
from flash_attn._torch import arguments, calls, forward_only, in_place
from flash_attn._torch.kvcache.arguments import sizes_of
from flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_3._attention import Scores, fp8_descales


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None
    batch_idx: Tensor | None
    leftpad: Tensor | None
    page_table: Tensor | None


class NewTokens(NamedTuple):
    """`starts` is `cu_seqlens_k_new`, and `positions` is `rotary_seqlens`."""

    k: Any = None
    v: Any = None
    starts: Tensor | None = None
    cos: Any = None
    sin: Any = None
    positions: Tensor | None = None
    interleaved: bool = True


def attend(
    q: Tensor,
    q_starts: Tensor | None,
    cache: Cache,
    new: NewTokens,
    scores: Scores,
    num_splits: int,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE."""
    arguments.check_is_tensor("q", q)
    arguments.check_is_tensor("k_cache", cache.k)
    if (new.k is None) != (new.v is None):
        raise ValueError("the new k and v must be given together")
    # FlashAttention-3 chooses for any count up to 0, and takes more than we do. Ours is a bound.
    splits = max(0, min(checks.integer("num_splits", num_splits), checks.MAX_SPLITS))
    if cache.page_table is not None and cache.batch_idx is not None:
        cache = cache._replace(page_table=_chosen_rows(q, cache), batch_idx=None)
    if new.k is None:
        return _call(q, q_starts, cache, new, scores, splits, out)
    if cache.seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go")

    rotates = new.cos is not None and new.sin is not None
    turns_by_slots = new.positions is None or new.positions is cache.seqlens
    if new.starts is q_starts and (not rotates or (turns_by_slots and q.dtype is not FP8)):
        return _call(q, q_starts, cache, new, scores, splits, out)

    batch = sizes_of(q, cache.k, cache.v, q_starts)[0]
    new = _checked(new, q, cache, batch)
    old_ends = _per_sequence(cache.seqlens, q, batch)
    if rotates:
        q, k = _rotated(q, q_starts, new, old_ends, scores)
        new = NewTokens(k, new.v, new.starts)
    if new.starts is q_starts:
        return _call(q, q_starts, cache, new, scores, splits, out)
    _check_attention(q, q_starts, cache, scores, batch, out)
    cache = cache._replace(seqlens=_append(q, cache, new, old_ends, scores))
    attention = partial(_call, q, q_starts, cache, NewTokens(), scores, splits, out)
    if torch.is_grad_enabled() and forward_only.tracked((new.k, new.v)):
        return forward_only.run(attention, (q, new.k, new.v), forward_only.CACHE)
    return attention()


def _call(
    q: Tensor,
    q_starts: Tensor | None,
    cache: Cache,
    new: NewTokens,
    scores: Scores,
    splits: int = 0,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    q_descale, k_descale, v_descale = fp8_descales(scores, q, cache.k)
    return flash_attn_with_kvcache(  # type: ignore[no-any-return]
        q, cache.k, cache.v, new.k, new.v, new.cos, new.sin, cache.seqlens, cache.batch_idx,
        cache.leftpad, cache.page_table, scores.scale, scores.causal, scores.window,
        scores.softcap, new.interleaved, None, splits, True, cu_seqlens_q=q_starts, out=out,
        attention_chunk=scores.chunk, qv=scores.qv, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale,
    )  # fmt: skip


def _chosen_rows(q: Tensor, cache: Cache) -> Tensor:
    """The page table's rows at `cache_batch_idx`. One that does not exist has no valid page."""
    table = arguments.indices("page_table", cache.page_table, q)  # type: ignore[arg-type]
    rows = arguments.indices("cache_batch_idx", cache.batch_idx, q)  # type: ignore[arg-type]
    if table.dim() != 2 or rows.dim() != 1:
        raise ValueError(
            "page_table must have shape (rows, pages) and cache_batch_idx (batch,), "
            f"not {tuple(table.shape)} and {tuple(rows.shape)}"
        )
    count = table.shape[0]
    if _reads_indices(q):
        indices.check_range("cache_batch_idx", rows, count - 1, "the last row of page_table")
    padded = torch.nn.functional.pad(table, (0, 0, 0, 1), value=-1)
    return padded[rows.masked_fill(extents.outside(rows, count), count)]


def _checked(new: NewTokens, q: Tensor, cache: Cache, batch: int) -> NewTokens:
    """Names a bad argument before a step would, in its own words."""
    arguments.check_tensor("k", new.k, q)
    if new.k.dtype is not q.dtype:
        raise TypeError(f"k is {new.k.dtype}, but must have q's dtype, {q.dtype}")
    if new.starts is None:
        tokens, meaning = (batch, *new.k.shape[1:2]), "(batch, new tokens, heads, head size)"
    else:
        tokens, meaning = new.k.shape[:1], "(new tokens, heads, head size)"
    checks.check_shape("k", new.k.shape, (*tokens, *cache.k.shape[2:]), meaning)
    if new.starts is None:
        return new
    starts = arguments.indices("cu_seqlens_k_new", new.starts, q)
    checks.check_shape("cu_seqlens_k_new", starts.shape, (batch + 1,), "(batch + 1,)")
    if _reads_indices(q):
        checks.check_offsets("cu_seqlens_k_new", starts.tolist(), len(new.k))
    return new._replace(starts=starts)


def _check_attention(
    q: Tensor, q_starts: Tensor | None, cache: Cache, scores: Scores, batch: int, out: Tensor | None
) -> None:
    """What only the call after the append reads, so that a bad one writes nothing."""
    checks.softmax_scale(scores.scale, q.shape[-1])
    checks.diagonal_bounds(scores.causal, scores.window)
    checks.softcap(scores.softcap)
    checks.attention_chunk(scores.chunk)
    calls.inference_fields(q, cache.k, cache.v, batch, scores.qv, *fp8_descales(scores, q, cache.k))
    if out is not None:
        in_place.check(out, q, cache.v.shape[-1], (cache.k, cache.v, scores.qv))
    if q_starts is not None:
        starts = arguments.indices("cu_seqlens_q", q_starts, q)
        if _reads_indices(q):
            checks.check_offsets("cu_seqlens_q", starts.tolist(), len(q))


def _per_sequence(seqlens: int | Tensor, q: Tensor, batch: int) -> Tensor:
    if not isinstance(seqlens, Tensor):
        end = checks.integer("cache_seqlens", seqlens, "be an integer or a tensor")
        seqlens = torch.full((batch,), end, device=q.device)
    return arguments.per_sequence("cache_seqlens", seqlens, q, batch)


def _rotated(
    q: Tensor, q_starts: Tensor | None, new: NewTokens, old_ends: Tensor, scores: Scores
) -> tuple[Tensor, Tensor]:
    """q and the new k. In FP8 they keep their descales, since the rotation is linear."""
    first = old_ends
    if new.positions is not None:
        first = arguments.per_sequence("rotary_seqlens", new.positions, q, old_ends.shape[0])
    arguments.check_tensor("rotary_cos", new.cos, q)
    arguments.check_tensor("rotary_sin", new.sin, q)
    cos, sin = (x.float() if x.dtype is FP8 else x for x in (new.cos, new.sin))

    def turn(x: Tensor, offsets: Tensor, starts: Tensor | None = None) -> Tensor:
        if x.dtype is FP8:
            return descales.quantised(turn(x.float(), offsets, starts), 1.0)
        return apply_rotary(x, cos, sin, offsets, starts, interleaved=new.interleaved)

    k = turn(new.k, first, new.starts)
    lower, upper = checks.diagonal_bounds(scores.causal, scores.window, rotary=True)
    if lower is not None or upper is not None or checks.attention_chunk(scores.chunk):
        return turn(q, first, q_starts), k
    # Without a mask, all of a sequence's queries are at its first position.
    if q_starts is None:
        return turn(q.flatten(1, 2)[:, None], first).reshape(q.shape), k
    owner, owned = extents.owners(q_starts, torch.arange(q.shape[0], device=q.device))
    return turn(q[:, None], first[owner] * owned)[:, 0], k


def _append(q: Tensor, cache: Cache, new: NewTokens, old_ends: Tensor, scores: Scores) -> Tensor:
    """The new ends, which are out of range wherever the append was."""
    # The fused append needs a query for each key. Each key stands in for one, and sees only itself.
    own_key = Scores(None, True, (0, 0), 0, 0.0, None, (None, *scores.descales[1:]))
    _call(new.k, new.starts, cache, new, own_key)
    ends = old_ends + (new.k.shape[1] if new.starts is None else new.starts.diff())
    only_pads = ends == 0
    valid = (old_ends >= (0 if cache.leftpad is None else cache.leftpad)) | only_pads
    if new.starts is not None:
        valid = valid & ~extents.has_bad_offset(new.starts, new.k.shape[0])
    return ends.masked_fill(~valid, -1)


def _reads_indices(q: Tensor) -> bool:
    return not torch.compiler.is_compiling() and indices.checks_enabled(q)
