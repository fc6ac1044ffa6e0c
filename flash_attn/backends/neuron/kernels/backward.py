"""The backward kernel. Internal.

It takes the forward's steps. Within one, dK and dV are summed in PSUM over all the tiles of a unit,
and dQ over a span of keys. Between steps all sums wait in HBM, in fp32. No two cores add to one sum
and the order is fixed, so the result is deterministic.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import coarse, loops, tiles
from flash_attn.backends.neuron.kernels.dropout import Dropout
from flash_attn.backends.neuron.kernels.operands import Rows, RunningSums, Window
from flash_attn.backends.neuron.kernels.options import Call, Options
from flash_attn.backends.neuron.kernels.plan import Block, Plan, Step
from flash_attn.backends.neuron.kernels.scores import Scores
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values
from flash_attn.backends.neuron.settings import Settings
from flash_attn.backends.neuron.tiling import BANK, PARTITIONS

# Each tile's weights and their gradients stay on the chip for so many bytes of keys at a time.
SPAN_BYTES = 2048


class RowState(coarse.Normaliser):
    """Views of a (height, tiles, D + 3) tile."""

    def __init__(self, state: Tensor) -> None:
        super().__init__(state)
        channels = state.shape[2] - 3
        self.dq, self.delta = state[:, :, :channels], Values(state[:, :, channels])


class Tensors(NamedTuple):
    """What the steps read and add to, in HBM."""

    dout: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    # fp32 (tokens, KV heads, D + Dv): dK and dV, unscaled.
    key_sums: Tensor
    dbias: Tensor | None


def flash_attention_backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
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
    with_dbias: bool,
) -> tuple[Tensor, ...]:
    """dQ, dK, dV and delta, and if asked each core's fp32 share of the bias gradient."""
    call = Call(settings, Options.among(locals()))
    likes = {"dq": q, "dk": k, "dv": v, "delta": lse}
    dq, dk, dv, delta = (tiles.shared(name, x.shape, x.dtype) for name, x in likes.items())
    plan, row_sums = Plan(call), RunningSums(call, "row_sums", settings.head_dim + 3)
    dropout = None if seed is None else Dropout(call)

    shape = settings.keys.tokens, settings.keys.heads, settings.head_dim + settings.value_dim
    key_sums = [tiles.shared(f"key_sums_{i}", shape) for i in range(call.tiling.sharers)]
    # Heads on different cores can share a bias, and two cores cannot add to one sum.
    owners = range(call.cores if with_dbias else 0)
    dbias = [tiles.shared(f"dbias_{core}", call.options.bias.shape) for core in owners]
    blank = plan.outside_blocks(0.0)
    for tensor in (*key_sums, *dbias, *((dq, delta) if call.ragged else ())):
        loops.fill(tensor, blank)
    own_sums = key_sums[call.core % len(key_sums)]
    tensors = Tensors(dout, q, k, v, own_sums, dbias[call.core] if dbias else None)

    def start(block: Block, lane: Values, number: Index) -> None:
        rows, state = Rows(call, block, lane), row_sums.blank()
        _prepare_rows(rows, RowState(state), dout, dlse, out, lse)
        rows.store_statistic(delta, RowState(state).delta)
        row_sums.store(number, state)

    def differentiate(step: Step) -> None:
        state = row_sums.load(step.number)
        Differentiation(call, step, RowState(state), tensors, dropout).run()
        row_sums.store(step.number, state)

    def finish(block: Block, lane: Values, number: Index) -> None:
        rows = Rows(call, block, lane)
        total = _sum([RowState(tiles.load(each[number])).dq for each in complete])
        factor = Values.of(settings.scale).replaced(block.spoiled, math.nan).top(rows.height)
        rows.store(dq, tiles.scaled(total, factor.tile, dq.dtype))

    plan.for_each_block(start)
    coarse.refine(plan, row_sums, q, k, lse)
    plan.for_each_step(differentiate)
    complete = row_sums.complete()
    plan.for_each_block(finish)
    _store_key_gradients(settings, key_sums, dk, dv)
    return dq, dk, dv, delta, *dbias


