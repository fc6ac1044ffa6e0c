"""Which tiles a program visits, and which scores in them are hidden."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn._core.checks import MAX_ROWS, MAX_TREE
from flash_attn.backends.triton._cells import Cells, Walks, make_cells, make_walks
from flash_attn.backends.triton._launch import Bytes, Int, Int64s, Stride
from flash_attn.backends.triton._schedule import Schedule, Work

if TYPE_CHECKING:
    from flash_attn._problem import Problem

_SEGMENT_SCAN = tl.constexpr(1024)
_MOST_DRAFTS = tl.constexpr(MAX_TREE)


class Mask(NamedTuple):
    lower: Int
    upper: Int
    bottom_right: Int
    segmented: Int
    query_segments: Int64s
    key_segments: Int64s
    tree: Bytes
    tree_stride: Stride


class PatternedMask(NamedTuple):
    """`Mask` and more, which only the variants with chunks or cells are passed."""

    lower: Int
    upper: Int
    bottom_right: Int
    segmented: Int
    query_segments: Int64s
    key_segments: Int64s
    tree: Bytes
    tree_stride: Stride
    chunk: Int
    cells: Cells
    walks: Walks


class Band(NamedTuple):
    """Row r of a score matrix sees the columns in [r + lower, r + upper] that exist."""

    rows: tl.tensor
    columns: tl.tensor
    lower: tl.tensor
    upper: tl.tensor


def make_mask(problem: Problem) -> Mask | PatternedMask:
    tree = problem.tree_mask
    mask = Mask(
        -MAX_ROWS if problem.lower is None else max(-MAX_ROWS, min(problem.lower, MAX_ROWS)),
        MAX_ROWS if problem.upper is None else max(-MAX_ROWS, min(problem.upper, MAX_ROWS)),
        int(problem.bottom_right),
        int(problem.segment_ids_q is not None),
        problem.segment_ids_q,
        problem.segment_ids_k,
        None if tree is None else tree.view(torch.uint8),
        0 if tree is None or len(tree) == 1 else tree.shape[1] * tree.shape[2],
    )
    if not problem.attention_chunk and problem.mask_cells is None:
        return mask
    return PatternedMask(*mask, problem.attention_chunk, make_cells(problem), Walks())


def with_walks(
    mask: PatternedMask, problem: Problem, schedule: Schedule, by_keys: bool
) -> PatternedMask:
    """For the tiles of one launch, if the problem has cells."""
    shift = mask.bottom_right * (schedule.key_rows - schedule.query_rows)
    lower, upper = mask.lower + shift, mask.upper + shift
    cells = make_cells(problem, by_keys)
    walks = make_walks(cells, schedule, (-upper, -lower) if by_keys else (lower, upper))
    return mask._replace(cells=cells, walks=walks)


@triton.jit
def diagonal_shift(mask: Mask, work: Work) -> tl.tensor:
    """The key that lies on query 0's diagonal."""
    return mask.bottom_right * (work.key_length - work.query_length)


@triton.jit
def band_of(mask: Mask, work: Work, by_keys: tl.constexpr) -> Band:
    shift = diagonal_shift(mask, work)
    lower = mask.lower + shift
    upper = mask.upper + shift
    if by_keys:
        band = Band(work.key_length, work.query_length, -upper, -lower)
    else:
        band = Band(work.query_length, work.key_length, lower, upper)
    return band


