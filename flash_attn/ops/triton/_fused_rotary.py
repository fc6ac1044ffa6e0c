"""The rotary kernel under autograd. Internal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flash_attn._torch import private
from flash_attn.backends import triton

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_ROWS, _WIDEST = 1 << 30, 4096


class Span(NamedTuple):
    """Successive heads that share their tables."""

    heads: int
    cos: Tensor
    sin: Tensor


class Rotation(NamedTuple):
    """A checked call, but for x. Heads after the last span pass through."""

    spans: tuple[Span, ...]
    # Tensors are contiguous int32.
    offsets: int | Tensor
    starts: Tensor | None
    interleaved: bool
    conjugate: bool


def takes(x: Tensor, rotation: Rotation, inplace: bool) -> bool:
    """Whoever traces or watches a call gets PyTorch's operations, which a compiler can fuse."""
    if torch.compiler.is_compiling() or not triton.is_at_hand(x.device):
        return False
    tables = [table for span in rotation.spans for table in span[1:]]
    indices = [each for each in (rotation.offsets, rotation.starts) if isinstance(each, Tensor)]
    if is_watched() or private.may_have_tangents((x, *tables)):
        return False
    if any(type(each) not in _PLAIN_TYPES or each.is_neg() for each in (x, *tables, *indices)):
        return False
    if inplace and (x.stride(-1) != 1 or 0 in x.stride() or not _has_one_head_stride(x)):
        return False
    return (
        private.has_storage(x)
        and private.creation_meta is not None
        and x.dtype in _DTYPES
        and all(t.dtype in _DTYPES and t.numel() and not t.requires_grad for t in tables)
        and 0 < x.shape[-1] <= _WIDEST
        and 0 < x.numel() // x.shape[-1] <= _MOST_ROWS
        and all(len(table) <= _MOST_ROWS for table in tables)
    )


def is_watched() -> bool:
    return bool(private.dispatch_modes() or private.transforms_active() or private.jit_tracing())


def rotate(x: Tensor, rotation: Rotation, inplace: bool, anyhow: Callable[..., Tensor]) -> Tensor:
    """`anyhow` takes the first three arguments, whether or not the kernel does."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Rotate.apply(x, rotation, inplace, anyhow)  # type: ignore[no-any-return]
    if inplace:
        increment_version(x)
    return _run(x, rotation, inplace)


def _has_one_head_stride(x: Tensor) -> bool:
    return x.dim() < 5 or x.stride(2) == x.shape[3] * x.stride(3)


def _run(x: Tensor, rotation: Rotation, inplace: bool) -> Tensor:
    from flash_attn.backends.triton import _rotary

    spans, offsets, starts, *flags = rotation
    if x.stride(-1) != 1 or not _has_one_head_stride(x):
        x = x.contiguous()
    result = x if inplace else torch.empty_like(x)
    if result.stride(-1) != 1 or not _has_one_head_stride(result):
        result = x.new_empty(x.shape)
    positions = None if starts is None else _rotary.packed_positions(starts, offsets, len(x))
    source, target = (y[None] if y.dim() == 3 else y.flatten(2, -2) for y in (x, result))
    for span in spans:
        own, own_target = source, target
        if span is not spans[-1]:
            own, source = source.tensor_split([span.heads], 2)
            own_target, target = target.tensor_split([span.heads], 2)
        own_target = own if inplace else own_target
        _rotary.rotate(own, own_target, span.cos, span.sin, span.heads, offsets, positions, *flags)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Rotation, inplace: bool, anyhow: Any) -> Tensor:
        tables = (table for span in rotation.spans for table in span[1:])
        ctx.save_for_backward(*(t.clone() if t.is_inference() else t for t in tables))
        # A caller may advance its offsets in place before the backward.
        offsets, starts = (i.clone() if isinstance(i, Tensor) else i for i in rotation[1:3])
        ctx.heads, ctx.anyhow = [span.heads for span in rotation.spans], anyhow
        ctx.inverse = offsets, starts, rotation.interleaved, not rotation.conjugate
        result = _run(x, rotation, inplace)
        if not inplace:
            return result
        # Callers of FlashAttention-2 also pass leaves and `unbind`'s results, whose history stays.
        if not private.can_rewrite_history(x):
            return x.detach()
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tables = ctx.saved_tensors
        spans = tuple(map(Span, ctx.heads, tables[::2], tables[1::2]))
        return ctx.anyhow(gradient, Rotation(spans, *ctx.inverse), False), None, None, None
