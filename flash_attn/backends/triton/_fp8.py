"""Reading e4m3, which travels as bytes so that every GPU can.

Codes are widened to fp16, which is exact and one instruction from Ada on. bfloat16 queries follow
them there, each row scaled by a power of two into fp16's range.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn._problem import FP8
from flash_attn.backends.triton._device import Gpu
from flash_attn.backends.triton._launch import Floats, Int, Stride
from flash_attn.backends.triton._products import largest_exponent, power_of_two
from flash_attn.backends.triton._schedule import Work


class Descale(NamedTuple):
    present: Int = 0
    data: Floats = None
    batch_stride: Stride = 0
    head_stride: Stride = 0


def make_descale(descale: torch.Tensor | None) -> Descale:
    return Descale() if descale is None else Descale(1, descale, *descale.stride())


def conversion(gpu: Gpu) -> str:
    """`Variant.fp8`."""
    has_instruction = gpu.target.backend == "cuda" and gpu.target.arch >= 89
    return "instruction" if has_instruction else "bits"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is FP8 else tensor


@triton.jit
def descale_of(descale: Descale, work: Work, key_head: tl.tensor) -> tl.tensor:
    value = 1.0
    if (descale.present != 0) & (work.query_length > 0):
        value = tl.load(
            descale.data + work.sequence * descale.batch_stride + key_head * descale.head_stride
        )
    return value


@triton.jit
def widen(codes: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Anything but FP8 passes through."""
    if variant.fp8 == "instruction":
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif variant.fp8 == "bits":
        # In fp16's fields a code's exponent is too small by the difference of their biases, 8.
        bits = codes.to(tl.int32)
        size = bits & 0x7F
        moved = tl.where(size == 0x7F, 0x7E00, size << 7) | (bits & 0x80) << 8
        values = (moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    else:
        values = codes
    return values


@triton.jit
def narrow(values: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """The nearest codes of fp32 values, which saturate."""
    if variant.fp8 == "instruction":
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # The last place of 2^14 is worth 2^-9, as that of a subnormal code is.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        codes = (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def as_query(rows: tl.tensor, variant: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The operand for FP8 keys, and the factor of each row's products."""
    units = tl.full([variant.rows], 1.0, tl.float32)
    if variant.fp8_products:
        operand = rows.to(tl.float8e4nv, bitcast=True)
    elif variant.fp8_queries:
        operand = widen(rows, variant)
    elif variant.dtype == "torch.bfloat16":
        places = tl.minimum(14 - largest_exponent(rows), 64)
        operand = (rows.to(tl.float32) * power_of_two(places)[:, None]).to(tl.float16)
        units = power_of_two(-places)
    else:
        operand = rows
    return operand, units


@triton.jit
def as_key(codes: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float8e4nv, bitcast=True) if variant.fp8_products else widen(codes, variant)
