"""The two passes that turn a dense (B, S, H, D) tensor into e4m3: a survey, and the rounding.

A program takes one panel of channels, for a run of one head's tokens.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash_attn._problem import FP8, hadamard
from flash_attn.backends.triton._device import describe
from flash_attn.backends.triton._fp8 import conversion, narrow
from flash_attn.backends.triton._heads import Heads, offset_of, readable, writable, write_back
from flash_attn.backends.triton._launch import Float, Floats, Int, launch
from flash_attn.backends.triton._variant import Variant

_RUN = tl.constexpr(512)


class Grid(NamedTuple):
    tokens: Int
    heads: Int
    runs: Int
    panels: Int


class Survey(NamedTuple):
    sums: Floats
    squares: Floats


class Rounding(NamedTuple):
    out: Heads
    descales: Floats  # contiguous (B, H)
    means: Floats  # contiguous (B, H, whole panels)
    has_means: Int
    block: Int
    gain: Float


def survey(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sum over tokens, (B, H, D), and the largest norm of a token's panel, (B, H)."""
    grid, variant, programs = _plan(x)
    shape = len(x), grid.runs, grid.heads, grid.panels
    sums = x.new_empty((*shape, hadamard.PANEL), dtype=torch.float32)
    squares = sums.new_empty(shape)
    launch(survey_kernel, variant, programs, x.device, readable(x), grid, Survey(sums, squares))
    return sums.sum(1).flatten(2)[..., : x.shape[3]], squares.amax((1, 3)).sqrt_()


def rounded(x: Tensor, means: Tensor | None, descales: Tensor, rotates: bool) -> Tensor:
    """(x - means) / descales, rotated if asked. It must fit e4m3."""
    grid, variant, programs = _plan(x)
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    if means is not None:
        means = torch.nn.functional.pad(means, (0, -x.shape[3] % hadamard.PANEL)).contiguous()
    block, out = hadamard.block_size(x.shape[3]) if rotates else 0, writable(codes)
    scaling = descales.contiguous(), means, int(means is not None), block, max(block, 1) ** -0.5
    launch(round_kernel, variant, programs, x.device, readable(x), grid, Rounding(out, *scaling))
    write_back(out, codes)
    return codes.view(FP8)


def _plan(x: Tensor) -> tuple[Grid, Variant, int]:
    batch, tokens, heads, channels = x.shape
    grid = Grid(tokens, heads, -(-tokens // _RUN.value), -(-channels // hadamard.PANEL))
    fp8 = conversion(describe(x.device))
    variant = Variant(rows=64, stages=3, dtype=str(x.dtype), width=hadamard.PANEL, fp8=fp8)
    return grid, variant, batch * grid.runs * heads * grid.panels


@triton.jit
def _place(grid: Grid) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's sequence, first token, head and panel."""
    program = tl.program_id(0)
    run = program // (grid.panels * grid.heads)
    head = program // grid.panels % grid.heads
    return run // grid.runs, run % grid.runs * _RUN, head, program % grid.panels


@triton.jit
def _tile(
    x: Heads, grid: Grid, start: tl.tensor, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the program's panel of the tokens from `start` on, and which of them exist."""
    sequence, _, head, panel = _place(grid)
    token = start + tl.arange(0, variant.rows)[:, None]
    channel = panel * variant.width + tl.arange(0, variant.width)[None, :]
    pointers = x.data + offset_of(x, sequence, token, head) + channel
    return pointers, (token < grid.tokens) & (channel < x.channels)


@triton.jit
def survey_kernel(x: Heads, grid: Grid, found: Survey, variant: tl.constexpr) -> None:
    first = _place(grid)[1]
    sums = tl.zeros([variant.rows, variant.width], tl.float32)
    squares = tl.zeros([variant.rows], tl.float32)
    for start in range(first, tl.minimum(first + _RUN, grid.tokens), variant.rows):
        pointers, exists = _tile(x, grid, start, variant)
        tile = tl.load(pointers, mask=exists, other=0.0).to(tl.float32)
        sums += tile
        squares = tl.maximum(squares, tl.sum(tile * tile, 1))
    program = tl.program_id(0).to(tl.int64)
    tl.store(found.sums + program * variant.width + tl.arange(0, variant.width), tl.sum(sums, 0))
    tl.store(found.squares + program, tl.max(squares))


@triton.jit
def _rotation(block: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """`hadamard.signs` along the diagonal, or the identity if `block` is 0."""
    row, column = tl.arange(0, variant.width)[:, None], tl.arange(0, variant.width)[None, :]
    low = tl.maximum(block, 1) - 1
    within = row & low
    bits = (within & column) ^ (within & (within >> 3))
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return tl.where((row | low) == (column | low), 1 - 2 * (bits & 1), 0).to(tl.float32)


@triton.jit
def round_kernel(x: Heads, grid: Grid, rounding: Rounding, variant: tl.constexpr) -> None:
    sequence, first, head, panel = _place(grid)
    index = sequence.to(tl.int64) * grid.heads + head
    factor = rounding.gain / tl.load(rounding.descales + index)
    rotation = _rotation(rounding.block, variant)
    shift = tl.zeros([variant.width], tl.float32)
    if rounding.has_means != 0:
        channel = (index * grid.panels + panel) * variant.width + tl.arange(0, variant.width)
        shift = tl.sum(tl.load(rounding.means + channel)[:, None] * rotation, 0)
    operand = rotation.to(x.data.dtype.element_ty)
    for start in range(first, tl.minimum(first + _RUN, grid.tokens), variant.rows):
        pointers, exists = _tile(x, grid, start, variant)
        tile = tl.dot(tl.load(pointers, mask=exists, other=0.0), operand)
        codes = narrow((tile - shift[None, :]) * factor, variant)
        pointers, exists = _tile(rounding.out, grid, start, variant)
        tl.store(pointers, codes, mask=exists)
