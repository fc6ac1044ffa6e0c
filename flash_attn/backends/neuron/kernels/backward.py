"""The backward kernel. Internal.

A block of keys stays on the chip while every query that sees it streams past, so dK and dV are
summed there, over all the members of the unit. dQ and the bias gradient are summed in fp32 in HBM.
One core does all of a unit's additions, in a fixed order, so the result is deterministic.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.scores import ScoreTerms, ScoreTile
from flash_attn.backends.neuron.kernels.tiles import KEY_BLOCK, PARTITIONS, Index, Tensor
from flash_attn.backends.neuron.settings import Settings


class KeyBlock:
    """Up to 512 keys and values on the chip, with the gradients they have gathered so far."""

    def __init__(self, k: Tensor, k_t: Tensor, v_t: Tensor, columns: slice) -> None:
        self.k_t, self.v_t = tiles.load(k_t[:, columns]), tiles.load(v_t[:, columns])
        self.k_chunks = tiles.load_chunks(k, columns)
        self.dk = [tiles.filled(chunk.shape, 0.0) for chunk in self.k_chunks]
        self.dv = [tiles.filled((chunk.shape[0], v_t.shape[0]), 0.0) for chunk in self.k_chunks]


def flash_attention_backward(
    q: Tensor,
    q_t: Tensor,
    k: Tensor,
    k_t: Tensor,
    v_t: Tensor,
    dout: Tensor,
    dout_t: Tensor,
    statistics: Tensor,
    row_limits: Tensor,
    slopes: Tensor | None,
    bias: Tensor | None,
    bias_slabs: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
    row_digits: Tensor | None,
    column_digits: Tensor | None,
    settings: Settings,
    with_dbias: bool,
) -> tuple[Tensor, ...]:
    """fp32 dQ, then dK and dV, and if asked each core's fp32 share of the bias gradient.

    `statistics` is fp32 (units, members, Sq, 2): minus the LSE, which is finite, and delta.
    """
    terms = ScoreTerms(
        row_limits, slopes, bias, bias_slabs, q_segments, k_segments, row_digits, column_digits
    )
    units, members, queries, _ = q.shape
    _, value_dim, keys = v_t.shape
    dq = nl.ndarray(q.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    dk = nl.ndarray(k.shape, dtype=k.dtype, buffer=nl.shared_hbm)
    dv = nl.ndarray((units, keys, value_dim), dtype=v_t.dtype, buffer=nl.shared_hbm)
    dbias = _zeroed_bias_gradient(bias) if with_dbias else None

    def visit_tile(tile: ScoreTile, block: KeyBlock) -> None:
        unit, member, rows = tile.unit, tile.member, tile.rows
        row_statistics = tiles.load(statistics[unit, member, rows])
        scores, tanh = tile.scores(tiles.load(q_t[unit, member, :, rows]), block.k_t)
        weights = tiles.empty(tile.shape)
        nisa.activation(dst=weights, op=nl.exp, data=scores, bias=row_statistics[:, 0:1])

        kept = tile.kept()
        dweights = tiles.contract(tiles.load(dout_t[unit, member, :, rows]), block.v_t)
        if kept is not None:
            dweights = _combine(dweights, nl.multiply, settings.keep_scale, kept)
        dscores = _combine(dweights, nl.subtract, row_statistics[:, 1:2], weights)
        if dbias is not None:
            _add_bias_gradient(tile.window_of(dbias[nl.program_id(0)]), dscores)
        if tanh is not None:
            tiles.multiply_by(dscores, _tanh_derivative(tanh))
        if kept is not None:
            tiles.multiply_by(weights, kept)

        _add_per_key(block.dv, weights, tiles.load(dout[unit, member, rows]))
        _add_per_key(block.dk, dscores, tiles.load(q[unit, member, rows]))
        dq_tile = tiles.weighted_sum(dscores, block.k_chunks)
        tiles.add_into_hbm(dq[unit, member, rows], dq_tile, settings.scale)

    def visit_block(unit: Index, columns: slice) -> None:
        block = KeyBlock(k[unit], k_t[unit], v_t[unit], columns)
        for member in range(members):
            for rows in tiles.spans(0, queries, PARTITIONS):
                if settings.sees_any(rows, columns):
                    visit_tile(ScoreTile(settings, terms, unit, member, rows, columns), block)
        for index, chunk in enumerate(tiles.spans(columns.start, columns.stop, PARTITIONS)):
            tiles.store_scaled(dk[unit, chunk], block.dk[index], settings.scale)
            tiles.store_scaled(dv[unit, chunk], block.dv[index], settings.keep_scale)

    def visit_unit(unit: Index) -> None:
        for member in range(members):
            tiles.clear(dq[unit, member])
        for columns in tiles.spans(0, keys, KEY_BLOCK):
            visit_block(unit, columns)

    tiles.for_each_unit(units, visit_unit)
    return (dq, dk, dv) if dbias is None else (dq, dk, dv, dbias)


def _combine(tile: Tensor, op: object, per_row: float | Tensor, factors: Tensor) -> Tensor:
    """op(tile, per_row) * factors."""
    result = tiles.empty(tile.shape)
    nisa.scalar_tensor_tensor(
        dst=result, data=tile, op0=op, operand0=per_row, op1=nl.multiply, operand1=factors
    )
    return result


def _tanh_derivative(tanh: Tensor) -> Tensor:
    derivative = _combine(tanh, nl.multiply, -1.0, tanh)
    nisa.tensor_scalar(dst=derivative, data=derivative, op0=nl.add, operand0=1.0)
    return derivative


def _add_per_key(totals: list[Tensor], weights: Tensor, per_query: Tensor) -> None:
    """totals += weights.T @ per_query, 128 keys to a tile."""
    narrow = tiles.cast(weights, per_query.dtype)
    for index, columns in enumerate(tiles.spans(0, weights.shape[1], PARTITIONS)):
        tiles.add_into(totals[index], tiles.contract(narrow[:, columns], per_query))


def _zeroed_bias_gradient(bias: Tensor) -> Tensor:
    # Units on different cores can share a slab, and cores cannot add to one address safely.
    dbias = nl.ndarray((nl.num_programs(0), *bias.shape), dtype=nl.float32, buffer=nl.shared_hbm)
    nl.fori_loop(0, bias.shape[0], lambda slab: tiles.clear(dbias[nl.program_id(0), slab]))
    return dbias


def _add_bias_gradient(window: Tensor, dscores: Tensor) -> None:
    """Sums a tile over the axes along which the bias is broadcast, and adds it to `window`."""
    height, width = dscores.shape
    if window.shape[1] != width:
        per_row = tiles.empty((height, 1))
        nisa.tensor_reduce(dst=per_row, op=nl.add, data=dscores, axis=1, keepdims=True)
        dscores = per_row
    if window.shape[0] != height:
        dscores = tiles.contract(tiles.filled((height, 1), 1.0), dscores)
    tiles.add_into_hbm(window, dscores)
