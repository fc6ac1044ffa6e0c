"""The forward kernel, with the online softmax of Milakov and Gimelshein (2018). Internal.

It is the decode kernel too: a block of few queries makes one tile of a whole group's heads, and its
windows are read from the cache, through the page table if there is one.
"""

from __future__ import annotations

import functools
import math

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import loops, tiles
from flash_attn.backends.neuron.kernels.dropout import Dropout
from flash_attn.backends.neuron.kernels.operands import Rows, RunningSums, Window
from flash_attn.backends.neuron.kernels.options import Call, Options
from flash_attn.backends.neuron.kernels.plan import Block, Plan, Step
from flash_attn.backends.neuron.kernels.scores import Scores, Tile, least_maximum
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values, look_up
from flash_attn.backends.neuron.settings import Settings
from flash_attn.backends.neuron.tiling import BANK

# The tensor engine runs so many PSUM banks ahead of the softmax.
BANKS_AHEAD = 3


class Softmax:
    """Views of a (height, tiles, Dv + 2) tile: each row's state over the keys seen so far."""

    def __init__(self, state: Tensor) -> None:
        channels = state.shape[2] - 2
        self.total = state[:, :, :channels]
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


def flash_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
    leftpad_k: Tensor | None,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    q_ids: Tensor | None,
    k_ids: Tensor | None,
    sink: Tensor | None,
    seed: Tensor | None,
    origin: Tensor | None,
    alibi_shift: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE."""
    call = Call(settings, Options.among(locals()))
    *batch, length, heads, _ = q.shape
    out = tiles.shared("out", (*batch, length, heads, settings.value_dim), q.dtype)
    lse = tiles.shared("lse", (*batch, heads, length))
    plan, sums = Plan(call), RunningSums(call, settings.value_dim + 2)
    dropout = None if seed is None else Dropout(call)
    if call.ragged:
        loops.fill(out, plan.outside_blocks(0.0))
        loops.fill(lse, plan.outside_blocks(-math.inf))

    def attend(step: Step) -> None:
        state = sums.load(step.number)
        _attend(call, step, Softmax(state), q, k, v, dropout)
        sums.store(step.number, state)

    def finish(block: Block, lane: Values, number: Index) -> None:
        parts = [Softmax(tiles.load(each[number])) for each in complete]
        _store_results(Rows(call, block, lane), parts, out, lse)

    _start(call, sums)
    plan.for_each_step(attend)
    complete = sums.complete()
    plan.for_each_block(finish)
    return out, lse


def _start(call: Call, sums: RunningSums) -> None:
    state = sums.blank()
    nisa.memset(dst=Softmax(state).shift.tile, value=-least_maximum(call))
    nl.fori_loop(0, call.tiling.blocks * call.tiling.lanes, lambda i: sums.store(i, state))


def _attend(
    call: Call,
    step: Step,
    softmax: Softmax,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: Dropout | None,
) -> None:
    rows, window = Rows(call, step.block, step.lane), Window(call, step)
    scores, mask = Scores(call, step, rows), dropout.mask(step) if dropout else None
    q_t, values = tiles.channels_first(rows.load(q)), window.load(v)
    k_t = window.channels_first(window.load_keys(k))
    banks, update = tiles.spans(step.width, BANK), SoftmaxUpdate(softmax)
    products = tiles.ahead(
        (
            tiles.dot(q_t, rows.span(index), k_t[rows.unit_of(index)], columns)
            for index in range(rows.tiles)
            for columns in banks
        ),
        BANKS_AHEAD,
    )
    scored_rows = (scores.row(products, index) for index in range(rows.tiles))
    for index, scored in enumerate(tiles.ahead(scored_rows)):
        weights = update.weights(index, *scored, v.dtype)
        if mask is not None:
            for columns in banks:
                tiles.multiply_by(weights[:, columns], mask.kept(rows.span(index), columns))
        update.add(index, tiles.weighted_sum(weights, values[:, :, rows.unit_of(index), :], index))
    update.commit()


def _store_results(rows: Rows, parts: list[Softmax], out: Tensor, lse: Tensor) -> None:
    """Merges the cores' parts and the sink, which is a key whose value is zero."""
    shifts, sink = [part.shift for part in parts], rows.call.options.sink
    if sink is not None:
        shifts.append(-look_up(sink, (rows.head, 1)))
    shift = functools.reduce(Values.at_most, shifts)
    shares = [(shift - each).activated(nl.exp) for each in shifts]
    sums = [share * part.row_sum for share, part in zip(shares, parts, strict=False)]
    row_sum = functools.reduce(Values.__add__, sums + shares[len(parts) :])

    # A row without keys divides its zeros by 1, which also keeps the logarithm in its range.
    keyless = row_sum.equals(0)
    divisor = (row_sum + keyless).replaced(rows.block.spoiled, math.nan)
    log_sum = (divisor.activated(nl.log) - shift).replaced(keyless > rows.block.spoiled, -math.inf)
    rows.store_statistic(lse, log_sum)

    inverse = tiles.empty(divisor.tile.shape)
    nisa.reciprocal(dst=inverse, data=divisor.tile)
    factors = [share * Values(inverse) * rows.call.settings.keep_scale for share in shares]
    result = tiles.empty(parts[0].total.shape, out.dtype)
    for index in rows.stored:
        total, factor = parts[0].total[:, index, :], factors[0].column(index)
        for part, other in zip(parts[1:], factors[1:], strict=False):
            total, factor = tiles.scaled(total, factor), 1.0
            tiles.add_into(total, part.total[:, index, :], other.column(index))
        nisa.activation(dst=result[:, index, :], op=nl.copy, data=total, scale=factor)
    rows.store(out, result)
