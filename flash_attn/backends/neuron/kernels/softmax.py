"""The online softmax of Milakov and Gimelshein (2018), over a block's steps. Internal."""

from __future__ import annotations

import functools

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.operands import Rows, RunningSums
from flash_attn.backends.neuron.kernels.options import Call
from flash_attn.backends.neuron.kernels.scores import Tile, least_maximum
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values, look_up


class Softmax:
    """Views of a (height, tiles, channels + 2) tile: each row's state over the keys so far."""

    def __init__(self, state: Tensor) -> None:
        channels = state.shape[2] - 2
        self.total: Tensor = state[:, :, :channels] if channels else None
        self.row_sum = Values(state[:, :, channels])
        # The maximum, negated, as the exponential takes it.
        self.shift = Values(state[:, :, channels + 1])


class SoftmaxUpdate:
    """What one window does to a `Softmax`, tile by tile."""

    def __init__(self, old: Softmax) -> None:
        self._old = old
        self._shift, self._shrinkage, self._row_sum = (
            Values(tiles.empty(old.shift.tile.shape)) for _ in range(3)
        )

    def weights(self, index: int, scores: Tile, largest: Values, dtype: str) -> Tensor:
        old_shift, shift = self._old.shift.column(index), self._shift.column(index)
        nisa.tensor_scalar(
            shift, largest.tile, nl.multiply, -scores.factor, op1=nl.minimum, operand1=old_shift
        )
        nisa.activation(self._shrinkage.column(index), nl.exp, old_shift, scale=-1.0, bias=shift)
        weights = tiles.empty(scores.values.shape, dtype)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=scores.values,
            scale=scores.factor,
            bias=shift,
            reduce_op=nl.add,
            reduce_res=self._row_sum.column(index),
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        return weights

    def add(self, index: int, weighted_values: Tensor) -> None:
        total, shrinkage = self._old.total[:, index, :], self._shrinkage.column(index)
        nisa.scalar_tensor_tensor(total, total, nl.multiply, shrinkage, nl.add, weighted_values)

    def commit(self) -> None:
        tiles.multiply_by(self._old.row_sum.tile, self._shrinkage.tile)
        tiles.add_into(self._old.row_sum.tile, self._row_sum.tile)
        self._old.shift.assign(self._shift)


def clear(call: Call, sums: RunningSums, blocks: Index) -> None:
    """Gives so many blocks, in each lane, the state of having seen no key."""
    state = sums.blank()
    nisa.memset(dst=Softmax(state).shift.tile, value=-least_maximum(call))
    nl.fori_loop(0, blocks * call.tiling.lanes, lambda i: sums.store(i, state))


def merge(rows: Rows, parts: list[Softmax]) -> tuple[Values, Values, list[Values]]:
    """The shift and the sum of the cores' parts and the sink, and what each part shrinks by."""
    shifts, sink = [part.shift for part in parts], rows.call.options.sink
    if sink is not None:
        shifts.append(-look_up(sink, (rows.head, 1)))
    shift = functools.reduce(Values.at_most, shifts)
    shares = [(shift - each).activated(nl.exp) for each in shifts]
    sums = [share * part.row_sum for share, part in zip(shares, parts, strict=False)]
    row_sum = functools.reduce(Values.__add__, sums + shares[len(parts) :])
    return shift, row_sum, shares[: len(parts)]
