"""The kernel of `merge_attention` and of rings: one pass over parts that lie anywhere in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flash_attn.backends.triton._launch import (
    AlignedData,
    AlignedInt,
    AlignedStride,
    Data,
    Int,
    Stride,
    launch,
)
from flash_attn.backends.triton._tiles import rows_are_aligned
from flash_attn.backends.triton._variant import Variant

# Their addresses and strides are the kernel's arguments, which may take 4 KB.
_MOST_STACKS = 32
_TILE_ELEMENTS = 2048
_WIDEST_TILE = 256


@dataclasses.dataclass(frozen=True)
class MergeVariant(Variant):
    """`dtype` lists those of all tensors."""

    stacks: int = 1
    deep: bool = False  # whether a stack may have more than one part
    aligned: bool = False


class Outs(NamedTuple):
    data: Data
    part_stride: Stride
    batch_stride: Stride
    position_stride: Stride
    head_stride: Stride
    channel_stride: Stride
    channels: Int


class AlignedOuts(NamedTuple):
    data: AlignedData
    part_stride: AlignedStride
    batch_stride: AlignedStride
    position_stride: AlignedStride
    head_stride: AlignedStride
    channels: AlignedInt


class Lses(NamedTuple):
    data: Data
    part_stride: Stride
    batch_stride: Stride
    head_stride: Stride
    position_stride: Stride


class Stack(NamedTuple):
    outs: Any  # Outs or AlignedOuts, as the variant says
    lses: Lses
    parts: Int


class Shape(NamedTuple):
    rows: Int  # of all sequences and heads
    positions: Int
    heads: Int


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    """Overwrites `out` and `lse`, which may be among the parts.

    Each of `outs` and `lses` is a stack of parts along a first dimension that the results lack.
    """
    if len(outs) > _MOST_STACKS:
        starts = range(0, len(outs), _MOST_STACKS)
        wide = lse.new_empty((len(starts), *out.shape)), lse.new_empty((len(starts), *lse.shape))
        for start, *results in zip(starts, *wide, strict=True):
            merge(outs[start : start + _MOST_STACKS], lses[start : start + _MOST_STACKS], *results)
        outs, lses = wide[:1], wide[1:]

    outs, lses = (out[None], *outs), (lse[None], *lses)
    aligned = out.shape[-1] % 8 == 0 and all(map(rows_are_aligned, outs))
    result, *stacks = (_stack(*pair, aligned) for pair in zip(outs, lses, strict=True))
    width = min(1 << (max(out.shape[-1], 8) - 1).bit_length(), _WIDEST_TILE)
    variant = MergeVariant(
        rows=_TILE_ELEMENTS // width,
        dtype=" ".join(str(x.dtype) for x in (*outs, *lses)),
        width=width,
        stacks=len(stacks),
        deep=any(stack.parts > 1 for stack in stacks),
        aligned=aligned,
    )
    shape = Shape(lse.numel(), out.shape[-3], out.shape[-2])
    programs = -(-shape.rows // variant.rows)
    launch(merge_kernel, variant, programs, out.device, tuple(stacks), result, shape)


def _stack(outs: Tensor, lses: Tensor, aligned: bool) -> Stack:
    strides, lse_strides = list(outs.stride()), list(lses.stride())
    if outs.dim() == 4:  # packed tokens are a batch of one
        strides.insert(1, 0)
        lse_strides.insert(1, 0)
    layout: Any = AlignedOuts if aligned else Outs
    values = layout(outs, *(strides[:-1] if aligned else strides), outs.shape[-1])
    return Stack(values, Lses(lses, *lse_strides), outs.shape[0])


@triton.jit
def _row_of(tensor: Outs | Lses, part: tl.tensor, place: tl.tuple) -> tl.tensor:
    batch, position, head = place
    start = tensor.data + part * tensor.part_stride + batch * tensor.batch_stride
    return start + position * tensor.position_stride + head * tensor.head_stride


@triton.jit
def _channels_of(
    outs: Outs, part: tl.tensor, place: tl.tuple, channel: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    offset = channel if variant.aligned else channel * outs.channel_stride
    return _row_of(outs, part, place) + offset


@triton.jit
def _load_lse(
    stack: Stack, part: tl.tensor, place: tl.tuple, exists: tl.tensor, wide: tl.constexpr
) -> tl.tensor:
    """-inf in an empty row, which FlashAttention-2 marks with +inf."""
    lse = tl.load(_row_of(stack.lses, part, place), mask=exists, other=float("-inf")).to(wide)
    return tl.where(lse == float("inf"), -lse, lse)


@triton.jit
def merge_kernel(stacks: tl.tuple, result: Stack, shape: Shape, variant: tl.constexpr) -> None:
    wide: tl.constexpr = result.lses.data.dtype.element_ty
    row = tl.program_id(0) * variant.rows + tl.arange(0, variant.rows)[:, None]
    exists = row < shape.rows
    token = row // shape.heads
    place = (token // shape.positions, token % shape.positions, row % shape.heads)

    top = tl.full([variant.rows, 1], float("-inf"), wide)
    for index in tl.static_range(variant.stacks):
        for part in range(stacks[index].parts if variant.deep else 1):
            top = tl.maximum(top, _load_lse(stacks[index], part, place, exists, wide))
    top = tl.where(top == float("-inf"), 0.0, top)

    denominator = tl.zeros([variant.rows, 1], wide)
    for first in range(0, tl.maximum(result.outs.channels, 1), variant.width):
        channel = tl.multiple_of(first, variant.width) + tl.arange(0, variant.width)[None, :]
        inside = exists & (channel < result.outs.channels)
        denominator = tl.zeros([variant.rows, 1], wide)
        total = tl.zeros([variant.rows, variant.width], wide)
        for index in tl.static_range(variant.stacks):
            for part in range(stacks[index].parts if variant.deep else 1):
                lse = _load_lse(stacks[index], part, place, exists, wide)
                pointers = _channels_of(stacks[index].outs, part, place, channel, variant)
                values = tl.load(pointers, mask=inside, other=0.0).to(wide)
                weight = tl.exp(lse - top)
                denominator += weight
                total += tl.where(lse == float("-inf"), 0.0, weight * values)
        total *= tl.where(denominator == 0, 0.0, 1.0 / denominator)
        pointers = _channels_of(result.outs, 0, place, channel, variant)
        tl.store(pointers, total.to(result.outs.data.dtype.element_ty), mask=inside)

    tl.debug_barrier()  # the result may be a part, whose LSE another warp has yet to read
    tl.store(_row_of(result.lses, 0, place), top + tl.log(denominator), mask=exists)
