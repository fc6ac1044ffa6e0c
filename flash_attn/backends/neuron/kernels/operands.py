"""A step's rows and keys, read and written in the caller's own layouts. Internal.

A row or key that only fills up a tile repeats the nearest real one, and is never stored. So nothing
of another sequence or of an unused slot is read, and its NaN cannot spread.
"""

from __future__ import annotations

import math
from functools import cached_property

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import sequences, tiles
from flash_attn.backends.neuron.kernels.options import Call
from flash_attn.backends.neuron.kernels.plan import Block, Step
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values, address, look_up
from flash_attn.backends.neuron.tiling import PARTITIONS


class Rows:
    """A block's rows in one lane. Each `Values` has a column for each tile, unit after unit."""

    def __init__(self, call: Call, block: Block, lane: Values) -> None:
        self.call, tiling = call, call.tiling
        self.height, self.tiles = tiling.height, tiling.units * tiling.tiles
        # Cores that split the keys hold the same rows, and take turns to store results.
        self.stored = range(call.split, self.tiles, tiling.splits)
        self.block = block = Block(*(field.top(self.height) for field in block))
        self.head = call.row_heads + lane.top(self.height) * (tiling.units * tiling.members)
        # The query's number within the block.
        self.nth = call.row_queries.at_most(block.queries - 1)
        self.token = (block.first_token + self.nth).clip(0, call.settings.queries.tokens - 1)

    @cached_property
    def padding(self) -> Values:
        return self.call.row_queries >= self.block.queries

    def of_unit(self, unit: int) -> range:
        return range(unit * self.call.tiling.tiles, (unit + 1) * self.call.tiling.tiles)

    def unit_of(self, tile: int) -> int:
        return tile // self.call.tiling.tiles

    def span(self, tile: int) -> slice:
        """Where `tiles.channels_first` puts a tile's rows."""
        return slice(tile * self.height, (tile + 1) * self.height)

    def load(self, tensor: Tensor) -> Tensor:
        """(height, tiles, channels) of a tensor laid out like q."""
        return tiles.gather(tiles.as_rows(tensor, tensor.shape[-1]), self._addresses)

    def load_statistic(self, tensor: Tensor) -> Values:
        """Of a tensor laid out like the LSE."""
        return look_up(tensor, *self._statistic_terms())

    def store(self, tensor: Tensor, tile: Tensor) -> None:
        self._scatter(tiles.as_rows(tensor, tensor.shape[-1]), self._terms(), tile)

    def store_statistic(self, tensor: Tensor, values: Values) -> None:
        self._scatter(tiles.as_rows(tensor, 1), self._statistic_terms(), values.along(1))

    @cached_property
    def _addresses(self) -> Tensor:
        return address(*self._terms())

    def _terms(self) -> list[tuple[Values, int]]:
        return [(self.token, self.call.settings.queries.heads), (self.head, 1)]

    def _statistic_terms(self) -> list[tuple[Values, int]]:
        queries = self.call.settings.queries
        if self.call.settings.packed:
            return [(self.head, queries.tokens), (self.token, 1)]
        # The token's number already counts one head of each earlier sequence.
        skipped = self.block.sequence, (queries.heads - 1) * queries.room
        return [skipped, (self.head, queries.room), (self.token, 1)]

    def _scatter(self, matrix: Tensor, terms: list[tuple[Values, int]], tile: Tensor) -> None:
        tiles.scatter(matrix, address(*terms, (self.padding, matrix.shape[0])), tile, self.stored)


