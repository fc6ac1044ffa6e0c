"""Checks the arguments that only the cache function has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flash_attn._core import checks
from flash_attn._problem import FP8
from flash_attn._problem.extents import capacity
from flash_attn._torch import arguments
from flash_attn.backends.append_checks import LONE_KEYS
from flash_attn.backends.portable_append import Update

_CACHE_LAYOUT = "(rows or pages, slots, heads, head size)"
_NEW_LAYOUT = "(batch, new tokens, heads, head size)"
_PACKED_LAYOUT = "(q's tokens, heads, head size)"

# Reading a tensor's attributes takes time, so these are read once: the batch size, the cache's rows
# or pages, slots, heads and two head sizes, q's tokens if they are packed, and the cache's device
# and dtype.
Sizes = tuple[int, int, int, int, int, int, int | None, torch.device, torch.dtype]

_STRIDED, _INT32 = torch.strided, torch.int32
_CACHE_DTYPES = arguments.FLOAT_DTYPES | {FP8}


def sizes_of(q: Tensor, k_cache: Tensor, v_cache: Tensor, starts: Tensor | None) -> Sizes:
    """Checks the three against each other. `starts` is `cu_seqlens_q`."""
    if type(q) is not Tensor:
        arguments.check_is_tensor("q", q)
    device = q.device
    # These are sure to pass `check_tensor`, which takes longer to say so.
    if not (
        type(k_cache) is type(v_cache) is Tensor
        and k_cache.layout is v_cache.layout is _STRIDED
        and k_cache.device == device == v_cache.device
    ):
        arguments.check_tensor("k_cache", k_cache, q)
        arguments.check_tensor("v_cache", v_cache, q)
    dtype = k_cache.dtype
    if dtype not in _CACHE_DTYPES or v_cache.dtype is not dtype:
        raise TypeError(
            "k_cache and v_cache must both be float16, bfloat16, float32 or float64, or both "
            f"float8_e4m3fn, not {dtype} and {v_cache.dtype}"
        )
    q_shape, k_shape, v_shape = q.shape, k_cache.shape, v_cache.shape
    if starts is None and len(q_shape) == 4:
        batch, _, heads, head_dim = q_shape
        tokens = None
    elif starts is not None and len(q_shape) == 3:
        arguments.check_tensor("cu_seqlens_q", starts, q)
        batch = checks.packed_batch(starts.shape, starts.shape)
        tokens, heads, head_dim = q_shape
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
    return batch, rows, slots, kv_heads, head_dim, value_dim, tokens, device, dtype


def layout(
    q: Tensor,
    sizes: Sizes,
    batch_idx: Tensor | None,
    leftpad: Tensor | None,
    table: Tensor | None,
    needs_rows: bool,
) -> dict[str, Any]:
    """The fields of `Problem` that say where each sequence's slots lie."""
    batch, rows, slots, _, _, _, _, _, _ = sizes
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
    elif rows < batch and needs_rows:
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
    batch, rows, slots, heads, head_dim, value_dim, tokens, device, dtype = sizes
    if k is None or v is None:
        if k is None or value_dim > head_dim:
            raise ValueError(LONE_KEYS)
        if not (cos is sin is None):
            raise ValueError(
                "k and v must be given together with rotary_cos, which would turn V's channels "
                "in a latent cache; rotate q and k yourself"
            )
        arguments.check_tensor("k", k, q)
        values = k[..., :value_dim] if k.dim() else k
        whole = update(
            q, k_cache, v_cache, sizes, table, k, values, cos, sin, interleaved, positions
        )
        return whole._replace(v=None)
    if not (
        type(k) is type(v) is Tensor
        and k.layout is v.layout is _STRIDED
        and k.device == device == v.device
    ):
        arguments.check_tensor("k", k, q)
        arguments.check_tensor("v", v, q)
    if tokens is None:
        shape = k.shape
        count = shape[1] if len(shape) > 1 else 1
        k_needed, v_needed = (batch, count, heads, head_dim), (batch, count, heads, value_dim)
        if shape != k_needed or v.shape != v_needed:
            checks.check_shape("k", shape, k_needed, _NEW_LAYOUT)
            checks.check_shape("v", v.shape, v_needed, _NEW_LAYOUT)
    else:
        count = 0  # each sequence's lies on the device
        for name, new, channels in (("k", k, head_dim), ("v", v, value_dim)):
            arguments.match_sizes(new, q, 1)
            checks.check_shape(name, new.shape, (tokens, heads, channels), _PACKED_LAYOUT)
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        _check_not_expanded("k_cache", k_cache)
        _check_not_expanded("v_cache", v_cache)
    if rows == 0 and batch > 0:
        raise ValueError("k_cache has no rows or pages to append to")
    if count > (room := slots if table is None else slots * table.shape[1]):
        holder = "the cache" if table is None else "a row of block_table"
        raise ValueError(f"k has {count} tokens, but {holder} holds only {room}")
    if cos is not None or sin is not None:
        cos, sin = _rotary_tables(q, cos, sin)
    if positions is not None:
        positions = _rotary_positions(positions, q, k, cos)
    if dtype is FP8:
        k, v = _typed("k", k, q.dtype, "q's"), _typed("v", v, q.dtype, "q's")
    elif not (k.dtype is v.dtype is dtype):
        k, v = _typed("k", k, dtype), _typed("v", v, dtype)
    interleaved = interleaved is True or checks.flag("rotary_interleaved", interleaved)
    parts = k, v, cos, sin, interleaved, positions
    return Update(*parts) if is_dynamo_compiling() else tuple.__new__(Update, parts)


