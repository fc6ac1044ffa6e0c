"""A `Mask` in the kernels: the walk over a tile's cells, and the scores that a partial one hides.

A walk lays the cells that a tile visits end to end, and a *place* counts columns along it. So a
loop over places skips the empty cells, and splits and laps divide it like any range of keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl

from flash_attn._core import cells as stored
from flash_attn.backends.triton._launch import Int, Int32s, Int64s, Stride, launch
from flash_attn.backends.triton._schedule import Schedule, Work, work_of
from flash_attn.backends.triton._variant import Variant

if TYPE_CHECKING:
    from flash_attn._problem import Problem

_CELL = tl.constexpr(stored.CELL)
_WORD_BITS = tl.constexpr(stored.WORD_BITS)
_EMPTY = tl.constexpr(stored.EMPTY)
_FULL = tl.constexpr(stored.FULL)
_VARIANT = Variant(rows=1, step=256)


class Cells(NamedTuple):
    """The mask, with keys as rows for a kernel that owns keys. A matrix is one head's cells."""

    codes: Int32s = None
    parts: Int32s = None  # the bitmaps or the intervals
    count: Int = 0  # of bitmaps, or of a key's intervals
    batch_matrices: Int = 0
    head_matrices: Int = 0
    rows: Int = 0
    columns: Int = 0
    row_stride: Stride = 0
    column_stride: Stride = 0


class Walks(NamedTuple):
    """Each tile of each matrix has `Cells.columns` + 1 of `entries` and of `ranks`."""

    entries: Int32s = None  # twice a visited cell's column, plus 1 if it is partial
    ranks: Int32s = None  # twice the visited cells before a cell, plus 1 if it is visited
    order: Int64s = None  # (batch, head, tiles), longest first
    order_batch_stride: Stride = 0
    order_head_stride: Stride = 0


class Survey(NamedTuple):
    """Row r sees at most the columns in [r + lower, r + upper]."""

    lengths: Int32s  # of each tile's walk within that band
    tiles: Int
    span: Int
    lower: Int
    upper: Int


def make_cells(problem: Problem, by_keys: bool = False) -> Cells:
    codes, bitmaps, intervals = problem.mask_cells, problem.mask_bitmaps, problem.mask_intervals
    if codes is None:
        return Cells()
    batch, heads, rows, columns = codes.shape
    parts: Any = bitmaps if intervals is None else intervals
    count = parts.shape[0 if intervals is None else 3]
    sides = (columns, rows, 1, columns) if by_keys else (rows, columns, columns, 1)
    return Cells(codes, parts, count, heads * (batch > 1), int(heads > 1), *sides)


