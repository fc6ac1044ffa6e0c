"""The kernel that turns unchecked indices on the device into work items that are safe to use.

A dense call gets one item per sequence, and a packed call one per tile. The host cannot see the
packed lengths, so sequence s is given the items from `start // span + s + 1` on: never too few,
at most one too many, and found by bisection. Sequences -1 and `batch` stand for the rows before
the first start and after the last, so that the items cover the tensor exactly once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._launch import Int, Int32s, launch
from flash_attn.backends.triton._variant import Variant

if TYPE_CHECKING:
    from flash_attn._problem import Problem

# The fields of `_schedule.Work` that an item stores.
ITEM_FIELDS = tl.constexpr(9)
_VARIANT = Variant(rows=256, step=1024)


class Side(NamedTuple):
    """The queries or the keys."""

    rows: Int
    starts: Int32s
    packed: Int
    used: Int32s
    has_used: Int


class Cache(NamedTuple):
    batch: Int
    batch_index: Int32s
    has_batch_index: Int
    leftpad: Int32s
    has_leftpad: Int


class Division(NamedTuple):
    """A batch may leave its short sequences, of 1 to `short` queries, to a launch of their own.

    That one has an item for each sequence, and the other keeps every unused row.
    """

    short: Int = 0
    takes_short: Int = 0


UNDIVIDED = Division()


class Plan(NamedTuple):
    items: Int32s
    total: Int
    batch: Int
    span: Int
    bisections: Int
    division: Division


def key_capacity(k: torch.Tensor, problem: Problem) -> int:
    """The most keys that a sequence can have."""
    if problem.indices is not None:
        return problem.indices.shape[-1]
    return k.shape[-3] * (1 if problem.block_table is None else problem.block_table.shape[1])


def plan_items(
    q: torch.Tensor,
    k: torch.Tensor,
    problem: Problem,
    span: int,
    by_keys: bool,
    division: Division = UNDIVIDED,
) -> torch.Tensor | None:
    """The items for tiles of `span` queries or keys, or None if the call has no indices."""
    starts, batch_index, leftpad = problem.cu_seqlens_q, problem.cache_batch_idx, problem.leftpad_k
    indices = (starts, problem.seqused_q, problem.seqused_k, batch_index, leftpad)
    if all(index is None for index in indices):
        return None
    queries = _side(q.shape[-3], starts, problem.seqused_q)
    keys = _side(key_capacity(k, problem), problem.cu_seqlens_k, problem.seqused_k)
    tiled = keys if by_keys else queries
    batch = q.shape[0] if starts is None else starts.numel() - 1
    count = batch if starts is None or division.takes_short else tiled.rows // span + batch + 2
    items = torch.empty((count, ITEM_FIELDS.value), dtype=torch.int32, device=q.device)
    plan = Plan(items, count, batch, span, (batch + 2).bit_length(), division)
    cache = Cache(
        k.shape[0], batch_index, int(batch_index is not None), leftpad, int(leftpad is not None)
    )
    programs = -(-count // _VARIANT.rows)
    launch(plan_kernel, _VARIANT, programs, q.device, plan, tiled, queries, keys, cache)
    return items


def _side(rows: int, starts: torch.Tensor | None, used: torch.Tensor | None) -> Side:
    return Side(rows, starts, int(starts is not None), used, int(used is not None))


@triton.jit
def first_item(start: tl.tensor, sequence: tl.tensor, span: tl.tensor) -> tl.tensor:
    return start // span + sequence + 1


@triton.jit
def _count_bad_starts(side: Side, batch: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    bad = tl.zeros([variant.step], tl.int32)
    if side.packed != 0:
        for first in range(0, batch + 1, variant.step):
            index = first + tl.arange(0, variant.step)
            start = tl.load(side.starts + index, mask=index <= batch, other=0)
            end = tl.load(side.starts + index + 1, mask=index < batch, other=side.rows)
            bad |= ((start < 0) | (end < start)).to(tl.int32)
    return tl.sum(bad)


@triton.jit
def _start_of(side: Side, sequence: tl.tensor, batch: tl.tensor, broken: tl.tensor) -> tl.tensor:
    """With broken starts, sequence -1 owns every row."""
    stored = (sequence >= 0) & (sequence <= batch) & ~broken
    start = tl.load(side.starts + sequence, mask=stored, other=side.rows)
    return tl.where(sequence < 0, 0, start)


@triton.jit
def _extent(
    side: Side, sequence: tl.tensor, real: tl.tensor, batch: tl.tensor, broken: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first row, the rows it owns, and the rows it claims to use."""
    start = sequence * 0
    owned = start + side.rows
    if side.packed != 0:
        start = _start_of(side, sequence, batch, broken)
        owned = _start_of(side, sequence + 1, batch, broken) - start
    used = owned
    if side.has_used != 0:
        used = tl.load(side.used + sequence, mask=real, other=0)
    return start, owned, used


@triton.jit
def plan_kernel(
    plan: Plan, tiled: Side, queries: Side, keys: Side, cache: Cache, variant: tl.constexpr
) -> None:
    item = tl.program_id(0) * variant.rows + tl.arange(0, variant.rows)
    batch = plan.batch
    zero = item * 0
    bad_starts = zero + _count_bad_starts(queries, batch, variant)
    broken = bad_starts + _count_bad_starts(keys, batch, variant) > 0

    sequence = item
    first = zero
    if (tiled.packed != 0) & (plan.division.takes_short == 0):
        sequence = zero - 1
        beyond = zero + batch + 1
        for _ in range(plan.bisections):
            middle = (sequence + beyond) >> 1
            reached = first_item(_start_of(tiled, middle, batch, broken), middle, plan.span) <= item
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
        start = _start_of(tiled, sequence, batch, broken)
        first = (item - first_item(start, sequence, plan.span)) * plan.span

    real = (sequence >= 0) & (sequence < batch)
    owned = _extent(tiled, sequence, real, batch, broken)[1]
    query_start, query_room, query_length = _extent(queries, sequence, real, batch, broken)
    key_start, key_room, key_end = _extent(keys, sequence, real, batch, broken)
    leftpad = zero
    if cache.has_leftpad != 0:
        leftpad = tl.load(cache.leftpad + sequence, mask=real, other=0)
    bad = (query_length < 0) | (query_length > query_room)
    bad |= (leftpad < 0) | (leftpad > key_end) | (key_end > key_room)
    key_batch = sequence
    if cache.has_batch_index != 0:
        key_batch = tl.load(cache.batch_index + sequence, mask=real, other=0)
        bad |= (key_batch < 0) | (key_batch >= cache.batch)
    bad = (bad & real) | broken
    live = real & ~bad

    query_length = tl.where(live, query_length, 0)
    short_length = tl.where(query_length <= plan.division.short, query_length, 0)
    if plan.division.takes_short != 0:
        owned = short_length
        query_length = short_length
    else:
        owned -= short_length
        query_start += short_length
        query_length -= short_length

    fields = (
        sequence,
        first,
        owned,
        query_start,
        query_length,
        key_start + tl.where(live, leftpad, 0),
        tl.where(live, key_end - leftpad, 0),
        tl.where(live, key_batch, sequence),
        bad.to(tl.int32),
    )
    record = plan.items + item.to(tl.int64) * ITEM_FIELDS
    for field in tl.static_range(ITEM_FIELDS):
        tl.store(record + field, fields[field], mask=item < plan.total)
