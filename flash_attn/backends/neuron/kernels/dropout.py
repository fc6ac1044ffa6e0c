"""The dropout mask of csrc/core/dropout.h. Internal.

It is made of 32-bit products that wrap, and NKI does not say how a tile's integers overflow. So the
keys of rows and columns are hashed in 16-bit halves. Each element's product of two keys is long
multiplication on the tensor engine, with digits that are exact in bf16 and sums below 2**24.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from flash_attn._core.dropout import FIRST_MIXER, KEY_AXIS, POSITION_STEP, QUERY_AXIS, SECOND_MIXER
from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.options import Call
from flash_attn.backends.neuron.kernels.plan import Step
from flash_attn.backends.neuron.kernels.tiles import Tensor
from flash_attn.backends.neuron.kernels.values import Values, in_every_partition
from flash_attn.backends.neuron.tiling import PARTITIONS, ceil_div

HALF = 0xFFFF
# Eight hexadecimal digits of one key meet two bytes of the other.
DIGIT_PAIRS = 16


class Bits:
    """An integer (P, n) tile, where each operator is one instruction. One column broadcasts."""

    def __init__(self, tile: Tensor) -> None:
        self.tile = tile

    def __and__(self, other: Bits | int) -> Bits:
        return self._bitwise(nl.bitwise_and, other)

    def __or__(self, other: Bits | int) -> Bits:
        return self._bitwise(nl.bitwise_or, other)

    def __xor__(self, other: Bits | int) -> Bits:
        return self._bitwise(nl.bitwise_xor, other)

    def __lshift__(self, count: Bits | int) -> Bits:
        return self._bitwise(nl.left_shift, count)

    def __rshift__(self, count: Bits | int) -> Bits:
        return self._bitwise(nl.right_shift, count)

    def __add__(self, other: Bits) -> Bits:
        return self._elementwise(nl.add, other.tile)

    def __mul__(self, factor: int) -> Bits:
        return self._elementwise(nl.multiply, tiles.filled(self.tile.shape, factor, nl.uint32))

    def _bitwise(self, op: Any, other: Bits | int) -> Bits:
        operand = other.tile if isinstance(other, Bits) else other
        if isinstance(other, Bits) and other.tile.shape[1] > 1:
            return self._elementwise(op, operand)
        result = tiles.empty(self.tile.shape, self.tile.dtype)
        nisa.tensor_scalar(dst=result, data=self.tile, op0=op, operand0=operand)
        return Bits(result)

    def _elementwise(self, op: Any, other: Tensor) -> Bits:
        result = tiles.empty(self.tile.shape, self.tile.dtype)
        other = other if other.shape == result.shape else other.broadcast(1, result.shape[1])
        nisa.tensor_tensor(dst=result, data1=self.tile, data2=other, op=op)
        return Bits(result)


class Word(NamedTuple):
    """32 bits as two halves in uint32, so that no sum or product of halves overflows."""

    high: Bits
    low: Bits

    @staticmethod
    def of(tile: Tensor) -> Word:
        """From int32, or from fp32 that holds integers."""
        bits = Bits(tile if tile.dtype == nl.int32 else tiles.cast(tile, nl.int32))
        return Word(*(Bits(tiles.cast(half.tile, nl.uint32)) for half in (bits >> 16, bits & HALF)))

    def plus(self, other: Word) -> Word:
        low = self.low + other.low
        return Word((self.high + other.high + (low >> 16)) & HALF, low & HALF)

    def times(self, factor: int) -> Word:
        high, low = divmod(factor, 1 << 16)
        lows = self.low * low
        crossed = (self.low * high & HALF) + (self.high * low & HALF)
        return Word((crossed + (lows >> 16)) & HALF, lows & HALF)

    def absorbing(self, other: Word) -> Word:
        return Word(self.high ^ other.high, self.low ^ other.low).mixed()

    def mixed(self) -> Word:
        """MurmurHash3's finaliser."""
        high, low = Word(self.high, self.low ^ self.high).times(FIRST_MIXER)
        shifted = (high << 3 | low >> 13) & HALF
        high, low = Word(high ^ high >> 13, low ^ shifted).times(SECOND_MIXER)
        return Word(high, low ^ high)


