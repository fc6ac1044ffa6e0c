"""Checks of shapes and options that need no framework, shared by the PyTorch and JAX fronts."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

Shape = Sequence[int]

# `kMaxRows` of csrc/core/problem.h. No sequence is longer, so a wider window is unbounded.
MAX_ROWS = 1 << 29
MAX_SPLITS = 128
# A row of a tree is one 64-bit word in the kernels.
MAX_TREE = 64
# Kernels take the scale, the cap, their ratio and their reciprocals in fp32.
_LEAST_FACTOR, _GREATEST_FACTOR, _FACTORS = 1e-15, 1e15, "from 1e-15 to 1e15"

INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1

# Two of these items would unpack, but into no left and right.
_NOT_PAIRS = (set, frozenset, dict, bytes, bytearray)

_DENSE = "(batch, length, heads, head size)"
_PACKED = "(tokens, heads, head size)"
_PAGED = "(pages, page size, heads, head size)"


def check_dense_shapes(q: Shape, k: Shape, v: Shape) -> None:
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        _check_ranks(4, _DENSE, q=q, k=k, v=v)
    batch, _, heads, head_dim = q
    k_batch, keys, kv_heads, key_dim = k
    v_batch, values, v_heads, value_dim = v
    if k_batch != batch:
        raise ValueError(f"k has batch size {k_batch}, but q has {batch}; they must be equal")
    if v_batch != k_batch or values != keys or v_heads != kv_heads:
        raise _value_mismatch(k, v)
    check_heads(heads, head_dim, kv_heads, key_dim, value_dim)


def check_packed_shapes(q: Shape, k: Shape, v: Shape, paged: bool = False) -> None:
    rank = 4 if paged else 3
    if len(q) != 3 or len(k) != rank or len(v) != rank:
        _check_ranks(3, _PACKED, q=q)
        _check_ranks(rank, _PAGED if paged else _PACKED, k=k, v=v)
    _, heads, head_dim = q
    if paged:
        keys, page_size, kv_heads, key_dim = k
        values, v_page_size, v_heads, value_dim = v
    else:
        keys, kv_heads, key_dim = k
        values, v_heads, value_dim = v
        page_size = v_page_size = 1
    if values != keys or v_page_size != page_size or v_heads != kv_heads:
        raise _value_mismatch(k, v)
    if page_size == 0:
        raise ValueError(f"k has shape {tuple(k)}, but its page size must be at least 1")
    check_heads(heads, head_dim, kv_heads, key_dim, value_dim)


def check_heads(heads: int, head_dim: int, kv_heads: int, key_dim: int, value_dim: int) -> None:
    if key_dim != head_dim:
        raise ValueError(f"k has head size {key_dim}, but q has {head_dim}; they must be equal")
    if head_dim == 0 or value_dim == 0:
        raise ValueError(f"head sizes must be at least 1, but q has {head_dim} and v {value_dim}")
    if heads == 0 or kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(
            f"q has {heads} heads, which must be a positive multiple of the {kv_heads} heads of k "
            "and v (heads are the second dimension from the end)"
        )


def packed_batch(cu_seqlens_q: Shape, cu_seqlens_k: Shape) -> int:
    """The number of sequences that offsets of these shapes describe."""
    if len(cu_seqlens_q) != 1 or cu_seqlens_q[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape (batch + 1,), not {tuple(cu_seqlens_q)}")
    if len(cu_seqlens_k) != 1 or cu_seqlens_k[0] != cu_seqlens_q[0]:
        raise ValueError(
            f"cu_seqlens_k must have cu_seqlens_q's shape {tuple(cu_seqlens_q)}, "
            f"not {tuple(cu_seqlens_k)}"
        )
    return cu_seqlens_q[0] - 1


def check_offsets(name: str, offsets: Sequence[int], tokens: int) -> None:
    """Checks `cu_seqlens` that the host can read."""
    previous = 0
    for i, offset in enumerate(offsets):
        if not 0 <= offset <= tokens:
            raise index_error(f"{name}[{i}]", offset, tokens, "the number of tokens")
        if offset < previous:
            raise ValueError(
                f"{name}[{i}] is {offset}, less than {name}[{i - 1}] = {previous}; "
                "offsets must not decrease"
            )
        previous = offset


def index_error(entry: str, value: int, limit: int, meaning: str) -> ValueError:
    saturated = " or beyond" if abs(value) == INT32_MAX else ""
    return ValueError(f"{entry} is {value}{saturated}, but must be from 0 to {limit}, {meaning}")


def check_shape(name: str, shape: Shape, needed: Shape, meaning: str) -> None:
    if tuple(shape) != tuple(needed):
        raise ValueError(f"{name} must have shape {meaning} = {tuple(needed)}, not {tuple(shape)}")


def check_alibi_shape(shape: Shape, batch: int, heads: int) -> None:
    if tuple(shape) != ((heads,) if len(shape) == 1 else (batch, heads)):
        raise ValueError(
            f"alibi_slopes must have shape (heads,) = ({heads},) or (batch, heads) = "
            f"({batch}, {heads}), not {tuple(shape)}"
        )


def check_block_table_shape(shape: Shape, batch: int) -> None:
    if len(shape) != 2 or shape[0] != batch:
        raise ValueError(
            f"block_table must have shape (batch, pages) with batch {batch}, not {tuple(shape)}"
        )


def check_descale_shape(name: str, shape: Shape, batch: int, kv_heads: int) -> None:
    rows, heads = (1, 1, *shape)[-2:]
    if len(shape) > 2 or (rows != 1 and rows != batch) or (heads != 1 and heads != kv_heads):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to "
            f"(batch, key heads) = ({batch}, {kv_heads})"
        )


def bias_shape(shape: Shape, scores: Shape) -> tuple[int, ...]:
    """`shape` with leading ones up to rank 4, which must broadcast to `scores`."""
    padded = (1,) * (4 - len(shape)) + tuple(shape)
    if len(padded) > 4 or any(padded[i] != 1 and padded[i] != scores[i] for i in range(4)):
        raise ValueError(
            f"bias has shape {tuple(shape)}, which does not broadcast to "
            f"(batch, heads, queries, keys) = {tuple(scores)}"
        )
    return padded


def check_mask_shape(shape: Shape, q: Shape, keys: int) -> None:
    batch, queries, heads, _ = q
    if shape[2] != queries or shape[3] != keys:
        raise ValueError(
            f"mask was built for {shape[2]} queries and {shape[3]} keys, but the call has "
            f"{queries} and {keys}"
        )
    if shape[0] != 1 and shape[0] != batch:
        raise ValueError(f"mask has batch size {shape[0]}, but must have 1 or q's {batch}")
    if shape[1] != 1 and shape[1] != heads:
        raise ValueError(f"mask has {shape[1]} heads, but must have 1 or q's {heads}")


def mask_type_error(value: Any) -> TypeError:
    return TypeError(
        f"mask must be a flash_attn.masks.Mask, not {_type_name(value)}; build one with that "
        "module's from_dense or from_block_mask, or pass an array as bias"
    )


def softmax_scale(value: Any, head_dim: int) -> float:
    if value is None:
        return float(head_dim**-0.5)
    if value is False:  # for the other numbers it can only mean none
        raise TypeError("softmax_scale must be a number or None, not False")
    scale = value if type(value) is float else _number("softmax_scale", value)
    if scale != 0.0 and not _LEAST_FACTOR <= abs(scale) <= _GREATEST_FACTOR:
        raise ValueError(f"softmax_scale must be finite: 0, or {_FACTORS} in size, not {scale}")
    return scale


def softcap(value: Any) -> float:
    cap = value if type(value) is float else _number("softcap", value)
    if cap != 0.0 and not _LEAST_FACTOR <= cap <= _GREATEST_FACTOR:
        raise ValueError(f"softcap must be {_FACTORS}, or 0 for none, not {cap}")
    return cap


def num_splits(value: Any) -> int:
    splits = integer("num_splits", value)
    if not 0 <= splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 1 to {MAX_SPLITS}, or 0 to choose, not {splits}")
    return splits


def attention_chunk(value: Any) -> int:
    size = 0 if value is None else integer("attention_chunk", value)
    if size < 0:
        raise ValueError(f"attention_chunk must be positive, or 0 for none, not {size}")
    return min(size, MAX_ROWS)


def dropout_rate(value: Any) -> float:
    """`dropout_p`, or 0 if it is too small to drop anything."""
    rate = value if type(value) is float else _number("dropout_p", value)
    if not 0.0 <= rate < 1.0:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {rate}")
    return rate if rate * 65536 >= 0.5 else 0.0


def dropout_threshold(rate: float) -> int:
    """The rate in 65536ths, to the nearest, as in csrc/core/dropout.h."""
    return min(int(rate * 65536 + 0.5), 65535)


def diagonal_bounds(
    causal: Any, window_size: Any, rotary: bool = False
) -> tuple[int | None, int | None]:
    """`Problem.lower` and `Problem.upper`.

    With `rotary`, queries take successive positions if there is a bound. So a window then keeps
    one, even if it is too wide to hide a key.
    """
    try:
        if type(window_size) is not tuple and isinstance(window_size, _NOT_PAIRS):
            raise TypeError
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}") from None
    if type(left) is not int or type(right) is not int:
        left, right = _window_side(left), _window_side(right)
    if causal is True or (causal is not False and flag("causal", causal)):
        right = 0
    elif rotary and (left >= MAX_ROWS or right >= MAX_ROWS):
        left, right = min(left, MAX_ROWS - 1), min(right, MAX_ROWS - 1)
    return -left if 0 <= left < MAX_ROWS else None, right if 0 <= right < MAX_ROWS else None


def flag(name: str, value: Any) -> bool:
    """Refuses what is merely truthy: that is usually a positional argument in the wrong place."""
    if value is None or isinstance(value, bool) or type(value).__name__ == "SymBool":
        return bool(value)
    is_scalar = isinstance(value, int) or (getattr(value, "ndim", 0) == 0 and _is_real(value))
    if is_scalar and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def integer(name: str, value: Any, needed: str = "be an integer") -> int:
    # `operator.index` would make a compiler specialise on a length that changes at every step.
    if type(value) is int:
        return value
    if type(item := _numpy_item(value)) is int:
        return item
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, RuntimeError):  # the second is a meta tensor's
            return operator.index(value)
    raise TypeError(f"{name} must {needed}, not {_type_name(value)}")


def _window_side(value: Any) -> int:
    return -1 if value is None else integer("window_size", value, "hold integers")


def _number(name: str, value: Any) -> float:
    if type(value) is int:  # first, as a compiler's symbolic integer has no attributes to ask for
        if abs(value) > _INT64_MAX:
            raise ValueError(f"{name} is out of range: it is an integer beyond 64 bits")
    elif type(item := _numpy_item(value)) in (int, float):
        return float(item)
    elif getattr(value, "requires_grad", False):
        raise ValueError(f"{name} requires a gradient but gets none; pass a Python number")
    elif not _is_real(value) or ("bool" in _type_name(value) and value):  # a misplaced `causal`
        raise TypeError(f"{name} must be a number, not {_type_name(value)}")
    return float(value)


def _numpy_item(value: Any) -> Any:
    """`torch.compile` takes a NumPy number for an array of rank 0, and cannot ask for its dtype."""
    return value.item() if type(value).__name__ == "ndarray" and value.ndim == 0 else None


def _is_real(value: Any) -> bool:
    """Whether it is one real number that the host can read, from whichever library."""
    if isinstance(value, (int, float)):
        return True
    return (
        (hasattr(value, "__float__") or hasattr(value, "__index__"))
        and all(size == 1 for size in getattr(value, "shape", ()))
        and not getattr(value, "is_meta", False)
        and "complex" not in _type_name(value)
        and getattr(getattr(value, "dtype", None), "kind", "f") not in "OSU"  # NumPy's non-numbers
    )


def _type_name(value: Any) -> str:
    name = type(value).__name__
    return f"{name} of {value.dtype}, shape {tuple(value.shape)}" if _is_array(value) else name


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple)


def _check_ranks(rank: int, layout: str, **shapes: Shape) -> None:
    for name, shape in shapes.items():
        if len(shape) != rank:
            raise ValueError(f"{name} must have shape {layout}, not {tuple(shape)}")


def _value_mismatch(k: Shape, v: Shape) -> ValueError:
    return ValueError(f"v has shape {tuple(v)}, but must match k's {tuple(k)} except in head size")
