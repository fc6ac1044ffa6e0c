"""Cuts the score matrices into tiles and computes one tile's scores and masks. Internal."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, isqrt, nan
from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._core.dropout import KEY_AXIS, QUERY_AXIS
from flash_attn._problem import Problem, dropout, lse_dtype
from flash_attn.backends.tiled import layout as geometry
from flash_attn.backends.tiled.cells import Cells
from flash_attn.backends.tiled.softmax import Softmax

# Scores in one tile, over all heads. A CPU wants them in its cache, a GPU wants few launches.
CPU_TILE_SCORES = 1 << 19
ACCELERATOR_TILE_SCORES = 1 << 25
MIN_TILE_SIDE = 64


class Tile(NamedTuple):
    rows: slice
    columns: slice
    hidden: Tensor | None


class Tiling:
    """Tiles of queries are (matrices, heads, rows, channels); those of keys have key heads.

    `shape` fixes a tile's rows and columns, which otherwise suit the call.
    """

    def __init__(
        self, q: Tensor, k: Tensor, problem: Problem, shape: tuple[int, int] | None = None
    ) -> None:
        self.problem = problem
        self.layout = layout = geometry.Layout(q, k, problem, shape[1] if shape else 1)
        self.dtype = lse_dtype(q.dtype)
        self.heads, self.kv_heads = q.shape[2], k.shape[2]

        budget = CPU_TILE_SCORES if q.is_cpu else ACCELERATOR_TILE_SCORES
        area = max(budget // (layout.matrices * self.heads), MIN_TILE_SIDE**2)
        height = min(1 << isqrt(area).bit_length() - 1, layout.row_count)
        # With few queries, the copies of k and v would outgrow the scores.
        width = max(area // max(height, q.shape[3] // 4), MIN_TILE_SIDE)
        self._height, self._width = shape or (height, width)

        self._cells = None
        if problem.mask_cells is not None:
            self._cells = Cells(problem.mask_cells, problem, layout.row_count)
        self._slopes = None
        if problem.alibi_slopes is not None:
            slopes = problem.alibi_slopes.to(self.dtype)
            slopes = slopes[layout.rows.sequence] if slopes.dim() == 2 else slopes[None, None]
            self._slopes = slopes.transpose(1, 2)[..., None]
        self._dropout_keys = None
        if problem.rng_state is not None:
            self._dropout_keys = (
                self._axis_keys(QUERY_AXIS, layout.rows, problem.row_offset),
                self._axis_keys(KEY_AXIS, layout.columns, problem.col_offset),
            )

    def row_blocks(self) -> Iterator[slice]:
        return _blocks(0, self.layout.row_count, self._height)

    def tiles(self, rows: slice) -> Iterator[Tile]:
        """The tiles of these rows, without those that are known to be hidden altogether."""
        reach = self.layout.reach(rows)
        for block in _blocks(reach.begin, reach.end, self._width):
            columns = block if self._cells is None else self._cells.trim(rows, block)
            if columns is None:
                continue
            inside = reach.shared_begin <= columns.start and columns.stop <= reach.shared_end
            tile = self.tile(rows, columns, inside)
            if tile.hidden is None or not (geometry.is_readable(tile.hidden) and tile.hidden.all()):
                yield tile

    def tile(self, rows: slice, columns: slice, inside_band: bool = False) -> Tile:
        problem = self.problem
        hidden = None if inside_band else self.layout.hidden(rows, columns)
        if problem.segment_ids_q is not None and problem.segment_ids_k is not None:
            q_ids, k_ids = problem.segment_ids_q[:, rows], problem.segment_ids_k[:, columns]
            hidden = _either(hidden, q_ids[:, None, :, None] != k_ids[:, None, None, :])
        if problem.bias is not None and problem.bias.dtype is torch.bool:
            hidden = _either(hidden, ~part(problem.bias, rows, columns))
        if problem.tree_mask is not None:
            hidden = _either(hidden, self.layout.hidden_by_tree(problem.tree_mask, rows, columns))
        if self._cells is not None and (by_mask := self._cells.hidden(rows, columns)) is not None:
            hidden = _either(hidden, by_mask)
        return Tile(rows, columns, hidden)

    def queries(self, tensor: Tensor, rows: slice) -> Tensor:
        """Rows of q or of a tensor laid out like it. Never to be written to, nor are `keys`."""
        return tensor[:, rows].transpose(1, 2).to(self.dtype).contiguous()

    def keys(self, tensor: Tensor, columns: slice) -> Tensor:
        return self.layout.fetch(tensor, columns).transpose(1, 2).to(self.dtype)

    def grouped(self, tensor: Tensor) -> Tensor:
        """Stacks the rows of the query heads that share a key head."""
        return tensor.view(tensor.shape[0], self.kv_heads, -1, tensor.shape[3])

    def product(self, per_query: Tensor, per_key_head: Tensor) -> Tensor:
        return (self.grouped(per_query) @ per_key_head).view(*per_query.shape[:3], -1)

    def scores(self, tile: Tile, scaled_q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
        """The masked scores and, with a softcap, the tanh that its derivative needs."""
        problem = self.problem
        scores, tanh = self.product(scaled_q, k.mT), None
        if problem.softcap:
            tanh = scores.div_(problem.softcap).tanh_()
            scores = tanh * problem.softcap
        if self._slopes is not None:
            distance = self.layout.distance(tile.rows, tile.columns).to(self.dtype)
            scores.addcmul_(part(self._slopes, tile.rows, tile.columns), distance, value=-1)
        if problem.bias is not None and problem.bias.dtype is not torch.bool:
            scores += part(problem.bias, tile.rows, tile.columns)
        if self._cells is not None and self._cells.spoiled is not None:
            scores.masked_fill_(self._cells.spoiled[:, :, tile.rows], nan)
        if tile.hidden is not None:
            scores.masked_fill_(tile.hidden, -inf)
        return scores, tanh

    def softmax(self, rows: slice, scaled_q: Tensor, k: Tensor, sink: Tensor | None) -> Softmax:
        """The maximum and the sum of these whole rows, by a pass over their keys."""
        softmax = Softmax(scaled_q, sink)
        for tile in self.tiles(rows):
            softmax.add(self.scores(tile, scaled_q, self.keys(k, tile.columns))[0])
        return softmax

    def dropped(self, tile: Tile) -> Tensor | None:
        if self._dropout_keys is None:
            return None
        row_keys, column_keys = self._dropout_keys
        return dropout.dropped(
            row_keys[..., tile.rows], column_keys[..., tile.columns], self.problem.dropout_p
        )

    def _axis_keys(self, constant: int, axis: geometry.Axis, offset: int) -> Tensor:
        problem = self.problem
        assert problem.rng_state is not None
        batch = axis.sequence[:, None] + problem.batch_offset
        head = torch.arange(self.heads, device=batch.device)[:, None] + problem.head_offset
        position = axis.position[:, None] + offset
        return dropout.axis_keys(constant, problem.rng_state, batch, head, position)


def part(tensor: Tensor, rows: slice, columns: slice) -> Tensor:
    """A tile's view of a tensor that broadcasts to the scores."""
    whole = slice(None)
    return tensor[
        ..., rows if tensor.shape[2] > 1 else whole, columns if tensor.shape[3] > 1 else whole
    ]


def _blocks(begin: int, end: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, end)) for first in range(begin, end, size))


def _either(mask: Tensor | None, other: Tensor) -> Tensor:
    return other if mask is None else mask | other