class Dropout:
    """What all steps share."""

    def __init__(self, call: Call) -> None:
        self.call, seed, origin = call, _words(call.options.seed), call.options.origin
        self._origin = None if origin is None else _words(origin)
        self._states = []
        for axis in (QUERY_AXIS, KEY_AXIS):
            state = Word.of(tiles.filled((PARTITIONS, 1), axis, nl.int32))
            for word in seed:
                state = state.absorbing(word)
            self._states.append(state)

        pair = Values.counting(height=DIGIT_PAIRS)
        byte = pair >= 8
        shifts = (pair - byte * 8) * 4, byte * 8
        self._digit_shift, self._byte_shift = (Bits(tiles.cast(x.tile, nl.uint32)) for x in shifts)

    def mask(self, step: Step) -> Mask:
        """With c_n the n-th digit of the column key, r * c is the sum of c_n * (r << 4n).

        Each half of r << 4n is two bytes, which meet c_n and 256 * c_n.
        """
        tiling = self.call.tiling
        rows = self._keys(0, step, step.block.first_position, tiling.tiles * tiling.height)
        columns = self._keys(1, step, step.start, step.width)
        row_bytes = rows << self._digit_shift >> self._byte_shift
        digits = row_bytes & 255, row_bytes >> 16 & 255
        column_digits = (columns >> self._digit_shift & 15) << self._byte_shift
        exact = (tiles.cast(x.tile, nl.bfloat16) for x in (*digits, column_digits))
        return Mask(self.call.settings.drop_threshold, *exact)

    def _keys(self, axis: int, step: Step, first: Values, count: int) -> Bits:
        """(16, count or a few more): the keys from position `first` on, in each partition."""
        depth = ceil_div(count, PARTITIONS)
        sequence = self._coordinate(0, step.block.sequence)
        head = self._coordinate(1, step.lane)
        positions = self._coordinate(2 + axis, Values.counting((1, depth), down=depth) + first)
        state = self._states[axis].absorbing(sequence).absorbing(head)
        high, low = positions.times(POSITION_STEP).plus(state).mixed()
        return Bits(in_every_partition((high << 16 | low | 1).tile, DIGIT_PAIRS))

    def _coordinate(self, index: int, local: Values) -> Word:
        word = Word.of(local.tile)
        return word if self._origin is None else word.plus(self._origin[index])


class Mask(NamedTuple):
    """One step's."""

    threshold: int
    low_bytes: Tensor
    high_bytes: Tensor
    column_digits: Tensor

    def kept(self, rows: slice, columns: slice) -> Tensor:
        """1 where dropout keeps, and 0 where it drops."""
        digits = self.column_digits[:, columns]
        low, high = (
            tiles.contract([(x[:, rows], digits)]) for x in (self.low_bytes, self.high_bytes)
        )
        bits = tiles.cast(low, nl.int32)
        nisa.tensor_scalar(dst=bits, data=bits, op0=nl.right_shift, operand0=16)
        nisa.tensor_tensor(dst=bits, data1=bits, data2=high, op=nl.add)
        nisa.tensor_scalar(dst=bits, data=bits, op0=nl.bitwise_and, operand0=HALF)
        kept = tiles.empty(bits.shape)
        nisa.tensor_scalar(kept, bits, op0=nl.greater_equal, operand0=float(self.threshold))
        return kept


def _words(tensor: Tensor) -> list[Word]:
    tile = tiles.load_everywhere(tensor.reshape((1, tensor.size)))
    return [Word.of(tile[:, index : index + 1]) for index in range(tensor.size)]