def ends(
    cache_seqlens: Any,
    q: Tensor,
    sizes: Sizes,
    k_cache: Tensor,
    table: Tensor | None,
    new: Update | None,
) -> Tensor | None:
    """`cache_seqlens` as `Problem.seqused_k`."""
    batch, _, _, _, _, _, _, device, _ = sizes
    if (
        type(cache_seqlens) is Tensor
        and cache_seqlens.dtype is _INT32
        and cache_seqlens.layout is _STRIDED
        and cache_seqlens.device == device
        and cache_seqlens.shape == (batch,)
    ):
        return cache_seqlens.contiguous()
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


def chosen_keys(
    value: Tensor, q: Tensor, fields: dict[str, Any], lower: int | None, upper: int | None
) -> Tensor:
    """`indices` as `Problem` has them."""
    others = {
        "causal or window_size": lower is not None or upper is not None,
        "attention_chunk": bool(fields.get("attention_chunk")),
        "tree_mask": "tree_mask" in fields,
        "cache_leftpad": "leftpad_k" in fields,
        "alibi_slopes": "alibi_slopes" in fields,
    }
    for name, is_given in others.items():
        if is_given:
            raise ValueError(
                f"indices cannot be combined with {name}, since chosen keys have no positions; "
                "put -1 in place of the keys to hide"
            )
    value = arguments.indices("indices", value, q)
    arguments.match_sizes(value, q, q.dim() - 2)
    meaning = "(batch, queries, keys)" if q.dim() == 4 else "(tokens, keys)"
    count = value.shape[-1] if value.dim() else 1
    checks.check_shape("indices", value.shape, (*q.shape[:-2], count), meaning)
    return value


def query(q: Tensor, cache_dtype: torch.dtype) -> Tensor:
    """A q whose dtype is not the cache's."""
    if cache_dtype is not FP8:
        return _typed("q", q, cache_dtype)
    if q.dtype not in arguments.FLOAT_DTYPES:
        raise TypeError(
            f"q must be float16, bfloat16, float32, float64 or float8_e4m3fn, not {q.dtype}"
        )
    return arguments.after_autocast(q)


def _typed(name: str, tensor: Tensor, dtype: torch.dtype, whose: str = "the cache's") -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    # Autocast cannot cast the cache, which is written in place, so the cache's dtype wins.
    castable = tensor.dtype in arguments.FLOAT_DTYPES and dtype is not FP8
    if castable and torch.is_autocast_enabled(tensor.device.type):
        return tensor.to(dtype)
    raise TypeError(f"{name} is {tensor.dtype}, but must have {whose} dtype, {dtype}")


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
    if q.dtype is FP8:
        raise TypeError("rotary_cos cannot turn a float8_e4m3fn q and k; pass them in 16 bits")
    if cos.dtype not in (q.dtype, torch.float32) or sin.dtype is not cos.dtype:
        raise TypeError(
            f"rotary_cos and rotary_sin must both be {q.dtype} like q, or both float32, "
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
