"""Reading and writing (batch, position, head, channel) tensors in place."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._launch import (
    AlignedData,
    AlignedInt,
    AlignedStride,
    ByteCount,
    ByteStride,
    Data,
    Int,
    Stride,
)
from flash_attn.backends.triton._tiles import rows_are_aligned

# Keeps the offsets within a tile of up to 256 rows to 32 bits, which halves their registers.
_POSITION_STRIDE_LIMIT = 1 << 23


class Heads(NamedTuple):
    """A tensor whose channels are read eight at a time. A packed one has a batch stride of 0."""

    data: AlignedData
    batch_stride: AlignedStride
    position_stride: AlignedStride
    head_stride: AlignedStride
    channels: AlignedInt


class UnalignedHeads(NamedTuple):
    """The same, read one channel at a time."""

    data: Data
    batch_stride: Stride
    position_stride: Stride
    head_stride: Stride
    channels: Int


class ByteHeads(NamedTuple):
    """The same, of FP8 codes that are read sixteen at a time."""

    data: AlignedData
    batch_stride: ByteStride
    position_stride: ByteStride
    head_stride: ByteStride
    channels: ByteCount


def in_sixteens(tensors: list[Heads]) -> list[ByteHeads] | None:
    """If all of these FP8 tensors allow it."""
    if all(type(x) is Heads and all(size % 16 == 0 for size in x[1:]) for x in tensors):
        return [ByteHeads(*x) for x in tensors]
    return None


def readable_cache(*caches: torch.Tensor) -> list[Heads] | list[UnalignedHeads]:
    """In place even if unaligned, since a cache may be far larger than what a call reads of it."""
    if all(map(_usable, caches)) or not all(map(_addressable, caches)):
        return [readable(x) for x in caches]
    return [UnalignedHeads(*_view(x)) for x in caches]


def readable(tensor: torch.Tensor) -> Heads:
    """`tensor` itself where its layout allows, else a copy padded with zeros."""
    if _usable(tensor):
        return _view(tensor)
    copy = tensor.new_zeros(_padded_shape(tensor))
    copy[..., : tensor.shape[-1]] = tensor
    return _view(copy)


def writable(tensor: torch.Tensor) -> Heads:
    """`tensor` itself where its layout allows, else a buffer for `write_back`."""
    return _view(tensor if _usable(tensor) else tensor.new_empty(_padded_shape(tensor)))


def write_back(heads: Heads, tensor: torch.Tensor) -> None:
    if heads.data is not tensor:
        tensor.copy_(heads.data[..., : tensor.shape[-1]])


def _addressable(tensor: torch.Tensor) -> bool:
    near = tensor.stride(-3) < _POSITION_STRIDE_LIMIT or tensor.shape[-3] == 1
    return near and tensor.stride(-1) == 1


def _usable(tensor: torch.Tensor) -> bool:
    return _addressable(tensor) and tensor.shape[-1] % 8 == 0 and rows_are_aligned(tensor)


def _padded_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape[:-1], -(-tensor.shape[-1] // 8) * 8)


def _view(tensor: torch.Tensor) -> Heads:
    strides = tensor.stride()
    batch_stride = strides[0] if len(strides) == 4 else 0
    return Heads(tensor, batch_stride, strides[-3], strides[-2], tensor.shape[-1])


@triton.jit
def offset_of(tensor: Heads, batch: tl.tensor, position: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (
        batch * tensor.batch_stride + position * tensor.position_stride + head * tensor.head_stride
    )


@triton.jit
def load_rows(
    tensor: Heads, offsets: tl.tensor, wanted: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    """One row per offset. Rows that are not wanted, and channels past the last, are zero."""
    return load_panel(tensor, offsets, wanted, variant.width)


@triton.jit
def load_panel(
    tensor: Heads, offsets: tl.tensor, wanted: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, width)[None, :]
    mask = wanted[:, None] & (channel < tensor.channels)
    return tl.load(tensor.data + offsets[:, None] + channel, mask=mask, other=0.0)


@triton.jit
def load_tile(
    tensor: Heads, offset: tl.tensor, wanted: tl.tensor, rows: tl.constexpr, variant: tl.constexpr
) -> tl.tensor:
    """The first `wanted` of `rows` consecutive positions, and zeros for the rest."""
    return load_panel_tile(tensor, offset, wanted, rows, variant.width)


@triton.jit
def load_panel_tile(
    tensor: Heads, offset: tl.tensor, wanted: tl.tensor, rows: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    row = tl.arange(0, rows)[:, None]
    channel = tl.arange(0, width)[None, :]
    within = row * tensor.position_stride.to(tl.int32) + channel
    mask = (row < wanted) & (channel < tensor.channels)
    return tl.load(tensor.data + offset + within, mask=mask, other=0.0)


@triton.jit
def store_rows(
    tensor: Heads, offsets: tl.tensor, rows: tl.tensor, wanted: tl.tensor, variant: tl.constexpr
) -> None:
    channel = tl.arange(0, variant.width)[None, :]
    mask = wanted[:, None] & (channel < tensor.channels)
    pointers = tensor.data + offsets[:, None] + channel
    tl.store(pointers, rows.to(tensor.data.dtype.element_ty), mask=mask)
