"""Allocates what a backend fills.

`gpu` is that of real tensors, or None. On the current GPU, allocating goes around the dispatcher.
"""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._problem import Gradients, lse_dtype, result_dtype
from flash_attn._torch import private


def empty_results(
    q: Tensor,
    value_dim: int,
    with_lse: bool = True,
    gpu: int | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`out`, and the LSE or None. `dtype` is `out`'s, if the caller knows it."""
    if dtype is None:
        dtype = result_dtype(q.dtype)
    shape = q.shape
    lse = None
    if gpu is None or gpu != private.current_gpu():
        if with_lse:
            lse = empty_lse(q)
        model = q if dtype is q.dtype else q.new_empty(0, dtype=dtype)  # a keyword takes longer
        return model.new_empty((*shape[:-1], value_dim)), lse  # type: ignore[return-value]

    allocate = private.empty_strided
    if len(shape) == 3:
        rows, heads, _ = shape
        out = allocate((rows, heads, value_dim), (heads * value_dim, value_dim, 1), dtype)
        if with_lse:
            lse = allocate((heads, rows), (rows, 1), lse_dtype(dtype))
    else:
        batch, rows, heads, _ = shape
        row = heads * value_dim
        out = allocate((batch, rows, heads, value_dim), (rows * row, row, value_dim, 1), dtype)
        if with_lse:
            lse = allocate((batch, heads, rows), (heads * rows, rows, 1), lse_dtype(dtype))
    return out, lse  # type: ignore[return-value]


def empty_lse(q: Tensor) -> Tensor:
    *batch, rows, heads, _ = q.shape
    return q.new_empty((*batch, heads, rows), dtype=lse_dtype(q.dtype))


def empty_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    gpu: int | None = None,
    rounded_dbias: bool = False,
) -> Gradients:
    dbias = None if bias is None else (bias if rounded_dbias else lse).new_empty(bias.shape)
    return Gradients(empty_like(q, gpu), empty_like(k, gpu), empty_like(v, gpu), dbias)


def empty_like(x: Tensor, gpu: int | None) -> Tensor:
    """Contiguous."""
    if gpu is None or gpu != private.current_gpu() or not x.is_contiguous():
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    return private.empty_strided(tuple(x.shape), x.stride(), x.dtype)  # type: ignore[no-any-return]
