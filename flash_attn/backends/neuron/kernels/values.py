"""Arithmetic on small tiles, for positions and for statistics of rows. Internal."""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.tiling import PARTITIONS


class Values:
    """An fp32 (P, n) tile, where each operator is one instruction. One column broadcasts.

    Integers are exact up to 2**24. A comparison gives 1 or 0, which `&` and `|` combine.
    """

    def __init__(self, tile: Tensor) -> None:
        self.tile = tile if tile.dtype == nl.float32 else tiles.cast(tile, nl.float32)
        self.height, self.width = tile.shape

    @staticmethod
    def of(number: float) -> Values:
        return Values(tiles.filled((PARTITIONS, 1), float(number)))

    @staticmethod
    def counting(*pattern: tuple[int, int], down: int = 1, height: int = PARTITIONS) -> Values:
        """From 0, by `down` to the next partition and by each (step, count) within one."""
        steps, width = [list(axis) for axis in pattern or [(0, 1)]], 1
        for _, count in steps:
            width *= count
        tile = tiles.empty((height, width))
        nisa.iota(dst=tile, pattern=steps, channel_multiplier=down)
        return Values(tile)

    def __add__(self, other: Values | float) -> Values:
        return self if _is(other, 0) else self._apply(nl.add, other)

    def __sub__(self, other: Values | float) -> Values:
        return self if _is(other, 0) else self._apply(nl.subtract, other)

    def __rsub__(self, other: float) -> Values:
        return self._apply(nl.subtract, other, reverse=True)

    def __mul__(self, other: Values | float) -> Values:
        return self if _is(other, 1) else self._apply(nl.multiply, other)

    def __neg__(self) -> Values:
        return self * -1

    def __floordiv__(self, divisor: int) -> Values:
        """No engine divides, but the rounded product with the reciprocal is at most 1 too large."""
        if divisor == 1:
            return self
        nearest = Values(tiles.scaled(self.tile, 1 / divisor, nl.int32))
        return nearest - (nearest * divisor > self)

    def __lt__(self, other: Values | float) -> Values:
        return self._apply(nl.less, other)

    def __le__(self, other: Values | float) -> Values:
        return self._apply(nl.less_equal, other)

    def __gt__(self, other: Values | float) -> Values:
        return self._apply(nl.greater, other)

    def __ge__(self, other: Values | float) -> Values:
        return self._apply(nl.greater_equal, other)

    def equals(self, other: Values | float) -> Values:
        return self._apply(nl.equal, other)

    def at_least(self, other: Values | float) -> Values:
        return self._apply(nl.maximum, other)

    def at_most(self, other: Values | float) -> Values:
        return self._apply(nl.minimum, other)

    __and__, __or__ = __mul__, at_least

    def clip(self, least: Values | float, most: Values | float) -> Values:
        """Between numbers or single columns."""
        return self.fused(nl.minimum, most, nl.maximum, least)

    def fused(
        self,
        op0: Any,
        first: Values | float,
        op1: Any,
        second: Values | float,
        in_place: bool = False,
    ) -> Values:
        """Two operators for the cost of one, with numbers or single columns."""
        result = self.tile if in_place else tiles.empty(self.tile.shape)
        nisa.tensor_scalar(
            result, self.tile, op0, _operand(first), op1=op1, operand1=_operand(second)
        )
        return Values(result)

    def outside(self, least: Values | float, most: Values | float) -> Values:
        return (self < least) | (self > most)

    def ceil_div(self, divisor: int) -> Values:
        return -(-self // divisor)

    def replaced(self, where: Values, number: float) -> Values:
        width = max(self.width, where.width)
        result = tiles.cast(self.widened(width), nl.float32)
        chosen = tiles.cast(where.widened(width), nl.uint8)
        nisa.tensor_copy_predicated(dst=result, src=float(number), predicate=chosen)
        return Values(result)

    def activated(self, function: Any) -> Values:
        result = tiles.empty(self.tile.shape)
        nisa.activation(dst=result, op=function, data=self.tile)
        return Values(result)

    def reciprocal(self) -> Values:
        result = tiles.empty(self.tile.shape)
        nisa.reciprocal(dst=result, data=self.tile)
        return Values(result)

    def reduced(self, op: Any) -> Values:
        """Within each partition."""
        if self.width == 1:
            return self
        result = tiles.empty((self.height, 1))
        nisa.tensor_reduce(dst=result, op=op, data=self.tile, axis=1, keepdims=True)
        return Values(result)

    def transposed(self) -> Values:
        """The whole tile in every partition, one partition's values after another's."""
        return Values(in_every_partition(self.tile, PARTITIONS))

    def largest(self) -> Values:
        """Of the whole tile, in every partition."""
        return self.reduced(nl.maximum).transposed().reduced(nl.maximum)

    def top(self, height: int) -> Values:
        return Values(self.tile[:height, :])

    def column(self, index: int) -> Tensor:
        return self.tile[:, index : index + 1]

    def widened(self, width: int) -> Tensor:
        return self.tile if self.width == width else self.tile.broadcast(1, width)

    def along(self, channels: int) -> Tensor:
        """Repeated along a third axis."""
        return self.tile.expand_dim(2).broadcast(2, channels)

    def scalar(self) -> Index:
        """The first element."""
        return nisa.scalar_load(tiles.cast(self.tile[:1, :1], nl.int32))

    def assign(self, other: Values) -> None:
        """In place, which is how a value outlives an iteration of a loop on the device."""
        nisa.tensor_copy(dst=self.tile, src=other.widened(self.width))

    def _apply(self, op: Any, other: Values | float, reverse: bool = False) -> Values:
        if isinstance(other, Values) and self.width < other.width:
            return other._apply(op, self, not reverse)
        result = tiles.empty(self.tile.shape)
        if isinstance(other, Values) and other.width > 1:
            nisa.tensor_tensor(dst=result, data1=self.tile, data2=other.tile, op=op)
        else:
            nisa.tensor_scalar(result, self.tile, op, _operand(other), reverse0=reverse)
        return Values(result)


def _operand(value: Values | float) -> Tensor:
    return value.tile if isinstance(value, Values) else float(value)


def _is(operand: Values | float, number: int) -> bool:
    return not isinstance(operand, Values) and operand == number


def address(*terms: tuple[Values, int]) -> Tensor:
    """The int32 sum of each index times its stride, which fp32 could not hold."""
    width, total = max(index.width for index, _ in terms), None
    for index, stride in terms:
        term = tiles.cast(index.widened(width), nl.int32)
        if stride != 1:
            strides = tiles.empty(term.shape, nl.int32)
            nisa.iota(dst=strides, pattern=[[0, width]], offset=stride)  # spares the vector engine
            tiles.multiply_by(term, strides)
        if total is not None:
            nisa.tensor_tensor(dst=term, data1=term, data2=total, op=nl.add)
        total = term
    return total


def look_up(table: Tensor, *terms: tuple[Values, int]) -> Values:
    """The elements of a tensor in HBM at an `address`."""
    return Values(tiles.gather(tiles.as_rows(table, 1), address(*terms))[:, :, 0])


def in_every_partition(tile: Tensor, partitions: int) -> Tensor:
    """Flattens a tile into each partition, by way of HBM."""
    row = tiles.scratch((1, tile.size), tile.dtype)
    nisa.dma_copy(dst=row.reshape(tile.shape), src=tile)
    return tiles.load_everywhere(row, partitions)
