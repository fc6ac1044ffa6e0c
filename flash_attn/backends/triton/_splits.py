"""Cutting a sequence's keys into pieces for several programs, and joining their results."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn._core.checks import MAX_ROWS
from flash_attn.backends.triton._heads import Heads, offset_of
from flash_attn.backends.triton._launch import (
    AlignedFloats,
    AlignedInt,
    Floats,
    Int,
    Stride,
    launch,
)
from flash_attn.backends.triton._schedule import (
    Schedule,
    Work,
    count_programs,
    locate,
    statistic_index,
)
from flash_attn.backends.triton._variant import Variant

if TYPE_CHECKING:
    from flash_attn._problem import Problem

# With `num_splits`, a sequence's queries times its pieces stay within this, or it is not cut.
_MOST_PARTIAL_ROWS = 256


class Splits(NamedTuple):
    """The pieces' results. For each head, a sequence has `budget` rows at most: (query, piece).

    A row's maximum and sum are kept apart, since a large LSE could not hold the sum.
    """

    number: Int  # of programs for each tile
    budget: Int
    channels: AlignedInt
    out: AlignedFloats = None
    statistics: Floats = None
    head_stride: Stride = 0
    # Sequences are placed by their number or by their first query, whichever takes less memory.
    sequence_stride: Int = 0
    start_stride: Int = 0


class Joined(NamedTuple):
    out: Heads
    lse: Floats
    heads_per_tile: Int
    rows_per_tile: Int


def fixed_pieces(num_splits: int, queries: int) -> int:
    """What `pieces_of` finds on the device."""
    return max(1, min(num_splits, _MOST_PARTIAL_ROWS // queries))


def make_splits(count: int, problem: Problem, lse: torch.Tensor, out: Heads) -> Splits:
    """Room for up to `count` pieces of each sequence."""
    budget = _MOST_PARTIAL_ROWS if problem.num_splits else MAX_ROWS
    if count == 1:
        return Splits(count, budget, out.channels)
    heads, queries = lse.shape[-2:]
    starts = problem.cu_seqlens_q
    each = min(budget, queries * count)
    rows, strides = each * (len(lse) if starts is None else len(starts) - 1), (each, 0)
    if starts is not None and queries * count < rows:
        rows, strides = queries * count, (0, count)
    buffers = lse.new_empty((heads, rows, out.channels)), lse.new_empty((heads, rows, 2))
    return Splits(count, budget, out.channels, *buffers, rows, *strides)


def join(
    splits: Splits, out: Heads, lse: torch.Tensor, schedule: Schedule, forward: Variant
) -> None:
    """A program takes one row of one of the forward's tiles."""
    variant = Variant(rows=1, dtype=str(out.data.dtype), width=forward.width)
    together = lse.shape[-2] // schedule.heads
    joined = Joined(out, lse, together, together * min(schedule.span, schedule.query_rows))
    programs = count_programs(schedule) * joined.rows_per_tile
    launch(join_kernel, variant, programs, lse.device, splits, joined, schedule)


@triton.jit
def pieces_of(splits: Splits, work: Work) -> tl.tensor:
    """With `num_splits` it depends on the sequence's own queries alone."""
    affordable = splits.budget // tl.maximum(work.query_length, 1)
    return tl.where(work.query_length > 0, tl.maximum(tl.minimum(splits.number, affordable), 1), 1)


@triton.jit
def _first_piece(splits: Splits, work: Work, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    start = work.sequence.to(tl.int64) * splits.sequence_stride
    start += work.query_start.to(tl.int64) * splits.start_stride
    return start + head * splits.head_stride + query * pieces_of(splits, work)


@triton.jit
def store_piece(
    splits: Splits,
    work: Work,
    piece: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    results: tl.tuple,
    wanted: tl.tensor,
    variant: tl.constexpr,
) -> None:
    out, row_max, row_sum = results
    index = _first_piece(splits, work, head, query) + piece
    channel = tl.arange(0, variant.width)[None, :]
    mask = wanted[:, None] & (channel < splits.channels)
    tl.store(splits.out + index[:, None] * splits.channels + channel, out, mask=mask)
    tl.store(splits.statistics + 2 * index, row_max, mask=wanted)
    tl.store(splits.statistics + 2 * index + 1, row_sum, mask=wanted)


@triton.jit
def join_kernel(splits: Splits, joined: Joined, schedule: Schedule, variant: tl.constexpr) -> None:
    row = tl.program_id(0) % joined.rows_per_tile
    work, head_block = locate(schedule, tl.program_id(0) // joined.rows_per_tile, False)
    head = head_block * joined.heads_per_tile + row % joined.heads_per_tile
    query = work.first + row // joined.heads_per_tile
    pieces = pieces_of(splits, work)
    if (pieces == 1) | (query >= work.owned):
        return

    pieces = tl.where(query < work.query_length, pieces, 0)
    first = _first_piece(splits, work, head, query)
    lane = tl.arange(0, variant.step)
    channel = tl.arange(0, variant.width)

    tops = tl.full([variant.step], float("-inf"), tl.float32)
    for start in range(0, pieces, variant.step):
        maxima = splits.statistics + 2 * (first + start + lane)
        tops = tl.maximum(tops, tl.load(maxima, mask=start + lane < pieces, other=float("-inf")))
    top = tl.max(tops)
    top = tl.where(top == float("-inf"), 0.0, top)

    weight_sums = tl.zeros([variant.step], tl.float32)
    totals = tl.zeros([variant.step, variant.width], tl.float32)
    for start in range(0, pieces, variant.step):
        index, exists = first + start + lane, start + lane < pieces
        row_max = tl.load(splits.statistics + 2 * index, mask=exists, other=float("-inf"))
        row_sum = tl.load(splits.statistics + 2 * index + 1, mask=exists, other=0.0)
        pointers = splits.out + index[:, None] * splits.channels + channel[None, :]
        mask = exists[:, None] & (channel < splits.channels)[None, :]
        weight = tl.exp(row_max - top) * row_sum
        weight_sums += weight
        totals += weight[:, None] * tl.load(pointers, mask=mask, other=0.0)

    denominator = tl.sum(weight_sums)
    out = tl.sum(totals, 0) * tl.where(denominator == 0, 0.0, 1.0 / denominator)
    offset = offset_of(joined.out, work.sequence, work.query_start + query, head)
    out = out.to(joined.out.data.dtype.element_ty)
    tl.store(joined.out.data + offset + channel, out, mask=channel < splits.channels)
    tl.store(joined.lse + statistic_index(schedule, work, head, query), top + tl.log(denominator))
