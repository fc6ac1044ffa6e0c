"""Checks tensor arguments and brings them into the form that `Problem` promises."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flash_attn._core import checks
from flash_attn._problem import FP8, compact, lse_dtype
from flash_attn._problem.mask import Mask
from flash_attn._torch import dispatch, private

FLOAT_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_STRIDED, _INT32 = torch.strided, torch.int32  # torch's own attributes are slow to look up
_INTEGER_DTYPES = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


def qkv(
    q: Tensor, k: Tensor, v: Tensor, autocast: bool = True, takes_fp8: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v after autocast, which then have one device and, but for FP8, one float dtype."""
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
        q, k, v = after_autocast(q), after_autocast(k), after_autocast(v)
    dtype, device = q.dtype, q.device
    if dtype not in FLOAT_DTYPES or k.dtype is not dtype or v.dtype is not dtype:
        _check_fp8_dtypes(dtype, k.dtype, v.dtype, takes_fp8)
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, not {device}, {k.device}, {v.device}")
    return q, k, v


def _check_fp8_dtypes(q: torch.dtype, k: torch.dtype, v: torch.dtype, takes_fp8: bool) -> None:
    if takes_fp8 and k is FP8 and v is FP8 and (q is FP8 or q in FLOAT_DTYPES):
        return
    fp8 = "; or else k and v, or all three, must be float8_e4m3fn" if takes_fp8 else ""
    if q not in FLOAT_DTYPES:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, not {q}{fp8}")
    raise TypeError(f"q, k and v must have one dtype, not {q}, {k} and {v}{fp8}")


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
    if type(value) is not Tensor or value.layout is not _STRIDED or value.device != q.device:
        check_tensor(name, value, q)
    if value.dtype is not _INT32:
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


def mask(value: Any, q: Tensor, k: Tensor) -> dict[str, Tensor | None]:
    """Its fields of `Problem`."""
    if not isinstance(value, Mask):
        raise checks.mask_type_error(value)
    checks.check_mask_shape(value.shape, q.shape, k.shape[1])
    if value.device != q.device:
        raise ValueError(
            f"mask is on {value.device}, but must be on q's device, {q.device}; call mask.to()"
        )
    return {
        "mask_cells": value.cells,
        "mask_bitmaps": value.bitmaps,
        "mask_intervals": value.intervals,
    }


def qv(value: Tensor, q: Tensor, value_dim: int) -> Tensor:
    check_tensor("qv", value, q)
    if value.dtype is not q.dtype:
        value = after_autocast(value)
        if value.dtype is not q.dtype:
            raise TypeError(f"qv is {value.dtype}, but must have q's dtype, {q.dtype}")
    match_sizes(value, q, q.dim() - 2)
    checks.check_shape("qv", value.shape, (*q.shape[:-1], value_dim), "of q with v's head size")
    return value


def descales(
    given: tuple[Tensor | None, ...], q: Tensor, k: Tensor, batch: int
) -> dict[str, Tensor]:
    """The fields of `Problem` for those of q, k and v."""
    fields = {}
    for letter, value, dtype in zip("qkv", given, (q.dtype, k.dtype, k.dtype), strict=True):
        if value is None:
            continue
        name = f"{letter}_descale"
        check_tensor(name, value, q)
        if dtype is not FP8:
            raise ValueError(f"{name} is only for float8_e4m3fn, but {letter} is {dtype}")
        if value.dtype is not torch.float32:
            raise TypeError(f"{name} must be float32, not {value.dtype}")
        checks.check_descale_shape(name, value.shape, batch, k.shape[-2])
        fields[name] = value.expand(batch, k.shape[-2])
    return fields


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


def after_autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    eligible = tensor.dtype in FLOAT_DTYPES and tensor.dtype is not torch.float64
    if eligible and kind != "meta" and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
