"""A step's scores, as both passes compute them. Internal.

Rows lie along the partitions and keys along the free axis. Without options, one instruction takes a
tile out of PSUM, scales or masks it, and finds its maximum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.bias import Bias
from flash_attn.backends.neuron.kernels.operands import Rows
from flash_attn.backends.neuron.kernels.options import Call
from flash_attn.backends.neuron.kernels.plan import Step
from flash_attn.backends.neuron.kernels.tiles import LOWEST, Tensor
from flash_attn.backends.neuron.kernels.values import Values, address, look_up
from flash_attn.backends.neuron.tiling import BANK

# With a smaller scale, a hidden product would not become a weight of zero.
LEAST_DEFERRED_SCALE = 2.0**-30
# The tensor engine runs so many PSUM banks ahead of the softmax.
BANKS_AHEAD = 3


def defers_scale(call: Call) -> bool:
    """Whether products can be masked as they are, and scaled only inside the exponential."""
    settings, bias = call.settings, call.options.bias
    adds = call.options.alibi_slopes is not None or (bias is not None and bias.dtype != nl.uint8)
    return not (adds or settings.softcap) and settings.scale >= LEAST_DEFERRED_SCALE


def least_maximum(call: Call) -> float:
    """Where a running maximum starts: finite, and far above a hidden score."""
    return LOWEST * min(call.settings.scale / 2, 1.0) if defers_scale(call) else LOWEST


class Tile(NamedTuple):
    """The scores are `values` times `factor`."""

    values: Tensor
    factor: float
    # Inside the softcap, if there is one.
    tanh: Tensor | None


class Scores:
    def __init__(self, call: Call, step: Step, rows: Rows) -> None:
        self._call, self._unmasked = call, step.unmasked
        self._rows, self._banks = rows, tiles.spans(step.width, BANK)
        settings, options, start = call.settings, call.options, step.start.top(rows.height)
        self.bias = None if options.bias is None else Bias(options.bias, rows, start)

        # These count from the window's first key.
        diagonal = rows.block.diagonal - start + rows.nth
        self._selects_range = step.masked and defers_scale(call) and not tiles.is_trainium1()
        is_bare = settings.plain and defers_scale(call)
        self._is_one_instruction = is_bare and (self._selects_range or not step.masked)
        if step.masked:
            self._begin = diagonal + settings.lower
            self._end = diagonal.fused(
                nl.add, settings.upper + 1, nl.minimum, rows.block.end - start
            )
        if options.alibi_slopes is not None or (step.masked and not self._selects_range):
            self._columns = Values.counting((1, step.width), down=0, height=rows.height).tile
        if options.alibi_slopes is not None:
            self._prepare_alibi(rows, diagonal)
        if settings.segmented:
            self._load_segments(rows, step)

    def tile(self, products: Tensor, index: int, columns: slice) -> Tile:
        """Of one bank."""
        return self._finish(products, index, columns, None, {})

    def whole_rows(
        self, q_t: list[Tensor], k_t: list[list[Tensor]]
    ) -> Iterator[tuple[Tile, Values]]:
        """For each tile of rows, the whole window's scores and each row's largest value."""
        rows = self._rows
        products = (
            tiles.dot(q_t, rows.span(index), k_t[rows.unit_of(index)], columns)
            for index in range(rows.tiles)
            for columns in self._banks
        )
        issued = tiles.ahead(products, BANKS_AHEAD)
        return tiles.ahead(self._whole_row(issued, index) for index in range(rows.tiles))

    def _whole_row(self, products: Iterator[Tensor], index: int) -> tuple[Tile, Values]:
        banks, height = self._banks, self._rows.height
        whole = tiles.empty((height, banks[-1].stop))
        # The vector engine carries a maximum from bank to bank, if it does nothing else between.
        maxima = Values(tiles.empty((height, 1 if self._is_one_instruction else len(banks))))
        for bank, columns in enumerate(banks):
            reduction = {"reduce_cmd": nisa.reduce_cmd.reset_reduce, "reduce_res": None}
            if self._is_one_instruction and bank > 0:
                reduction["reduce_cmd"] = nisa.reduce_cmd.reduce
            if not self._is_one_instruction or columns is banks[-1]:
                reduction["reduce_res"] = maxima.column(bank % maxima.width)
            tile = self._finish(next(products), index, columns, whole[:, columns], reduction)
        return tile._replace(values=whole), maxima.reduced(nl.maximum)

    def _finish(
        self,
        products: Tensor,
        index: int,
        columns: slice,
        target: Tensor | None,
        reduction: dict[str, Any],
    ) -> Tile:
        """With a `target`, the last instruction writes there, and does the `reduction`."""
        values, factor, tanh = self._with_options(products, index, columns)
        is_masked = columns.start >= self._unmasked
        predicates = list(self._predicates(index, columns, is_masked))
        masks = [None] * (is_masked and self._selects_range) + predicates
        for count, predicate in enumerate(masks, 1):
            is_final = count == len(masks) and target is not None
            result = target if is_final else tiles.empty(products.shape)
            keywords = reduction if is_final else {}
            if predicate is None:
                self._select_range(result, values, index, columns, keywords)
            else:
                nisa.select_reduce(result, predicate, values, -math.inf, **keywords)
            values = result
        if target is not None and not masks:
            nisa.tensor_scalar_reduce(target, values, nl.multiply, 1.0, nl.maximum, **reduction)
            values = target
        return Tile(values, factor, tanh)

    def _with_options(self, products: Tensor, index: int, columns: slice) -> Tile:
        settings, options = self._call.settings, self._call.options
        if defers_scale(self._call):
            return Tile(products, settings.scale, None)
        tanh = None
        if settings.softcap:
            tanh = tiles.empty(products.shape)
            nisa.activation(tanh, nl.tanh, products, scale=settings.scale / settings.softcap)
            scores = tiles.scaled(tanh, settings.softcap)
        else:
            scores = tiles.scaled(products, settings.scale)
        if options.alibi_slopes is not None:
            distances = tiles.empty(products.shape)
            shift = self._distance_at_start.column(index)
            nisa.activation(dst=distances, op=nl.abs, data=self._columns[:, columns], bias=shift)
            tiles.add_into(scores, distances, self._negated_slopes.column(index))
        if self.bias is not None and options.bias.dtype != nl.uint8:
            tiles.add_into(scores, self.bias.load(index, columns))
        return Tile(scores, 1.0, tanh)

    def _predicates(self, index: int, columns: slice, is_masked: bool) -> Iterator[Tensor]:
        """uint8 tiles that are 0 where a key is hidden."""
        if is_masked and not self._selects_range:
            keys = self._columns[:, columns]
            visible = tiles.empty(keys.shape, nl.uint8)
            nisa.tensor_scalar(visible, keys, nl.greater_equal, self._begin.column(index))
            end = self._end.column(index)
            nisa.scalar_tensor_tensor(visible, keys, nl.less, end, nl.multiply, visible)
            yield visible
        if self._call.settings.segmented:
            yield self._same_segment(index, columns)
        if self.bias is not None and self._call.options.bias.dtype == nl.uint8:
            yield self.bias.load(index, columns)

    def _select_range(
        self, result: Tensor, values: Tensor, index: int, columns: slice, reduction: dict[str, Any]
    ) -> None:
        tests = nl.greater_equal, nl.less, self._begin.column(index), self._end.column(index)
        nisa.range_select(
            result, values, *tests, range_start=columns.start, on_false_value=LOWEST, **reduction
        )

    def _prepare_alibi(self, rows: Rows, diagonal: Values) -> None:
        slopes, shift = self._call.options.alibi_slopes, self._call.options.alibi_shift
        heads = slopes.shape[-1]
        terms = (rows.head, 1), (rows.block.sequence, heads if slopes.size > heads else 0)
        self._negated_slopes, self._distance_at_start = -look_up(slopes, *terms), -diagonal
        if shift is not None:
            moved = tiles.load_everywhere(shift.reshape((1, 1)), rows.height)
            self._distance_at_start += Values(moved)

    def _load_segments(self, rows: Rows, step: Step) -> None:
        q_ids, k_ids = self._call.options.q_ids, self._call.options.k_ids
        _, padded, words = k_ids.shape
        self._q_ids = tiles.gather(tiles.as_rows(q_ids, words), address((rows.token, 1)))
        first = step.block.sequence.scalar() * padded + step.start.scalar()
        pattern = [[0, rows.height], [words, step.width], [1, words]]
        window = tiles.as_rows(k_ids, words).ap(pattern, scalar_offset=first, indirect_dim=0)
        self._k_ids = tiles.load(window)

    def _same_segment(self, index: int, columns: slice) -> Tensor:
        """By XOR, because a comparison would round both IDs to fp32 first."""
        height, _, words = self._k_ids.shape
        differences = [tiles.empty((height, tiles.length(columns)), nl.int32) for _ in range(words)]
        for word, difference in enumerate(differences):
            own = self._q_ids[:, index, word : word + 1]
            nisa.tensor_scalar(difference, self._k_ids[:, columns, word], nl.bitwise_xor, own)
        for difference in differences[1:]:
            nisa.tensor_tensor(differences[0], differences[0], difference, nl.bitwise_or)
        same = tiles.empty(differences[0].shape, nl.uint8)
        nisa.tensor_scalar(dst=same, data=differences[0], op0=nl.equal, operand0=0.0)
        return same
