"""The forward kernel, with the online softmax of Milakov and Gimelshein (2018). Internal."""

from __future__ import annotations

import math

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.scores import ScoreTerms, ScoreTile
from flash_attn.backends.neuron.kernels.tiles import KEY_BLOCK, PARTITIONS, Index, Tensor
from flash_attn.backends.neuron.settings import Settings

# Queries that stay on the chip together, so that a block of K and V is loaded once for them all.
QUERY_BLOCK = 4 * PARTITIONS
# A running maximum starts here rather than at -inf, whose difference from a hidden score is NaN.
LOWEST = -3.4028234663852886e38


class RunningSoftmax:
    """The maximum, sum and weighted values of up to 128 rows over the keys seen so far."""

    def __init__(self, rows: int, value_dim: int, sink: Tensor | None) -> None:
        self.row_max = tiles.filled((rows, 1), LOWEST)
        self.row_sum = tiles.filled((rows, 1), 0.0)
        self.total = tiles.filled((rows, value_dim), 0.0)
        if sink is not None:
            self._absorb(tiles.load_rows(sink, rows))

    def add(self, scores: Tensor, kept: Tensor | None, v_chunks: list[Tensor]) -> None:
        weights, correction = self._absorb(scores)
        if kept is not None:
            tiles.multiply_by(weights, kept)
        _rescale_and_add(self.total, correction, tiles.weighted_sum(weights, v_chunks))

    def store(self, out: Tensor, lse: Tensor, keep_scale: float) -> None:
        # A row without keys divides its zeros by 1, which also keeps the logarithm in its range.
        divisor = tiles.cast(self.row_sum, nl.float32)
        tiles.overwrite_where(divisor, 1.0, self.row_sum, nl.equal, 0.0)

        factor = tiles.empty(divisor.shape)
        nisa.reciprocal(dst=factor, data=divisor)
        nisa.tensor_scalar(dst=factor, data=factor, op0=nl.multiply, operand0=keep_scale)
        tiles.store_scaled(out, self.total, factor)

        log_sum = tiles.empty(divisor.shape)
        nisa.activation(dst=log_sum, op=nl.log, data=divisor)
        tiles.add_into(log_sum, self.row_max)
        tiles.overwrite_where(log_sum, -math.inf, self.row_sum, nl.equal, 0.0)
        nisa.dma_copy(dst=lse, src=log_sum)

    def _absorb(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Updates the maximum and sum. Returns the new weights, and what the old ones shrink by."""
        new_max, shift, correction, tile_sum = (tiles.empty(self.row_max.shape) for _ in range(4))
        nisa.tensor_reduce(dst=new_max, op=nl.maximum, data=scores, axis=1, keepdims=True)
        nisa.tensor_tensor(dst=new_max, data1=new_max, data2=self.row_max, op=nl.maximum)
        nisa.tensor_scalar(dst=shift, data=new_max, op0=nl.multiply, operand0=-1.0)
        nisa.activation(dst=correction, op=nl.exp, data=self.row_max, bias=shift)
        self.row_max = new_max

        weights = tiles.empty(scores.shape)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=scores,
            bias=shift,
            reduce_op=nl.add,
            reduce_res=tile_sum,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        _rescale_and_add(self.row_sum, correction, tile_sum)
        return weights, correction


def _rescale_and_add(total: Tensor, correction: Tensor, tile: Tensor) -> None:
    nisa.scalar_tensor_tensor(
        dst=total, data=total, op0=nl.multiply, operand0=correction, op1=nl.add, operand1=tile
    )


def flash_attention_forward(
    q_t: Tensor,
    k_t: Tensor,
    v: Tensor,
    sink: Tensor | None,
    row_limits: Tensor,
    slopes: Tensor | None,
    bias: Tensor | None,
    bias_slabs: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
    row_digits: Tensor | None,
    column_digits: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """`out` (units, members, Sq, Dv) and the fp32 LSE (units, members, Sq, 1)."""
    terms = ScoreTerms(
        row_limits, slopes, bias, bias_slabs, q_segments, k_segments, row_digits, column_digits
    )
    units, members, _, queries = q_t.shape
    _, keys, value_dim = v.shape
    out = nl.ndarray((units, members, queries, value_dim), dtype=v.dtype, buffer=nl.shared_hbm)
    lse = nl.ndarray((units, members, queries, 1), dtype=nl.float32, buffer=nl.shared_hbm)

    def attend_block(unit: Index, member: int, block: slice) -> None:
        head_sink = None if sink is None else sink[unit, member]
        resident = [
            (
                rows,
                tiles.load(q_t[unit, member, :, rows]),
                RunningSoftmax(tiles.length(rows), value_dim, head_sink),
            )
            for rows in tiles.spans(block.start, block.stop, PARTITIONS)
        ]
        for columns in tiles.spans(0, keys, KEY_BLOCK):
            if not settings.sees_any(block, columns):
                continue
            k_tile = tiles.load(k_t[unit, :, columns])
            v_chunks = tiles.load_chunks(v[unit], columns)
            for rows, q_tile, softmax in resident:
                if settings.sees_any(rows, columns):
                    tile = ScoreTile(settings, terms, unit, member, rows, columns)
                    scores, _ = tile.scores(q_tile, k_tile)
                    softmax.add(scores, tile.kept(), v_chunks)
        for rows, _, softmax in resident:
            softmax.store(out[unit, member, rows], lse[unit, member, rows], settings.keep_scale)

    def attend_unit(unit: Index) -> None:
        for member in range(members):
            for block in tiles.spans(0, queries, QUERY_BLOCK):
                attend_block(unit, member, block)

    tiles.for_each_unit(units, attend_unit)
    return out, lse
