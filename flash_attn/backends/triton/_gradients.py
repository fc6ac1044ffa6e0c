"""What the three backward kernels share: their tensors, and the gradient of one score tile."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._cells import hide_cells, matrix_of
from flash_attn.backends.triton._dropout import keeps, streams_of
from flash_attn.backends.triton._heads import Heads, load_tile, offset_of
from flash_attn.backends.triton._launch import AlignedFloats, AlignedInt, AlignedStride, Floats
from flash_attn.backends.triton._mask import hide
from flash_attn.backends.triton._plan import first_item
from flash_attn.backends.triton._products import dot_rows
from flash_attn.backends.triton._schedule import Schedule, Work
from flash_attn.backends.triton._scores import LOG2_E, Scoring, slope_of, transform


class Statistics(NamedTuple):
    """Three numbers per query, which the dq kernel leaves for the others.

    They are stored in that kernel's whole tiles, so that reading them needs no mask. `divisor` is
    the LSE less `shift`, but +inf for a row that has no keys or does not exist. `shift` is 0 unless
    the LSE is coarse, and is read only if the call has such a row.
    """

    divisor: AlignedFloats
    delta: AlignedFloats
    shift: AlignedFloats
    any_shift: Floats
    batch_stride: AlignedStride
    head_stride: AlignedStride
    span: AlignedInt


class Backward(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    dout: Heads
    statistics: Statistics


class Head(NamedTuple):
    number: tl.tensor
    slope: tl.tensor
    streams: tl.tuple
    shifts: tl.tensor  # points to that of the sequence's first query
    shifted: tl.tensor
    matrix: tl.tensor


def make_statistics(schedule: Schedule, device: torch.device) -> Statistics:
    head_stride = schedule.tiles * schedule.span
    shape = (schedule.batch, schedule.heads, head_stride)
    divisor, delta = (torch.empty(shape, dtype=torch.float32, device=device) for _ in range(2))
    zeros = divisor.new_zeros(divisor.numel() + 1)
    batch_stride = 0 if schedule.packed else schedule.heads * head_stride
    return Statistics(divisor, delta, zeros, zeros[-1:], batch_stride, head_stride, schedule.span)


@triton.jit
def statistics_start(
    statistics: Statistics, schedule: Schedule, work: Work, head: tl.tensor
) -> tl.tensor:
    """Where a sequence's statistics for one head begin."""
    tile = schedule.packed * first_item(work.query_start, work.sequence, statistics.span)
    start = work.sequence * statistics.batch_stride + head * statistics.head_stride
    return start + tile.to(tl.int64) * statistics.span


@triton.jit
def head_of(
    number: tl.tensor,
    shifted: tl.tensor,
    statistics: Statistics,
    scoring: Scoring,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> Head:
    slope = slope_of(scoring.alibi, work, number, variant)
    streams = streams_of(scoring.dropout, work.sequence, number, variant)
    shifts = statistics.shift + statistics_start(statistics, schedule, work, number)
    return Head(
        number, slope, streams, shifts, shifted, matrix_of(scoring.mask, work, number, variant)
    )


@triton.jit
def load_side(
    call: Backward,
    work: Work,
    first: tl.tensor,
    head: tl.tensor,
    of_keys: tl.constexpr,
    rows: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rows of K and V, or else of Q and the output's gradient."""
    if of_keys:
        tensors, position, wanted = (call.k, call.v), work.key_start, work.key_length
    else:
        tensors, position, wanted = (call.q, call.dout), work.query_start, work.query_length
    scored = offset_of(tensors[0], work.sequence, position + first, head)
    weighted = offset_of(tensors[1], work.sequence, position + first, head)
    return (
        load_tile(tensors[0], scored, wanted - first, rows, variant),
        load_tile(tensors[1], weighted, wanted - first, rows, variant),
    )


@triton.jit
def _positions(
    start: tl.tensor, work: Work, by_keys: tl.constexpr, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, and its queries and keys in the form that broadcasts to it."""
    # The rounding changes nothing, but shows the compiler that a bias can be read in vectors.
    row = work.first // variant.rows * variant.rows + tl.arange(0, variant.rows)
    column = tl.multiple_of(start, variant.step) + tl.arange(0, variant.step)
    if by_keys:
        query, key = column[None, :], row[:, None]
    else:
        query, key = row[:, None], column[None, :]
    return row, query, key


@triton.jit
def scores_of(
    products: tl.tensor,
    step: tl.tuple,
    head: Head,
    scoring: Scoring,
    schedule: Schedule,
    work: Work,
    by_keys: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The masked scores of a step from `step_at`, and the softcap's derivative."""
    start, partial = step
    row, query, key = _positions(start, work, by_keys, variant)
    scores, derivative = transform(
        products, query, key, head.number, head.slope, scoring, work, variant
    )
    if variant.cells != "" and partial:
        scores = hide_cells(
            scores, row, start, head.matrix, scoring.mask.cells, schedule, by_keys, variant
        )
    return hide(scores, row, start, scoring.mask, schedule, work, by_keys, variant), derivative


@triton.jit
def differentiate(
    rows: tl.tuple,
    columns: tl.tuple,
    statistics: tl.tuple,
    step: tl.tuple,
    head: Head,
    scoring: Scoring,
    schedule: Schedule,
    work: Work,
    by_keys: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights that survive dropout, and the gradients after and before the softcap.

    `rows` and `columns` come from `load_side`. The columns are those of `step`, and are queries if
    `by_keys`. Rows that do not exist may come out as anything.
    """
    products = dot_rows(rows[0], columns[0], variant)
    dweights = dot_rows(rows[1], columns[1], variant)
    divisor, delta = statistics
    if by_keys:
        divisor, delta = divisor[None, :], delta[None, :]
    else:
        divisor, delta = divisor[:, None], delta[:, None]

    _, query, key = _positions(step[0], work, by_keys, variant)
    scores, derivative = scores_of(products, step, head, scoring, schedule, work, by_keys, variant)
    if head.shifted:
        scores -= tl.load(head.shifts + query, mask=query < work.query_length, other=0.0)
    weights = tl.exp2((scores - divisor) * LOG2_E)
    survivors = weights
    if variant.dropout:
        kept = keeps(scoring.dropout, head.streams, query, key)
        survivors = tl.where(kept, weights, 0.0)
        dweights = tl.where(kept, dweights * scoring.dropout.keep_scale, 0.0)
    dscores = weights * (dweights - delta)
    return survivors, dscores, dscores * derivative if variant.general else dscores
