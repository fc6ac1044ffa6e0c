"""Which tile of which sequence and head a program works on."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._launch import Int, Int32s, Stride
from flash_attn.backends.triton._plan import (
    ITEM_FIELDS,
    UNDIVIDED,
    Division,
    key_capacity,
    plan_items,
)

if TYPE_CHECKING:
    from flash_attn._problem import Problem

# Heads that run side by side: enough to start all the long tiles of a causal mask early, and few
# enough for their keys to share the L2 cache.
_SECTION_HEADS = 8


class Schedule(NamedTuple):
    items: Int32s
    planned: Int
    packed: Int  # whether the tiles of all sequences form one list
    batch: Int  # 1 if packed
    heads: Int
    section: Int
    tiles: Int
    span: Int  # positions per tile
    rows: Int  # of the tiled side
    query_rows: Int
    key_rows: Int
    statistic_batch_stride: Stride
    statistic_head_stride: Stride


class Work(NamedTuple):
    """A tile that starts at position `first` of a sequence, which owns `owned` rows of its side.

    Owned rows past the used length are set to `fill`: zero, or NaN after a bad index.
    """

    sequence: tl.tensor
    first: tl.tensor
    owned: tl.tensor
    query_start: tl.tensor
    query_length: tl.tensor
    key_start: tl.tensor
    key_length: tl.tensor
    key_batch: tl.tensor
    fill: tl.tensor


def make_schedule(
    q: torch.Tensor,
    k: torch.Tensor,
    problem: Problem,
    heads: int,
    span: int,
    by_keys: bool = False,
    division: Division = UNDIVIDED,
) -> Schedule:
    """Tiles of `span` queries, or keys, for each of `heads` heads."""
    items = plan_items(q, k, problem, span, by_keys, division)
    query_rows, key_rows = q.shape[-3], key_capacity(k, problem)
    rows = key_rows if by_keys else query_rows
    packed, batch, tiles = False, q.shape[0], -(-rows // span)
    if items is not None and division.takes_short:
        batch, tiles = len(items), 1
    elif items is not None and problem.cu_seqlens_q is not None:
        packed, batch, tiles = True, 1, len(items)
    return Schedule(
        items=items,
        planned=int(items is not None),
        packed=int(packed),
        batch=batch,
        heads=heads,
        section=math.gcd(heads, _SECTION_HEADS),
        tiles=tiles,
        span=span,
        rows=rows,
        query_rows=query_rows,
        key_rows=key_rows,
        statistic_batch_stride=0 if q.dim() == 3 else q.shape[-2] * query_rows,
        statistic_head_stride=query_rows,
    )


def count_programs(schedule: Schedule) -> int:
    return int(schedule.batch * schedule.heads * schedule.tiles)


@triton.jit
def work_of(schedule: Schedule, batch: tl.tensor, tile: tl.tensor) -> Work:
    sequence = batch
    first = tile * schedule.span
    owned = schedule.rows
    query_start = 0
    query_length = schedule.query_rows
    key_start = 0
    key_length = schedule.key_rows
    key_batch = batch
    fill = 0.0
    if schedule.planned != 0:
        packed = schedule.packed != 0
        item = schedule.items + tl.where(packed, tile, batch).to(tl.int64) * ITEM_FIELDS
        sequence = tl.load(item)
        first = tl.where(packed, tl.load(item + 1), first)
        owned = tl.load(item + 2)
        query_start = tl.load(item + 3)
        query_length = tl.load(item + 4)
        key_start = tl.load(item + 5)
        key_length = tl.load(item + 6)
        key_batch = tl.load(item + 7)
        fill = tl.where(tl.load(item + 8) != 0, float("nan"), 0.0)
    return Work(
        sequence, first, owned, query_start, query_length, key_start, key_length, key_batch, fill
    )


@triton.jit
def locate(
    schedule: Schedule, program: tl.tensor, last_first: tl.constexpr
) -> tuple[Work, tl.tensor]:
    """A program's work and head."""
    tile = program // schedule.section % schedule.tiles
    if last_first:
        tile = schedule.tiles - 1 - tile
    section = program // (schedule.section * schedule.tiles)
    batch_head = section * schedule.section + program % schedule.section
    return work_of(schedule, batch_head // schedule.heads, tile), batch_head % schedule.heads


@triton.jit
def statistic_index(schedule: Schedule, work: Work, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    """The place of a query in the LSE and its like."""
    start = work.sequence * schedule.statistic_batch_stride + work.query_start
    return start + head * schedule.statistic_head_stride + query