def make_walks(cells: Cells, schedule: Schedule, band: tuple[int, int]) -> Walks:
    batch, heads = cells.codes.shape[:2]
    entries, ranks = (
        cells.codes.new_empty((batch, heads, schedule.tiles, cells.columns + 1)) for _ in range(2)
    )
    lengths = cells.codes.new_empty((batch, heads, schedule.tiles))
    survey = Survey(lengths, schedule.tiles, schedule.span, *band)
    launch(
        walk_kernel, _VARIANT, lengths.numel(), lengths.device, cells, Walks(entries, ranks), survey
    )
    if heads > schedule.heads:  # a tile of keys walks for each head of its group
        lengths = lengths.unflatten(1, (schedule.heads, heads // schedule.heads)).sum(2)
    order = lengths.argsort(descending=True)
    return Walks(entries, ranks, order, order.stride(0) * (batch > 1), schedule.tiles * (heads > 1))


@triton.jit
def walk_kernel(cells: Cells, walks: Walks, survey: Survey, variant: tl.constexpr) -> None:
    program = tl.program_id(0)
    codes = cells.codes + (program // survey.tiles).to(tl.int64) * cells.rows * cells.columns
    own = program.to(tl.int64) * (cells.columns + 1)
    first = program % survey.tiles * survey.span
    last = first + survey.span - 1
    count = 0
    length = 0
    for start in range(0, cells.columns + 1, variant.step):
        column = start + tl.arange(0, variant.step)
        visited = tl.zeros([variant.step], tl.int32)
        partial = tl.zeros([variant.step], tl.int32)
        for row in range(first // _CELL, tl.minimum(last // _CELL + 1, cells.rows)):
            pointers = codes + row * cells.row_stride + column * cells.column_stride
            code = tl.load(pointers, mask=column < cells.columns, other=_EMPTY)
            visited |= (code != _EMPTY).to(tl.int32)
            partial |= (code != _FULL).to(tl.int32)
        rank = count + tl.cumsum(visited, 0) - visited
        tl.store(walks.ranks + own + column, 2 * rank + visited, mask=column <= cells.columns)
        tl.store(walks.entries + own + rank, 2 * column + partial, mask=visited != 0)
        count += tl.sum(visited)
        left = column * _CELL
        in_band = (left + _CELL > first + survey.lower) & (left <= last + survey.upper)
        length += tl.sum(tl.where(in_band, visited, 0))
    tl.store(survey.lengths + program, length)


@triton.jit
def longest_first(
    walks: Walks, schedule: Schedule, program: tl.tensor, work: Work, head: tl.tensor
) -> Work:
    """In place of the work that `locate` gave a program."""
    order = walks.order + work.sequence * walks.order_batch_stride + head * walks.order_head_stride
    tile = tl.load(order + program // schedule.section % schedule.tiles)
    return work_of(schedule, work.sequence, tile.to(tl.int32))


@triton.jit
def matrix_of(mask: tl.tuple, work: Work, head: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    matrix = tl.full([], 0, tl.int64)
    if variant.cells != "":
        matrix += work.sequence.to(tl.int64) * mask.cells.batch_matrices
        matrix += head * mask.cells.head_matrices
    return matrix


@triton.jit
def _walk_of(cells: Cells, matrix: tl.tensor, schedule: Schedule, work: Work) -> tl.tensor:
    return (matrix * schedule.tiles + work.first // schedule.span) * (cells.columns + 1)


@triton.jit
def _place(ranks: tl.tensor, column: tl.tensor) -> tl.tensor:
    rank = tl.load(ranks + column // _CELL)
    return (rank >> 1) * _CELL + (rank & 1) * (column % _CELL)


@triton.jit
def places_of(
    begin: tl.tensor,
    end: tl.tensor,
    matrix: tl.tensor,
    mask: tl.tuple,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The part of the walk that lies within these columns. Without a mask, a place is a column."""
    if variant.cells != "":
        ranks = mask.walks.ranks + _walk_of(mask.cells, matrix, schedule, work)
        begin = _place(ranks, tl.minimum(begin, end))
        end = _place(ranks, end)
    return begin, end


@triton.jit
def entry_at(
    place: tl.tensor,
    end: tl.tensor,
    matrix: tl.tensor,
    mask: tl.tuple,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> tl.tensor:
    """Loops read it a step ahead, so that the loads which depend on it stay in the pipeline."""
    entry = tl.full([], 0, tl.int32)
    if variant.cells != "":
        entries = mask.walks.entries + _walk_of(mask.cells, matrix, schedule, work)
        entry = tl.load(entries + place // _CELL, mask=place < end, other=0)
    return entry


@triton.jit
def step_at(
    place: tl.tensor, entry: tl.tensor, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A step's first column, and whether the mask may hide some of its scores."""
    start = place
    if variant.cells != "":
        start = tl.multiple_of(place + ((entry >> 1) - place // _CELL) * _CELL, variant.step)
    return start, (entry & 1) != 0


@triton.jit
def _codes(cells: Cells, matrix: tl.tensor, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    codes = cells.codes + matrix * cells.rows * cells.columns + start // _CELL * cells.column_stride
    return tl.load(codes + tl.minimum(row // _CELL, cells.rows - 1) * cells.row_stride)


@triton.jit
def is_visited(cells: Cells, matrix: tl.tensor, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    """For a kernel that takes no walk."""
    return tl.max((_codes(cells, matrix, row, start) != _EMPTY).to(tl.int32)) != 0


@triton.jit
def hide_cells(
    scores: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    matrix: tl.tensor,
    cells: Cells,
    schedule: Schedule,
    by_keys: tl.constexpr,
    variant: tl.constexpr,
) -> tl.tensor:
    """Of a step, which lies within one column of cells."""
    row, column = row[:, None], tl.arange(0, variant.step)[None, :]
    if variant.cells == "intervals":
        if by_keys:
            query, key = start + column, row
        else:
            query, key = row, start + column
        key = matrix * schedule.key_rows + tl.minimum(key, schedule.key_rows - 1)
        shown = tl.full(scores.shape, float("-inf"), tl.float32)
        for number in tl.range(cells.count, num_stages=1):
            interval = cells.parts + (key * cells.count + number) * 2
            sees = (tl.load(interval) <= query) & (query < tl.load(interval + 1))
            shown = tl.where(sees, scores, shown)
    else:
        code = _codes(cells, matrix, row, start)
        valid = (code >= 0) & (code < cells.count)
        bitmap = tl.where(valid, code, _EMPTY).to(tl.int64) * 2 + (1 if by_keys else 0)
        words = cells.parts + (bitmap * _CELL + row % _CELL) * 2
        if variant.step > _WORD_BITS:
            word = tl.where(column < _WORD_BITS, tl.load(words), tl.load(words + 1))
        else:
            word = tl.load(words + start % _CELL // _WORD_BITS) >> (start % _WORD_BITS)
        hidden = tl.where(valid, float("-inf"), float("nan"))
        shown = tl.where(((word >> (column % _WORD_BITS)) & 1) != 0, scores, hidden)
    return shown
