"""Checks tensor arguments and brings them into the form that `Problem` promises."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flash_attn._core import checks
from flash_attn._problem import compact, lse_dtype
from flash_attn._torch import dispatch, private

FLOAT_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_INTEGER_DTYPES = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


def qkv(q: Tensor, k: Tensor, v: Tensor, autocast: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v after autocast, which then have one float dtype and one device."""
    if (
        type(q) is not Tensor
        or type(k) is not Tensor
        or type(v) is not Tensor
        or is_dynamo_compiling()
    ):
        for name, value in (("q", q), ("k", k), ("v", v)):
            check_is_tensor(name, value)
        match_sizes(k, v, 2)
        if q.dim() == 4:
            match_sizes(q, k, 1)
    # The first test leaves out Apple's devices.
    if (private.any_autocast_enabled() or q.is_mps) and autocast:
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    dtype, device = q.dtype, q.device
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, not {dtype}")
    if k.dtype is not dtype or v.dtype is not dtype:
        raise TypeError(f"q, k and v must have one dtype, not {dtype}, {k.dtype} and {v.dtype}")
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, not {device}, {k.device}, {v.device}")
    return q, k, v


def match_sizes(tensor: Tensor, other: Tensor, count: int) -> None:
    """Prepares the check that the first `count` sizes agree, for a compiler that cannot know them.

    Every unpadding or boolean index gives it a new unknown, even by the same mask.
    """
    if is_dynamo_compiling() or type(tensor) is not Tensor:
        for size, other_size in zip(tensor.shape[:count], other.shape[:count], strict=False):
            if is_dynamo_compiling() or type(size) is not int or type(other_size) is not int:
                private.assume_equal(size, other_size)


def check_tensor(name: str, value: Any, q: Tensor) -> None:
    """Checks that `value` is a tensor on q's device."""
    if type(value) is not Tensor or value.layout is not torch.strided:
        check_is_tensor(name, value)
    if value.device != q.device:
        raise ValueError(f"{name} is on {value.device}, but must be on q's device, {q.device}")


def indices(name: str, value: Tensor, q: Tensor) -> Tensor:
    """Contiguous int32. An entry that does not fit saturates, so it stays out of range."""
    check_tensor(name, value, q)
    if value.dtype is not torch.int32:
        if value.dtype is not torch.int64:
            raise TypeError(f"{name} must be int32 or int64, not {value.dtype}")
        value = value.clamp(-checks.INT32_MAX, checks.INT32_MAX).to(torch.int32)
    return value.contiguous()


def per_sequence(name: str, value: Tensor, q: Tensor, batch: int) -> Tensor:
    """`indices`, one for each sequence."""
    value = indices(name, value, q)
    if value.shape != (batch,):
        checks.check_shape(name, value.shape, (batch,), "(batch,)")
    return value


def alibi_slopes(value: Tensor, q: Tensor, batch: int, stacklevel: int = 3) -> Tensor:
    check_float("alibi_slopes", value, q)
    checks.check_alibi_shape(value.shape, batch, q.shape[-2])
    if value.requires_grad:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            message = "alibi_slopes gets no gradient: detach it, or learn it through `bias`"
            warnings.warn(message, stacklevel=stacklevel)
        value = value.detach()
    return value.float().resolve_neg()


def sink(value: Tensor, q: Tensor) -> Tensor:
    check_float("learnable_sink", value, q)
    checks.check_shape("learnable_sink", value.shape, (q.shape[-2],), "(heads,)")
    return value.to(lse_dtype(q.dtype)).resolve_neg().contiguous()


def bias(value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    check_tensor("bias", value, q)
    if value.dtype is not torch.bool and value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"bias must be float (added) or bool (True keeps), not {value.dtype}")
    batch, rows, heads, _ = q.shape
    shape = checks.bias_shape(value.shape, (batch, heads, rows, k.shape[1]))
    if value.dim() != 4:
        value = value.view(shape)
    if value.dtype is torch.float64 and q.dtype is not torch.float64:
        value = unexpanded(value).float()
    # Kernels read memory, and a view such as `z.conj().imag` is negated only by a flag.
    return value.resolve_neg()


def is_expanded(tensor: Tensor) -> bool:
    """Whether a stride of 0 makes elements share memory, so that it cannot be written."""
    steps = tensor.stride()
    return 0 in steps and any(s == 0 and n > 1 for s, n in zip(steps, tensor.shape, strict=True))


def unexpanded(bias: Tensor) -> Tensor:
    """A learned bias stays whole."""
    return bias if bias.requires_grad else compact(bias)


def segment_ids(value: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(value, Tensor):
        match_sizes(q, k, 2)
        if q.shape[1] != k.shape[1]:
            raise ValueError(
                f"segment_ids must be a pair for queries and keys, as there are {q.shape[1]} "
                f"queries and {k.shape[1]} keys"
            )
        shared = _segment_ids("segment_ids", value, q)
        return shared, shared
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(
            f"segment_ids must be a tensor or a pair of tensors, not {type(value).__name__}"
        )
    of_q = _segment_ids("segment_ids[0]", value[0], q)
    of_k = _segment_ids("segment_ids[1]", value[1], k)
    return (of_q, of_k) if of_q.dtype is of_k.dtype else (of_q.long(), of_k.long())


def _segment_ids(name: str, value: Tensor, tokens: Tensor) -> Tensor:
    check_tensor(name, value, tokens)
    if value.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} must be an integer tensor, not {value.dtype}")
    match_sizes(value, tokens, 2)
    checks.check_shape(name, value.shape, tokens.shape[:2], "(batch, length)")
    if value.dtype is not torch.int64:
        stays_narrow = not value.is_cuda and dispatch.may_narrow_int64(value.device)
        value = value.int() if stays_narrow else value.long()
    return value.contiguous()


def check_is_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.is_nested:
        raise TypeError(f"{name} is nested; pass its values and offsets to flash_attn_varlen_func")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} has layout {value.layout}, but must be dense; call to_dense()")


def check_rows_unsharded(*caches: Tensor) -> None:
    """A slice of a DTensor's sharded dimension is a copy, so an append to it would be lost."""
    for cache in caches:
        if any(getattr(each, "dim", None) == 0 for each in getattr(cache, "placements", ())):
            raise ValueError(
                "a cache that is sharded by rows must have exactly one for each sequence, or it "
                "cannot be appended to in place"
            )


def check_float(name: str, value: Any, q: Tensor) -> None:
    check_tensor(name, value, q)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be a float tensor, not {value.dtype}")


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    if eligible and kind != "meta" and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