@triton.jit
def _chunk_start(
    row: tl.tensor, mask: PatternedMask, work: Work, by_keys: tl.constexpr
) -> tl.tensor:
    """The first column of a row's chunk, which may lie before column 0."""
    shift = diagonal_shift(mask, work)
    if by_keys:
        start = row // mask.chunk * mask.chunk - shift
    else:
        # The division would round a diagonal before the first key up.
        start = tl.where(row + shift < 0, -1, (row + shift) // mask.chunk) * mask.chunk
    return start


@triton.jit
def _segment_rows(
    mask: Mask, schedule: Schedule, work: Work, by_keys: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the segment IDs of a sequence's rows and columns."""
    sequence = work.sequence.to(tl.int64)
    rows = mask.query_segments + sequence * schedule.query_rows
    columns = mask.key_segments + sequence * schedule.key_rows
    if by_keys:
        rows, columns = columns, rows
    return rows, columns


@triton.jit
def columns_to_visit(
    mask: tl.tuple, schedule: Schedule, work: Work, by_keys: tl.constexpr, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An interval that starts on a whole step and holds every column that the tile sees."""
    band = band_of(mask, work, by_keys)
    row_end = tl.minimum(work.first + schedule.span, band.rows)
    begin = tl.maximum(work.first + band.lower, 0)
    end = tl.minimum(row_end + band.upper, band.columns)
    if variant.chunked:
        begin = tl.maximum(begin, _chunk_start(work.first, mask, work, by_keys))
        end = tl.minimum(end, _chunk_start(row_end - 1, mask, work, by_keys) + mask.chunk)
    end = tl.where((band.lower > band.upper) | (row_end <= work.first), 0, end)
    if variant.general and mask.segmented != 0:
        row_ids, column_ids = _segment_rows(mask, schedule, work, by_keys)
        row = tl.minimum(work.first + tl.arange(0, variant.rows), row_end - 1)
        ids = tl.load(row_ids + row, mask=row >= 0, other=0)
        least = tl.min(ids)
        greatest = tl.max(ids)
        first_match = tl.zeros([_SEGMENT_SCAN], tl.int32) + end
        match_end = tl.zeros([_SEGMENT_SCAN], tl.int32)
        for start in range(begin, end, _SEGMENT_SCAN):
            column = start + tl.arange(0, _SEGMENT_SCAN)
            column_id = tl.load(column_ids + column, mask=column < end, other=0)
            match = (column < end) & (column_id >= least) & (column_id <= greatest)
            first_match = tl.where(match, tl.minimum(first_match, column), first_match)
            match_end = tl.where(match, column + 1, match_end)
        begin = tl.maximum(tl.min(first_match), 0)
        end = tl.max(match_end)
    return begin // variant.step * variant.step, tl.where(end > begin, end, 0)


@triton.jit
def hide(
    scores: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    mask: tl.tuple,
    schedule: Schedule,
    work: Work,
    by_keys: tl.constexpr,
    variant: tl.constexpr,
) -> tl.tensor:
    """Sets the hidden scores of the columns from `start` on to -inf, in the rows that exist."""
    band = band_of(mask, work, by_keys)
    column = tl.arange(0, variant.step)
    last_row = tl.minimum(work.first + schedule.span, band.rows) - 1
    common_end = tl.minimum(work.first + band.upper + 1, band.columns)
    common_begin = last_row + band.lower
    if variant.chunked:
        common_begin = tl.maximum(common_begin, _chunk_start(last_row, mask, work, by_keys))
        first_chunk = _chunk_start(work.first, mask, work, by_keys)
        common_end = tl.minimum(common_end, first_chunk + mask.chunk)
    if (start < common_begin) | (start + variant.step > common_end):
        begin = row + band.lower - start
        end = tl.minimum(row + band.upper + 1, band.columns) - start
        if variant.chunked:
            chunk = _chunk_start(row, mask, work, by_keys) - start
            begin, end = tl.maximum(begin, chunk), tl.minimum(end, chunk + mask.chunk)
        visible = (column[None, :] >= begin[:, None]) & (column[None, :] < end[:, None])
        scores = tl.where(visible, scores, float("-inf"))
    if variant.general and mask.segmented != 0:
        row_ids, column_ids = _segment_rows(mask, schedule, work, by_keys)
        row_id = tl.load(row_ids + row[:, None], mask=row[:, None] < band.rows)
        position = start + column[None, :]
        column_id = tl.load(column_ids + position, mask=position < band.columns)
        scores = tl.where(row_id == column_id, scores, float("-inf"))
    return scores


@triton.jit
def hidden_drafts(
    mask: Mask, schedule: Schedule, work: Work, query: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    """For each query, a bit for each of the last keys that the tree hides from it."""
    bits = tl.zeros([variant.rows], tl.int64)
    if variant.tree:
        drafts, draft = schedule.query_rows, tl.arange(0, _MOST_DRAFTS)[None, :]
        tree = mask.tree + work.sequence * mask.tree_stride
        listed = (query[:, None] < work.query_length) & (draft < drafts)
        kept = tl.load(tree + (query[:, None] * drafts + draft), mask=listed, other=1)
        bits = tl.sum((kept == 0).to(tl.int64) << draft.to(tl.int64), 1)
    return bits


@triton.jit
def hide_drafts(
    scores: tl.tensor,
    bits: tl.tensor,
    start: tl.tensor,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> tl.tensor:
    first_draft = work.key_length - schedule.query_rows
    if start + variant.step > first_draft:
        draft = start - first_draft + tl.arange(0, variant.step)
        bit = ((draft >= 0) & (draft < _MOST_DRAFTS)).to(tl.int64)
        bit <<= (draft & (_MOST_DRAFTS - 1)).to(tl.int64)
        scores = tl.where((bits[:, None] & bit[None, :]) == 0, scores, float("-inf"))
    return scores
