"""A call's `Mask`, as tiles see it. Only on the CPU do its cells save work. Internal."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._core.cells import CELL, EMPTY, FULL
from flash_attn._problem import Problem, extents
from flash_attn._problem.mask import cells_of, kept
from flash_attn.backends.tiled import layout


class Cells:
    def __init__(self, cells: Tensor, problem: Problem, rows: int) -> None:
        self._cells = cells
        self._bitmaps, self._intervals = problem.mask_bitmaps, problem.mask_intervals
        self._is_readable = layout.is_readable(cells)
        # The rows that depend on a bad index, as (B, H, rows, 1), if there may be any.
        self.spoiled = None
        if self._bitmaps is not None:
            invalid = extents.outside(cells, len(self._bitmaps) - 1).any(3, keepdim=True)
            if not self._is_readable or invalid.any():
                self.spoiled = invalid[:, :, torch.arange(rows, device=cells.device) // CELL]

    def trim(self, rows: slice, columns: slice) -> slice | None:
        """Without the empty cells at either end, or None if there are no others."""
        if not self._is_readable:
            return columns
        visited = (self._codes(rows, columns) != EMPTY).flatten(0, 2).any(0).nonzero()
        if len(visited) == 0:
            return None
        first, last = (columns.start // CELL + int(visited[n]) for n in (0, -1))
        return slice(max(columns.start, first * CELL), min(columns.stop, (last + 1) * CELL))

    def hidden(self, rows: slice, columns: slice) -> Tensor | None:
        if self._is_readable and (self._codes(rows, columns) == FULL).all():
            return None
        visible = kept(self._cells, self._bitmaps, self._intervals, rows, columns)
        return ~(visible if self.spoiled is None else visible | self.spoiled[:, :, rows])

    def _codes(self, rows: slice, columns: slice) -> Tensor:
        return self._cells[:, :, cells_of(rows), cells_of(columns)]
