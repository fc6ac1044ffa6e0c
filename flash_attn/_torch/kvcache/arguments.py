"""Checks the arguments that only the cache function has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem.extents import capacity
from flash_attn._torch import arguments
from flash_attn.backends.portable_append import Update

_CACHE_LAYOUT = "(rows or pages, slots, heads, head size)"
_NEW_LAYOUT = "(batch, new tokens, heads, head size)"
_PACKED_LAYOUT = "(q's tokens, heads, head size)"

# Reading a shape takes time, so these are read once: the batch size, and the cache's rows or pages,
# slots, heads and two head sizes.
Sizes = tuple[int, int, int, int, int, int]


def sizes_of(q: Tensor, k_cache: Tensor, v_cache: Tensor, starts: Tensor | None) -> Sizes:
    """Checks the three against each other. `starts` is `cu_seqlens_q`."""
    if type(q) is not Tensor:
        arguments.check_is_tensor("q", q)
    if not _are_ordinary(k_cache, v_cache, q):
        arguments.check_tensor("k_cache", k_cache, q)
        arguments.check_tensor("v_cache", v_cache, q)
    dtype = k_cache.dtype
    if dtype not in arguments.FLOAT_DTYPES or v_cache.dtype is not dtype:
        raise TypeError(
            "k_cache and v_cache must both be float16, bfloat16, float32 or float64, "
            f"not {dtype} and {v_cache.dtype}"
        )
    q_shape, k_shape, v_shape = q.shape, k_cache.shape, v_cache.shape
    if starts is None and len(q_shape) == 4:
        batch, _, heads, head_dim = q_shape
    elif starts is not None and len(q_shape) == 3:
        arguments.check_tensor("cu_seqlens_q", starts, q)
        batch, (_, heads, head_dim) = checks.packed_batch(starts.shape, starts.shape), q_shape
    else:
        raise ValueError(
            "q must have shape (batch, length, heads, head size), or (tokens, heads, head size) "
            f"with cu_seqlens_q, not {tuple(q_shape)}"
        )
    if len(k_shape) != 4 or (k_shape != v_shape and k_shape[:3] != v_shape[:-1]):
        raise ValueError(
            f"k_cache and v_cache must have one shape {_CACHE_LAYOUT}, except in head size, "
            f"not {tuple(k_shape)} and {tuple(v_shape)}"
        )
    rows, slots, kv_heads, key_dim = k_shape
    value_dim = v_shape[3]
    checks.check_heads(heads, head_dim, kv_heads, key_dim, value_dim)
    return batch, rows, slots, kv_heads, head_dim, value_dim


def layout(
    q: Tensor,
    sizes: Sizes,
    batch_idx: Tensor | None,
    leftpad: Tensor | None,
    table: Tensor | None,
) -> dict[str, Any]:
    """The fields of `Problem` that say where each sequence's slots lie."""
    batch, rows, slots, _, _, _ = sizes
    fields: dict[str, Any] = {}
    if table is not None:
        if batch_idx is not None:
            raise ValueError(
                "cache_batch_idx and block_table exclude each other; index the table instead"
            )
        fields["block_table"] = arguments.indices("block_table", table, q)
        checks.check_block_table_shape(table.shape, batch)
        if slots == 0:
            raise ValueError("k_cache has pages of 0 slots, but a page needs a slot")
    elif batch_idx is not None:
        fields["cache_batch_idx"] = arguments.per_sequence("cache_batch_idx", batch_idx, q, batch)
    elif rows < batch:
        raise ValueError(
            f"k_cache has {rows} rows, fewer than q's batch of {batch}; "
            "a paged cache needs block_table"
        )
    if leftpad is not None:
        fields["leftpad_k"] = arguments.per_sequence("cache_leftpad", leftpad, q, batch)
    return fields


def update(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    sizes: Sizes,
    table: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: Any,
    positions: Tensor | None,
) -> Update:
    if k is None and v is None:
        given = "rotary_cos and rotary_sin need" if positions is None else "rotary_positions needs"
        raise ValueError(f"{given} new k and v; rotate q yourself")
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    if not _are_ordinary(k, v, q):
        arguments.check_tensor("k", k, q)
        arguments.check_tensor("v", v, q)
    batch, rows, _, heads, head_dim, value_dim = sizes
    k_shape, v_shape = k.shape, v.shape
    if q.dim() == 4:
        count = k_shape[1] if len(k_shape) > 1 else 1
        k_needed, v_needed = (batch, count, heads, head_dim), (batch, count, heads, value_dim)
        if k_shape != k_needed or v_shape != v_needed:
            checks.check_shape("k", k_shape, k_needed, _NEW_LAYOUT)
            checks.check_shape("v", v_shape, v_needed, _NEW_LAYOUT)
    else:
        count, tokens = 0, q.shape[0]  # each sequence's count lies on the device
        for name, new, channels in (("k", k, head_dim), ("v", v, value_dim)):
            arguments.match_sizes(new, q, 1)
            checks.check_shape(name, new.shape, (tokens, heads, channels), _PACKED_LAYOUT)
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        _check_not_expanded("k_cache", k_cache)
        _check_not_expanded("v_cache", v_cache)
    if rows == 0 and batch > 0:
        raise ValueError("k_cache has no rows or pages to append to")
    if count > (room := capacity(k_cache, table)):
        holder = "the cache" if table is None else "a row of block_table"
        raise ValueError(f"k has {count} tokens, but {holder} holds only {room}")
    if cos is not None or sin is not None:
        cos, sin = _rotary_tables(q, cos, sin)
    if positions is not None:
        positions = _rotary_positions(positions, q, k, cos)
    if not (k.dtype is v.dtype is k_cache.dtype):
        k, v = typed_like_cache("k", k, k_cache), typed_like_cache("v", v, k_cache)
    interleaved = interleaved is True or checks.flag("rotary_interleaved", interleaved)
    return Update(k, v, cos, sin, interleaved, positions)