def _prepare_rows(
    rows: Rows, state: RowState, dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    products = tiles.empty((rows.height, rows.tiles, out.shape[-1]))
    nisa.tensor_tensor(dst=products, data1=rows.load(dout), data2=rows.load(out), op=nl.multiply)
    delta = Values(tiles.empty((rows.height, rows.tiles)))
    nisa.tensor_reduce(dst=delta.tile, op=nl.add, data=products, axis=2)
    delta = delta if dlse is None else delta - rows.load_statistic(dlse)

    # A row without keys, or one that only fills a tile, gets weights and gradients of zero.
    log_sum = rows.load_statistic(lse)
    idle = log_sum.equals(-math.inf) | rows.padding
    spoiled = rows.block.spoiled
    state.delta.assign(delta.replaced(idle, 0).replaced(spoiled, math.nan))
    state.shift.assign((-log_sum).replaced(idle, -math.inf).replaced(spoiled, math.nan))
    nisa.memset(dst=state.factor.tile, value=1.0)


class Differentiation:
    """One step.

    The scores' gradients lack their row's factor, which would cost a pass of the vector engine. So
    it goes into dQ's sum, and into the Q that makes dK.
    """

    def __init__(
        self, call: Call, step: Step, state: RowState, tensors: Tensors, dropout: Dropout | None
    ) -> None:
        self.call, self.width, self.state, self.tensors = call, step.width, state, tensors
        self.rows = rows = Rows(call, step.block, step.lane)
        self.window = window = Window(call, step)
        self.scores, self.mask = Scores(call, step, rows), dropout.mask(step) if dropout else None
        self.q, self.dout = rows.load(tensors.q), rows.load(tensors.dout)
        self.q_t, self.dout_t = tiles.channels_first(self.q), tiles.channels_first(self.dout)
        for index in range(rows.tiles):
            tile = self.q[:, index, :]
            tiles.copy_on_scalar_engine(tile, tile, state.factor.column(index))
        self.k = window.load(tensors.k)
        self.k_t = window.channels_first(self.k)
        self.v_t = window.channels_first(window.load(tensors.v))

    def run(self) -> None:
        for keys in tiles.spans(self.width, SPAN_BYTES // self.call.settings.itemsize):
            chunks = slice(keys.start // PARTITIONS, keys.stop // PARTITIONS)
            sums = self.window.load(self.tensors.key_sums, chunks)
            for unit in range(self.call.tiling.units):
                self._visit(unit, keys, self.k[:, chunks, unit, :], sums[:, :, unit, :])
            self.window.store(self.tensors.key_sums, chunks, sums)

    def _visit(self, unit: int, keys: slice, k: Tensor, sums: Tensor) -> None:
        indices, shape = self.rows.of_unit(unit), (self.rows.height, tiles.length(keys))
        weights = {index: tiles.empty(shape, k.dtype) for index in indices}
        dscores = {index: tiles.empty(shape, k.dtype) for index in indices}
        banks = tiles.spans(tiles.length(keys), BANK)
        columns = [slice(keys.start + bank.start, keys.start + bank.stop) for bank in banks]
        products = tiles.ahead(self._products(index, each) for index in indices for each in columns)

        def differentiate(index: int) -> int:
            for bank, each in zip(banks, columns, strict=True):
                results = weights[index][:, bank], dscores[index][:, bank]
                self._tile(index, each, *next(products), *results)
            return index

        for index in tiles.ahead(map(differentiate, indices)):
            dq, factor = self.state.dq[:, index, :], self.state.factor.column(index)
            tiles.add_into(dq, tiles.weighted_sum(dscores[index], k, index), factor)
        head_dim = k.shape[2]
        for chunk, span in enumerate(tiles.spans(tiles.length(keys), PARTITIONS)):
            dk = tiles.contract((dscores[i][:, span], self.q[:, i, :]) for i in indices)
            dv = tiles.contract((weights[i][:, span], self.dout[:, i, :]) for i in indices)
            tiles.add_into(sums[:, chunk, :head_dim], dk)
            tiles.add_into(sums[:, chunk, head_dim:], dv)

    def _products(self, index: int, columns: slice) -> tuple[Tensor, Tensor]:
        """Q.K and dO.V, in PSUM."""
        rows, unit = self.rows.span(index), self.rows.unit_of(index)
        products = tiles.dot(self.q_t, rows, self.k_t[unit], columns)
        return products, tiles.dot(self.dout_t, rows, self.v_t[unit], columns)

    def _tile(
        self,
        index: int,
        columns: slice,
        products: Tensor,
        dweights: Tensor,
        weights: Tensor,
        dscores: Tensor,
    ) -> None:
        """Writes the last two in the inputs' dtype, rounded once."""
        dbias = self.tensors.dbias
        values, scale, tanh = self.scores.tile(products, index, columns)
        exact = tiles.empty(weights.shape)
        state = self.state
        shift, factor, delta = (x.column(index) for x in (state.shift, state.factor, state.delta))
        nisa.activation(dst=exact, op=nl.exp, data=values, scale=scale, bias=shift)

        if self.mask is None:
            tiles.copy_on_scalar_engine(weights, exact, factor)
        else:
            kept = self.mask.kept(self.rows.span(index), columns)
            _combine(weights, exact, nl.multiply, factor, kept)
            dweights = _combine(kept, dweights, nl.multiply, self.call.settings.keep_scale, kept)
        if dbias is None and tanh is None:
            _combine(dscores, dweights, nl.subtract, delta, exact)
            return
        gradient = Values(_combine(exact, dweights, nl.subtract, delta, exact))
        if self.scores.bias is not None and dbias is not None:
            self.scores.bias.add_gradient(
                dbias, index, columns, tiles.scaled(gradient.tile, factor)
            )
        if tanh is not None:
            gradient = gradient * (1 - Values(tanh) * Values(tanh))
        tiles.copy_on_scalar_engine(dscores, gradient.tile)


def _combine(
    result: Tensor, tile: Tensor, op: object, per_row: float | Tensor, factors: Tensor
) -> Tensor:
    """result = op(tile, per_row) * factors."""
    nisa.scalar_tensor_tensor(
        dst=result, data=tile, op0=op, operand0=per_row, op1=nl.multiply, operand1=factors
    )
    return result


def _sum(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        tiles.add_into(parts[0], part)
    return parts[0]


def _store_key_gradients(settings: Settings, sums: list[Tensor], dk: Tensor, dv: Tensor) -> None:
    tiles.wait_for_other_core(*sums)
    tokens, heads, channels = sums[0].shape
    results = (
        (dk, slice(0, settings.head_dim), settings.scale),
        (dv, slice(settings.head_dim, channels), settings.keep_scale),
    )

    def store(piece: Callable[[Tensor], Tensor]) -> None:
        total = _sum([tiles.load(piece(tiles.as_rows(each, channels))) for each in sums])
        for result, span, factor in results:
            rounded = tiles.scaled(total[:, :, span], factor, result.dtype)
            nisa.dma_copy(dst=piece(tiles.as_rows(result, tiles.length(span))), src=rounded)

    loops.sweep(tokens * heads, channels, store)
