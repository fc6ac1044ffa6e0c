"""The gradient of a bias, without atomics.

A program owns one tile of the result, and visits in a fixed order every score tile that the
bias was broadcast to.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._cells import is_visited, matrix_of
from flash_attn.backends.triton._gradients import (
    Backward,
    differentiate,
    head_of,
    load_side,
    statistics_start,
)
from flash_attn.backends.triton._launch import Floats, Int, launch
from flash_attn.backends.triton._mask import band_of
from flash_attn.backends.triton._schedule import Schedule, work_of
from flash_attn.backends.triton._scores import Scoring
from flash_attn.backends.triton._variant import Variant


class Extents(NamedTuple):
    batch: Int
    heads: Int
    queries: Int
    keys: Int


class BiasGradient(NamedTuple):
    """A contiguous result. In each dimension either `programs` or `visits` covers the tiles."""

    data: Floats
    shape: Extents
    programs: Extents
    visits: Extents


def fill_bias_gradient(
    dbias: torch.Tensor, call: Backward, scoring: Scoring, schedule: Schedule, variant: Variant
) -> None:
    batch, heads = schedule.batch, schedule.heads
    tiles = Extents(batch, heads, schedule.tiles, -(-schedule.key_rows // variant.step))
    if 0 in tiles:
        dbias.zero_()
        return
    # Summing everything in the kernel would leave a vector-shaped bias too few programs. A vector
    # per head is linear in memory, and torch's sum of those is deterministic too.
    result = dbias
    if dbias.shape[3] == 1:
        result = dbias.new_empty((batch, heads, schedule.query_rows, 1))
    elif dbias.shape[2] == 1:
        result = dbias.new_empty((batch, heads, 1, schedule.key_rows))
    shape = Extents(*result.shape)
    programs = Extents(*(1 if size == 1 else n for size, n in zip(shape, tiles, strict=True)))
    visits = Extents(*(n if size == 1 else 1 for size, n in zip(shape, tiles, strict=True)))
    count = programs.batch * programs.heads * programs.queries * programs.keys
    gradient = BiasGradient(result, shape, programs, visits)
    launch(dbias_kernel, variant, count, dbias.device, gradient, call, scoring, schedule)
    if result is not dbias:
        dbias.copy_(result.sum_to_size(dbias.shape))


@triton.jit
def _unravel(index: tl.tensor, extents: Extents) -> Extents:
    rows = index // extents.keys
    heads = rows // extents.queries
    return Extents(
        heads // extents.heads, heads % extents.heads, rows % extents.queries, index % extents.keys
    )


@triton.jit
def dbias_kernel(
    gradient: BiasGradient,
    call: Backward,
    scoring: Scoring,
    schedule: Schedule,
    variant: tl.constexpr,
) -> None:
    own = _unravel(tl.program_id(0), gradient.programs)
    visits = gradient.visits
    shifted = tl.load(call.statistics.any_shift) != 0
    total = tl.zeros([variant.rows, variant.step], tl.float32)
    for number in range(visits.batch * visits.heads * visits.queries * visits.keys):
        visit = _unravel(number, visits)
        work = work_of(schedule, own.batch + visit.batch, own.queries + visit.queries)
        head = own.heads + visit.heads
        start = (own.keys + visit.keys) * variant.step
        band = band_of(scoring.mask, work, False)
        begin = work.first + band.lower
        end = tl.minimum(work.first + variant.rows + band.upper, band.columns)
        total += work.fill
        visible = (start < end) & (start + variant.step > begin)
        if variant.cells != "":
            matrix = matrix_of(scoring.mask, work, head, variant)
            visible &= is_visited(
                scoring.mask.cells, matrix, work.first + tl.arange(0, variant.rows), start
            )
        if visible:
            query = work.first + tl.arange(0, variant.rows)
            used = query < work.query_length
            q, dout = load_side(call, work, work.first, head, False, variant.rows, variant)
            k, v = load_side(call, work, start, head // scoring.group, True, variant.step, variant)
            index = statistics_start(call.statistics, schedule, work, head) + query
            divisor = tl.load(call.statistics.divisor + index, mask=used, other=0.0)
            stats = (divisor, tl.load(call.statistics.delta + index, mask=used, other=0.0))
            state = head_of(head, shifted, call.statistics, scoring, schedule, work, variant)
            step = start, visible  # any cell may be partial
            dscores = differentiate(
                (q, dout), (k, v), stats, step, state, scoring, schedule, work, False, variant
            )[1]
            total += tl.where(used[:, None], dscores, 0.0)

    shape = gradient.shape
    row = own.queries * variant.rows + tl.arange(0, variant.rows)
    column = own.keys * variant.step + tl.arange(0, variant.step)
    offset = (own.batch * shape.heads + own.heads).to(tl.int64) * shape.queries * shape.keys
    result = gradient.data + offset
    if shape.keys == 1:
        tl.store(result + row, tl.sum(total, 1), mask=row < shape.queries)
    elif shape.queries == 1:
        tl.store(result + column, tl.sum(total, 0), mask=column < shape.keys)
    else:
        inside = (row < shape.queries)[:, None] & (column < shape.keys)[None, :]
        tl.store(result + row.to(tl.int64)[:, None] * shape.keys + column[None, :], total, inside)
