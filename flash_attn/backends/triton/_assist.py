"""What the contract asks of a backward and PyTorch's kernels lack: delta, and a coarse LSE.

Only the device knows whether an LSE is coarse. So our own backward is queued behind theirs, and
its programs leave at once unless one is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash_attn.backends.triton._backward import (
    KeySide,
    QuerySide,
    dkdv_kernel,
    dq_kernel,
    run_backward,
)
from flash_attn.backends.triton._coarse_lse import is_coarse
from flash_attn.backends.triton._gradients import Backward
from flash_attn.backends.triton._launch import AlignedData, AlignedInt, Floats, Int, Stride, launch
from flash_attn.backends.triton._schedule import Schedule
from flash_attn.backends.triton._scores import Scoring
from flash_attn.backends.triton._variant import Variant

if TYPE_CHECKING:
    from flash_attn._problem import Gradients, Problem

_TILE_ELEMENTS = 2048


class Products(NamedTuple):
    dout: AlignedData
    out: AlignedData
    delta: Floats
    rows: Stride  # of all sequences and heads
    positions: Int
    heads: Int
    channels: AlignedInt


class Search(NamedTuple):
    lse: Floats
    rows: Stride
    found: Floats


def fill_delta(dout: Tensor, out: Tensor, delta: Tensor) -> None:
    """All are contiguous, and the heads lie on 16 bytes."""
    width = triton.next_power_of_2(out.shape[3])
    variant = Variant(rows=_TILE_ELEMENTS // width, dtype=str(out.dtype), width=width)
    products = Products(dout, out, delta, delta.numel(), *out.shape[1:])
    launch(delta_kernel, variant, -(-delta.numel() // variant.rows), out.device, products)


def redo_if_coarse(inputs: tuple[Tensor, ...], problem: Problem, gradients: Gradients) -> None:
    """`inputs` are dout, q, k, v, out and the LSE. The kernels can write `gradients` in place."""
    dout, q, k, v, out, lse = inputs

    def run(kernel: Any, variant: Variant, programs: int, device: torch.device, *rest: Any) -> None:
        if kernel is dq_kernel:
            search = Search(lse, lse.numel(), rest[0].statistics.any_shift)
            blocks = -(-search.rows // _TILE_ELEMENTS)
            launch(search_kernel, Variant(rows=_TILE_ELEMENTS), blocks, device, search)
        redo = redo_dq_kernel if kernel is dq_kernel else redo_dkdv_kernel
        launch(redo, variant, programs, device, *rest)

    run_backward(dout, None, q, k, v, out, lse, problem, torch.empty_like(lse), gradients, run)


@triton.jit
def delta_kernel(products: Products, variant: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * variant.rows + tl.arange(0, variant.rows)
    channel = tl.arange(0, variant.width)[None, :]
    exists = row < products.rows
    offset = row[:, None] * products.channels + channel
    inside = exists[:, None] & (channel < products.channels)
    dout = tl.load(products.dout + offset, mask=inside, other=0.0).to(tl.float32)
    out = tl.load(products.out + offset, mask=inside, other=0.0).to(tl.float32)
    token = row // products.heads
    head = token // products.positions * products.heads + row % products.heads
    index = head * products.positions + token % products.positions
    tl.store(products.delta + index, tl.sum(dout * out, 1), mask=exists)


@triton.jit
def search_kernel(search: Search, variant: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * variant.rows + tl.arange(0, variant.rows)
    lse = tl.load(search.lse + row, mask=row < search.rows, other=0.0)
    if tl.max(is_coarse(lse).to(tl.int32)) != 0:
        tl.store(search.found, 1.0)


@triton.jit
def redo_dq_kernel(
    call: Backward, side: QuerySide, scoring: Scoring, schedule: Schedule, variant: tl.constexpr
) -> None:
    if tl.load(call.statistics.any_shift) == 0:
        return
    dq_kernel(call, side, scoring, schedule, variant)


@triton.jit
def redo_dkdv_kernel(
    call: Backward, side: KeySide, scoring: Scoring, schedule: Schedule, variant: tl.constexpr
) -> None:
    if tl.load(call.statistics.any_shift) == 0:
        return
    dkdv_kernel(call, side, scoring, schedule, variant)
