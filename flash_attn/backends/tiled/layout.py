"""Which keys each query sees, and where they are stored. Internal.

Every call becomes a batch of score matrices in which a row sees one interval of columns. Packed
queries make a batch of one, whose columns are all the sequences' keys end to end. The intervals
are computed on the device; only on the CPU are they read back, to skip tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._problem import FP8, Problem, extents


def is_readable(tensor: Tensor) -> bool:
    """Whether reading a value costs no wait for a device."""
    return tensor.is_cpu


class Axis(NamedTuple):
    """The rows or the columns. Each field broadcasts to (matrices, rows or columns)."""

    sequence: Tensor
    position: Tensor  # within the sequence
    invalid: Tensor  # depends on an index that is out of range


class Reach(NamedTuple):
    """The columns that any of some rows see, and those that all of them see."""

    begin: int
    end: int
    shared_begin: int
    shared_end: int


def axis_of(starts: Tensor | None, count: int, sequences: extents.Extents) -> Axis:
    """Of `count` tokens that are packed, or else lie in each sequence's own matrix."""
    tokens = torch.arange(count, device=sequences.start.device)[None]
    if starts is None:
        owner = torch.arange(len(sequences.start), device=tokens.device)[:, None]
        invalid = sequences.invalid[:, None]
    else:
        owner, owned = extents.owners(starts, tokens)
        invalid = sequences.invalid[owner] & (owned | extents.has_bad_offset(starts, count))
    return Axis(owner, tokens - sequences.start[owner], invalid)


