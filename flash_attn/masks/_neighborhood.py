"""Neighborhood attention, with the strides and dilations of NATTEN (Hassani et al., 2025)."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem.mask import Mask
from flash_attn.masks import _arguments
from flash_attn.masks._cells import by_cell, classify, decide

_MOST_AXES = 3


class _Axis(NamedTuple):
    """Each token's coordinate, and the first and last that it sees, `dilation` apart."""

    coordinate: Tensor
    first: Tensor
    last: Tensor
    dilation: int

    def keeps(self, i: Tensor, j: Tensor) -> Tensor:
        key, first = self.coordinate[j], self.first[i]
        inside = (first <= key) & (key <= self.last[i])
        if self.dilation == 1:
            return inside
        return inside & (key % self.dilation == first % self.dilation)

    def cells(self) -> tuple[Tensor, Tensor]:
        """Those that may keep some pair, and those that are sure to keep every one."""
        key, first, last = (by_cell(x, 0).aminmax(dim=1) for x in self[:3])
        some = (first.min[:, None] <= key.max) & (key.min <= last.max[:, None])
        every = (first.max[:, None] <= key.min) & (key.max <= last.min[:, None])
        return some, every & (self.dilation == 1)


def neighborhood(
    shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
    device: torch.device | str | None = None,
) -> Mask:
    """Each token of a row-major grid sees a box around itself, which shifts inward at the borders.

    Args:
        shape: The grid's one to three sizes. Each option below is one value, or one for each axis.
        kernel_size: The box's size. An even one reaches further back than ahead.
        stride: So many tokens in a row share the box of their middle one. At most `kernel_size`.
        dilation: The box takes every so-manyth token.
        causal: The box ends at the token, and never shifts. With a stride it begins where that of
            the last token in the row does.
        device: Defaults to torch's default device.
    """
    rank = len(shape) if isinstance(shape, (tuple, list)) else 1
    if not 1 <= rank <= _MOST_AXES:
        raise ValueError(f"shape must have 1 to {_MOST_AXES} sizes, not {shape!r}")
    numbers = {"shape": shape, "kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    sizes, kernels, strides, dilations = (
        _arguments.per_axis(*named, rank, _arguments.positive) for named in numbers.items()
    )
    flags = _arguments.per_axis("causal", causal, rank, checks.flag)
    count = _arguments.size("the product of shape", prod(sizes))
    tokens = torch.arange(count, dtype=torch.int32, device=device)
    coordinates = [tokens // prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes)]
    axes = [
        _axis(coordinates[n], size, kernels[n], strides[n], dilations[n], flags[n])
        for n, size in enumerate(sizes)
    ]

    def rule(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return _all([axis.keeps(i, j) for axis in axes])

    some, every = map(_all, zip(*(axis.cells() for axis in axes), strict=True))
    return decide(classify(some, every)[None, None], rule, count, count)


def _axis(
    coordinate: Tensor, size: int, kernel_size: int, stride: int, dilation: int, causal: bool
) -> _Axis:
    if kernel_size * dilation > size:
        raise ValueError(
            f"kernel_size {kernel_size} times dilation {dilation} exceeds its axis of {size}"
        )
    if stride > kernel_size:
        raise ValueError(f"stride {stride} exceeds its kernel_size of {kernel_size}")
    # Tokens that lie `dilation` apart make an axis of their own.
    phase, place = coordinate % dilation, coordinate // dilation
    final = (size - 1 - phase) // dilation
    leader = torch.minimum(place - place % stride + (stride - 1 if causal else stride // 2), final)
    if causal:
        first, last = (leader - (kernel_size - 1)).clamp(min=0), place
    else:
        first = torch.minimum((leader - kernel_size // 2).clamp(min=0), final - (kernel_size - 1))
        last = first + (kernel_size - 1)
    return _Axis(coordinate, first * dilation + phase, last * dilation + phase, dilation)


def _all(flags: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.and_, flags)