def ends(
    cache_seqlens: Any,
    q: Tensor,
    batch: int,
    k_cache: Tensor,
    table: Tensor | None,
    new: Update | None,
) -> Tensor | None:
    """`cache_seqlens` as `Problem.seqused_k`."""
    if isinstance(cache_seqlens, Tensor):
        return arguments.per_sequence("cache_seqlens", cache_seqlens, q, batch)
    if cache_seqlens is None:
        if new is not None:
            raise ValueError("appending k and v needs cache_seqlens, which says where they go")
        return None
    slots, count = capacity(k_cache, table), 0 if new is None or q.dim() == 3 else new.k.shape[1]
    end = checks.integer("cache_seqlens", cache_seqlens, "be an integer or a tensor")
    if not (0 <= end <= slots - count or end == -count):
        raise ValueError(
            f"cache_seqlens is {end}, but must be from 0 to {slots - count}: a sequence has "
            f"{slots} slots" + (f", and {count} tokens are appended" if count else "")
        )
    cos = new.cos if new is not None and new.positions is None else None
    if cos is not None and end + count > cos.shape[0]:
        raise ValueError(f"rotary_cos has {cos.shape[0]} positions, but needs {end + count}")
    return torch.full((batch,), end, dtype=torch.int32, device=q.device)


def tree(mask: Tensor, q: Tensor) -> Tensor:
    """`tree_mask` as `Problem` has it."""
    if q.dim() == 3:
        raise ValueError("tree_mask and cu_seqlens_q exclude each other; pad the trees to one size")
    arguments.check_tensor("tree_mask", mask, q)
    if mask.dtype is not torch.bool:
        raise TypeError(f"tree_mask must be bool (True keeps), not {mask.dtype}")
    batch, size, _, _ = q.shape
    if size > checks.MAX_TREE:
        raise ValueError(f"tree_mask takes up to {checks.MAX_TREE} queries, but q has {size}")
    trees = mask[None] if mask.dim() == 2 else mask
    if trees.shape[1:] != (size, size) or (trees.shape[0] != 1 and trees.shape[0] != batch):
        raise ValueError(
            f"tree_mask must have shape (queries, queries) = ({size}, {size}) or (batch, queries, "
            f"queries) = ({batch}, {size}, {size}), not {tuple(mask.shape)}"
        )
    return trees.contiguous()


def typed_like_cache(name: str, tensor: Tensor, cache: Tensor) -> Tensor:
    if tensor.dtype is cache.dtype:
        return tensor
    # Autocast cannot cast the cache, which is written in place, so the cache's dtype wins.
    if tensor.is_floating_point() and torch.is_autocast_enabled(tensor.device.type):
        return tensor.to(cache.dtype)
    raise TypeError(f"{name} is {tensor.dtype}, but must have the cache's dtype, {cache.dtype}")


def _are_ordinary(k: Tensor, v: Tensor, q: Tensor) -> bool:
    """Whether both are sure to pass `arguments.check_tensor`, which takes longer to say so."""
    return (
        type(k) is type(v) is Tensor
        and k.layout is v.layout is torch.strided
        and k.device == v.device == q.device
    )


def _rotary_positions(positions: Tensor, q: Tensor, k: Tensor, cos: Tensor | None) -> Tensor:
    if cos is None:
        raise ValueError("rotary_positions needs rotary_cos and rotary_sin")
    positions = arguments.indices("rotary_positions", positions, q)
    arguments.match_sizes(positions, q, q.dim() - 2)
    if q.shape[-3] != k.shape[-3]:
        raise ValueError(
            f"rotary_positions needs as many queries as new keys, but q has {q.shape[-3]} and k "
            f"{k.shape[-3]}"
        )
    meaning = "(batch, new tokens)" if q.dim() == 4 else "(tokens,)"
    checks.check_shape("rotary_positions", positions.shape, q.shape[:-2], meaning)
    return positions


def _rotary_tables(q: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    arguments.check_tensor("rotary_cos", cos, q)
    arguments.check_tensor("rotary_sin", sin, q)
    if cos.dtype not in (q.dtype, torch.float32) or sin.dtype is not cos.dtype:
        raise TypeError(
            f"rotary_cos and rotary_sin must both be {q.dtype} like the cache, or both float32, "
            f"not {cos.dtype} and {sin.dtype}"
        )
    if cos.dim() != 2 or cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            "rotary_cos must have shape (positions, rotated channels / 2), with 2 to "
            f"{q.shape[-1]} rotated channels, not {tuple(cos.shape)}"
        )
    checks.check_shape("rotary_sin", sin.shape, cos.shape, "of rotary_cos")
    return cos.contiguous(), sin.contiguous()


def _check_not_expanded(name: str, cache: Tensor) -> None:
    if arguments.is_expanded(cache):
        raise ValueError(f"{name} is an expanded view, so it cannot be appended to")