class Layout:
    """The geometry of a call with at least one sequence, whose q and k have rank 4.

    A dense call with used lengths may get hidden columns, up to a multiple of `column_multiple`.
    """

    def __init__(self, q: Tensor, k: Tensor, problem: Problem, column_multiple: int = 1) -> None:
        self.problem = problem
        self.matrices, self.row_count = q.shape[:2]
        q_starts, k_starts, table = problem.cu_seqlens_q, problem.cu_seqlens_k, problem.block_table
        batch = self.matrices if q_starts is None else q_starts.shape[0] - 1
        capacity = extents.capacity(k, table)
        end_to_end = q_starts is not None and k_starts is None
        self.column_count = batch * capacity if end_to_end else capacity
        self.column_count += -self.column_count % column_multiple
        # Whether lengths come from the device, in which case what a row cannot see may be NaN.
        indices = (q_starts, problem.seqused_q, problem.seqused_k, problem.leftpad_k)
        self.ragged = any(x is not None for x in (*indices, table, problem.cache_batch_idx))

        columns = torch.arange(self.column_count, device=q.device)[None]
        queries, keys = extents.extents_of(q, k, problem)
        self.rows = axis_of(q_starts, self.row_count, queries)
        key_start, slots = keys.start, columns
        if end_to_end:
            owner, slots = columns // max(capacity, 1), columns % max(capacity, 1)
            key_start = key_start + torch.arange(batch, device=q.device) * capacity
            self.columns = Axis(owner, columns - key_start[owner], keys.invalid[owner])
        else:
            self.columns = axis_of(k_starts, self.column_count, keys)

        # Indices into the first two dimensions of a cache, for each column.
        self.addresses: tuple[Tensor, Tensor] | None = None
        self.unmapped: Tensor | None = None
        is_indirect = table is not None or problem.cache_batch_idx is not None
        if is_indirect or end_to_end or column_multiple > 1:
            home, slots = self.columns.sequence, slots.clamp(max=capacity - 1)
            if table is not None:
                home, slots = table[home, slots // k.shape[1]].long(), slots % k.shape[1]
            elif problem.cache_batch_idx is not None:
                home = problem.cache_batch_idx[home].long()
            home, slots = torch.broadcast_tensors(home, slots)
            self.addresses = home.clamp(0, max(k.shape[0] - 1, 0)), slots
            self.unmapped = extents.outside(home, k.shape[0] - 1)

        row_sequence, position, _ = self.rows
        q_length, k_length = queries.length[row_sequence], keys.length[row_sequence]
        begin = key_start[row_sequence]
        end = self._key_end = begin + k_length
        self.unused_rows = (position < 0) | (position >= q_length) | queries.invalid[row_sequence]
        self.diagonal = begin + position + (k_length - q_length if problem.bottom_right else 0)
        if problem.lower is not None:
            begin = torch.maximum(begin, self.diagonal + problem.lower)
        if problem.upper is not None:
            end = torch.minimum(end, self.diagonal + problem.upper + 1)
        if chunk := problem.attention_chunk:
            chunk_begin = self.diagonal - (self.diagonal - key_start[row_sequence]) % chunk
            begin, end = torch.maximum(begin, chunk_begin), torch.minimum(end, chunk_begin + chunk)
        blind = self.unused_rows | (end <= begin)
        self._begin = torch.where(blind, self.column_count, begin)
        self._end = torch.where(blind, 0, end)
        self._column_numbers = columns[0]
        if not self.ragged:  # all matrices are alike, so one mask serves them all
            self._begin, self._end, self.diagonal = (
                self._begin[:1],
                self._end[:1],
                self.diagonal[:1],
            )
        self._segments = None
        q_ids, k_ids = problem.segment_ids_q, problem.segment_ids_k
        if q_ids is not None and k_ids is not None and is_readable(k_ids) and k_ids.numel():
            self._segments = _segment_bounds(q_ids, k_ids)

    def reach(self, rows: slice) -> Reach:
        reach = self._band_reach(rows)
        if self._segments is None:
            return reach
        begin, end = (bounds[:, rows] for bounds in self._segments)
        return reach._replace(
            begin=max(reach.begin, int(begin.min())), end=min(reach.end, int(end.max()))
        )

    def _band_reach(self, rows: slice) -> Reach:
        if self.ragged and not is_readable(self._begin):
            return Reach(0, self.column_count, 0, 0)
        if self.ragged:
            begin, end = self._begin[:, rows].aminmax(), self._end[:, rows].aminmax()
            return Reach(int(begin.min), int(end.max), int(begin.max), int(end.min))
        problem, columns = self.problem, self.column_count
        shift = columns - self.row_count if problem.bottom_right else 0
        first, last = rows.start + shift, rows.stop - 1 + shift
        lower = -last if problem.lower is None else problem.lower
        upper = columns - first if problem.upper is None else problem.upper
        begins, ends = [first + lower, last + lower], [first + upper + 1, last + upper + 1]
        if chunk := problem.attention_chunk:
            for n, diagonal in enumerate((first, last)):
                begins[n] = max(begins[n], diagonal - diagonal % chunk)
                ends[n] = min(ends[n], diagonal - diagonal % chunk + chunk)
        return Reach(max(begins[0], 0), min(ends[1], columns), begins[1], ends[0])

    def hidden(self, rows: slice, columns: slice) -> Tensor:
        """Broadcasts to (matrices, heads, rows, columns), as does `distance`."""
        numbers = self._column_numbers[columns]
        begin, end = self._begin[:, None, rows, None], self._end[:, None, rows, None]
        return (numbers < begin) | (numbers >= end)

    def hidden_by_tree(self, tree: Tensor, rows: slice, columns: slice) -> Tensor:
        """Like `hidden`, for the last keys of each sequence."""
        size = tree.shape[1]
        drafts = self._column_numbers[columns] - (self._key_end - size)
        queries = self.rows.position[:, rows].clamp(max=size - 1)
        trees = self.rows.sequence.clamp(max=len(tree) - 1)
        kept = tree[trees[..., None], queries[..., None], drafts[:, None].clamp(0, size - 1)]
        return ((drafts[:, None] >= 0) & ~kept)[:, None]

    def distance(self, rows: slice, columns: slice) -> Tensor:
        shift = self.problem.col_offset - self.problem.row_offset
        return (self._column_numbers[columns] + shift - self.diagonal[:, None, rows, None]).abs_()

    def fetch(self, keys_or_values: Tensor, columns: slice) -> Tensor:
        """(matrices, columns, heads, channels). What lies on a page that does not exist is NaN."""
        if self.addresses is None or self.unmapped is None:
            return keys_or_values[:, columns]
        if keys_or_values.shape[0] == 0:
            keys_or_values = keys_or_values.new_zeros(1, *keys_or_values.shape[1:])
        home, slots = self.addresses
        tile = gather(keys_or_values, home[:, columns], slots[:, columns])
        return tile.masked_fill_(self.unmapped[:, columns, None, None], torch.nan)


def gather(cache: Tensor, pages: Tensor, slots: Tensor) -> Tensor:
    """In a dtype that all of PyTorch's kernels take."""
    if cache.dtype is FP8:
        return cache.view(torch.uint8)[pages, slots].view(FP8).float()
    return cache[pages, slots]


def _segment_bounds(q_ids: Tensor, k_ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, the first key with its ID and the one after the last."""
    ids, columns = k_ids.sort(stable=True)
    first, end = (torch.searchsorted(ids, q_ids, right=right) for right in (False, True))
    absent, count = first == end, k_ids.shape[1]
    first, last = (columns.gather(1, x.clamp(0, count - 1)) for x in (first, end - 1))
    return first.masked_fill(absent, count), (last + 1).masked_fill(absent, 0)
