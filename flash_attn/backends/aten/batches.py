"""Sorts a call's sequences into batches of equal lengths, which is all that the kernel takes.

It reads the indices, so it is for a CPU. Tensors have rank 4, and a packed one has a batch of one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._core import features
from flash_attn._problem import Problem, extents
from flash_attn.backends.aten.band import Band

# Elements that one call may allocate for each thread, so that they stay in its cache.
_ELEMENTS_PER_THREAD = 1 << 20
# Copying a sequence with fewer elements into a batch costs less than a call of its own.
_SHORT_SEQUENCE = 1 << 16

# Into a tensor's first two dimensions: slices give a view, and tensors gather.
Index = tuple[slice, slice] | tuple[Tensor, Tensor]


class Pages(NamedTuple):
    numbers: Tensor  # (sequences, pages of each)
    slots: slice  # of a sequence's pages, laid end to end


class Batch(NamedTuple):
    sequences: slice | Tensor
    queries: Index
    # Only the keys that some query sees: `band` counts from the first of them.
    keys: Index | Pages
    first_key: int
    band: Band

    def fetch_keys(self, tensor: Tensor) -> Tensor:
        if not isinstance(self.keys, Pages):
            return tensor[self.keys]
        numbers, slots = self.keys
        pages = tensor.index_select(0, numbers.flatten())
        return pages.view(len(numbers), -1, *tensor.shape[2:])[:, slots]


class _Place(NamedTuple):
    sequence: int
    q_row: int
    q_start: int
    k_row: int
    k_start: int


def allocation_budget() -> int:
    return _ELEMENTS_PER_THREAD * torch.get_num_threads()


def leaves_gaps(q: Tensor, k: Tensor, problem: Problem) -> bool:
    """Whether some query or key may be in no batch."""
    rows, keys = q.shape[-3], k.shape[-3]
    seen = Band.of(problem, rows, keys).seen_by(slice(0, rows))
    return features.has_indices(problem) or seen != slice(0, keys)


class Sequences:
    """Those of one call. `copies_keys` says whether the pass will copy K and V in any case."""

    def __init__(self, q: Tensor, k: Tensor, problem: Problem, copies_keys: bool) -> None:
        self._q, self._k, self._problem = q, k, problem
        self._copies_keys = copies_keys or problem.block_table is not None
        # Rows of q and of k that depend on an index out of range, and come out NaN.
        self.spoiled: list[tuple[tuple[slice, slice], tuple[slice, slice]]] = []

    def batches(self) -> Iterator[Batch]:
        for (rows, keys, _), places in self._by_lengths().items():
            whole = Band.of(self._problem, rows, keys)
            seen = whole.seen_by(slice(0, rows))
            band = whole.part(slice(0, rows), seen)
            for run in self._runs(places, band):
                sequences, q_rows, q_starts, k_rows, k_starts = zip(*run, strict=True)
                k_starts = tuple(start + seen.start for start in k_starts)
                yield Batch(
                    _rows(sequences),
                    _index(q_rows, q_starts, rows),
                    self._keys(k_rows, k_starts, band.keys),
                    seen.start,
                    band,
                )

    def _by_lengths(self) -> dict[tuple[int, int, int], list[_Place]]:
        """By queries, keys and the first key's slot in its page."""
        q, k, problem = self._q, self._k, self._problem
        table, homes = problem.block_table, problem.cache_batch_idx
        if not features.has_indices(problem):
            return {(q.shape[1], k.shape[1], 0): [_Place(b, b, 0, b, 0) for b in range(len(q))]}

        queries, keys = extents.extents_of(q, k, problem)
        fields = (x.tolist() for x in (*queries[:2], *keys[:2], keys.invalid))
        k_rows = range(len(keys.start)) if homes is None else homes.tolist()
        groups = defaultdict(list)
        for b, (q_start, rows, k_start, count, invalid) in enumerate(zip(*fields, strict=True)):
            q_row = b if problem.cu_seqlens_q is None else 0
            k_row = k_rows[b] if problem.cu_seqlens_k is None else 0
            place = _Place(b, q_row, q_start, k_row, k_start)
            if invalid or self._lacks_a_page(place, rows, count):
                self.spoiled.append(self._room_of(b))
            elif rows:
                groups[rows, count, 0 if table is None else k_start % k.shape[1]].append(place)
        return groups

    def _lacks_a_page(self, place: _Place, rows: int, keys: int) -> bool:
        if (table := self._problem.block_table) is None:
            return False
        seen = Band.of(self._problem, rows, keys).seen_by(slice(0, rows))
        size = self._k.shape[1]
        first, end = (place.k_start + seen.start) // size, -(-(place.k_start + seen.stop) // size)
        pages = table[place.k_row, first:end].tolist() if seen.start < seen.stop else []
        return bool(pages) and not 0 <= min(pages) <= max(pages) < len(self._k)

    def _room_of(self, sequence: int) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        def room(starts: Tensor | None, tokens: int) -> tuple[slice, slice]:
            if starts is None:
                return slice(sequence, sequence + 1), slice(None)
            if extents.has_bad_offset(starts, tokens):
                return slice(None), slice(None)
            return slice(None), slice(*starts[sequence : sequence + 2].tolist())

        q_starts, k_starts = self._problem.cu_seqlens_q, self._problem.cu_seqlens_k
        return room(q_starts, self._q.shape[1]), room(k_starts, self._k.shape[1])

    def _runs(self, places: list[_Place], band: Band) -> Iterator[list[_Place]]:
        heads, head_dim = self._q.shape[2:]
        q_size, kv_size = band.rows * heads * head_dim, 2 * band.keys * self._k.shape[2] * head_dim
        _, q_rows, q_starts, k_rows, k_starts = zip(*places, strict=True)
        if _is_view(q_rows, q_starts) and _is_view(k_rows, k_starts):
            count = allocation_budget() // (q_size + kv_size * self._copies_keys)
        else:
            size = q_size + kv_size
            count = allocation_budget() // size if size < _SHORT_SEQUENCE else 1
        count = max(count, 1)
        return (places[first : first + count] for first in range(0, len(places), count))

    def _keys(self, rows: tuple[int, ...], starts: tuple[int, ...], count: int) -> Index | Pages:
        table, size = self._problem.block_table, self._k.shape[1]
        if table is None or count == 0:
            return _index(rows, starts, count)
        offset, entries = starts[0] % size, tuple(start // size for start in starts)
        pages = table[_index(rows, entries, -(-(offset + count) // size))]
        if offset + count <= size:  # then the rest of a large page is not copied
            return _index(tuple(pages[:, 0].tolist()), (offset,) * len(rows), count)
        return Pages(pages, slice(offset, offset + count))


def _rows(rows: tuple[int, ...]) -> slice | Tensor:
    return slice(rows[0], rows[-1] + 1) if _is_run(rows) else torch.tensor(rows, device="cpu")


def _index(rows: tuple[int, ...], starts: tuple[int, ...], count: int) -> Index:
    if _is_view(rows, starts):
        return slice(rows[0], rows[-1] + 1), slice(starts[0], starts[0] + count)
    places = torch.tensor([rows, starts], device="cpu")[..., None]
    return places[0], places[1] + torch.arange(count, device="cpu")


def _is_view(rows: tuple[int, ...], starts: tuple[int, ...]) -> bool:
    return _is_run(rows) and len(set(starts)) == 1


def _is_run(rows: tuple[int, ...]) -> bool:
    return rows == tuple(range(rows[0], rows[0] + len(rows)))