class Window:
    """Keys of a step's lane. Key j of the window lies in partition j % 128 of chunk j // 128."""

    def __init__(self, call: Call, step: Step) -> None:
        self.call, self.chunks = call, step.width // PARTITIONS
        settings, tiling, block = call.settings, call.tiling, step.block
        self._kv_lanes = settings.keys.heads // tiling.units
        kv_lane = step.lane // (settings.group // tiling.members)
        self._first: Index = None
        self._lost = None
        if not step.masked and call.options.block_table is None:
            first_token = (block.key_origin + step.start).scalar()
            self._first = first_token * self._kv_lanes + kv_lane.scalar()
            return

        self._positions = Values.counting((PARTITIONS, self.chunks)) + step.start
        self._end = block.end
        tokens = self._positions.fused(nl.minimum, block.end - 1, nl.add, block.key_origin)
        if call.options.block_table is not None:
            tokens, self._lost = sequences.through_pages(call, block.sequence, tokens)
        self._terms = (tokens, self._kv_lanes), (kv_lane, 1)
        self._addresses = address(*self._terms)

    def load(self, tensor: Tensor, chunks: slice | None = None) -> Tensor:
        """(128, chunks, units, channels) of a tensor laid out like k."""
        chunks, matrix = chunks or slice(0, self.chunks), self._matrix(tensor)
        if self._first is None:
            tile = tiles.gather(matrix, self._addresses[:, chunks])
        else:
            tile = tiles.load(self._consecutive(matrix, chunks))
        return tile.reshape((*tile.shape[:2], self.call.tiling.units, tensor.shape[-1]))

    def load_keys(self, k: Tensor) -> Tensor:
        """A key whose page does not exist gets a NaN, and so does each row that sees it."""
        keys = self.load(k)
        if self._lost is not None:
            poison = Values.of(0).replaced(self._lost, math.nan)
            tiles.add_into(keys[:, :, :, 0], poison.along(keys.shape[2]))
        return keys

    @staticmethod
    def channels_first(loaded: Tensor) -> list[list[Tensor]]:
        """`tiles.channels_first` of each unit."""
        return [tiles.channels_first(loaded[:, :, unit, :]) for unit in range(loaded.shape[2])]

    def store(self, tensor: Tensor, chunks: slice, tile: Tensor) -> None:
        matrix = self._matrix(tensor)
        tile = tile.reshape((*tile.shape[:2], matrix.shape[1]))
        if self._first is None:
            rows = address(*self._terms, (self._positions >= self._end, matrix.shape[0]))
            tiles.scatter(matrix, rows[:, chunks], tile, range(tile.shape[1]))
        else:
            nisa.dma_copy(dst=self._consecutive(matrix, chunks), src=tile)

    def _matrix(self, tensor: Tensor) -> Tensor:
        return tiles.as_rows(tensor, self.call.tiling.units * tensor.shape[-1])

    def _consecutive(self, matrix: Tensor, chunks: slice) -> Tensor:
        width = matrix.shape[1]
        token, chunk = self._kv_lanes * width, PARTITIONS * self._kv_lanes * width
        pattern = [[token, PARTITIONS], [chunk, tiles.length(chunks)], [1, width]]
        offset = chunks.start * chunk
        return matrix.ap(pattern, offset=offset, scalar_offset=self._first, indirect_dim=0)


class RunningSums:
    """Where each row's fp32 sums wait between steps. Cores that split the keys have a set each."""

    def __init__(self, call: Call, name: str, channels: int) -> None:
        tiling = call.tiling
        shape = tiling.blocks * tiling.lanes, tiling.height, tiling.units * tiling.tiles, channels
        if tiling.splits == 1:
            self._sets = [tiles.scratch(shape)]
        else:
            self._sets = [tiles.shared(f"{name}_{i}", shape) for i in range(tiling.splits)]
        self._own = self._sets[call.split]

    def blank(self) -> Tensor:
        return tiles.filled(self._own.shape[1:], 0.0)

    def load(self, number: Index) -> Tensor:
        return tiles.load(self._own[number])

    def store(self, number: Index, tile: Tensor) -> None:
        nisa.dma_copy(dst=self._own[number], src=tile)

    def complete(self) -> list[Tensor]:
        """All the sets, once no core adds to them any more."""
        if len(self._sets) > 1:
            tiles.wait_for_other_core(*self._sets)
        return self._sets
