"""One tile of scores and of the dropout mask, as both passes compute them. Internal.

Queries lie along the partitions and keys along the free axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.settings import Settings


@dataclass(frozen=True)
class ScoreTerms:
    """The options of a call, in HBM. Those that it does not use are None."""

    # fp32 (units, Sq, 3): a row's first visible key, its first hidden one, and minus its diagonal.
    row_limits: Tensor
    # fp32 (units, members, Sq, 1), negated.
    slopes: Tensor | None
    # (slabs, Sq or 1, Sk or 1), float or a uint8 mask.
    bias: Tensor | None
    # int32 (units, members, 1, 1): each head's slab.
    bias_slabs: Tensor | None
    # int32 (units, Sq, words) and (units, words, Sk).
    q_segments: Tensor | None
    k_segments: Tensor | None
    # bf16 (units, members, 2, 16, Sq) and (units, members, 16, Sk): see `Terms._digits`.
    row_digits: Tensor | None
    column_digits: Tensor | None


@dataclass(frozen=True)
class ScoreTile:
    """Where a tile lies in the scores of one query head."""

    settings: Settings
    terms: ScoreTerms
    unit: Index
    member: int
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return tiles.length(self.rows), tiles.length(self.columns)

    def scores(self, q_t: Tensor, k_t: Tensor) -> tuple[Tensor, Tensor | None]:
        """fp32 scores, -inf where hidden, and the tanh inside the softcap if there is one."""
        scale, softcap = self.settings.scale, self.settings.softcap
        products = tiles.contract(q_t, k_t)
        scores, tanh = tiles.empty(self.shape), None
        if softcap:
            tanh = tiles.empty(self.shape)
            nisa.activation(dst=tanh, op=nl.tanh, data=products, scale=scale / softcap)
            nisa.tensor_scalar(dst=scores, data=tanh, op0=nl.multiply, operand0=softcap)
        else:
            nisa.tensor_scalar(dst=scores, data=products, op0=nl.multiply, operand0=scale)

        self._add_alibi(scores)
        self._apply_bias(scores)
        self._hide_other_segments(scores)
        self._hide_outside_limits(scores)
        return scores, tanh

    def kept(self) -> Tensor | None:
        """1.0 where dropout keeps and 0.0 where it drops; None without dropout.

        The random bits are the top half of row key * column key, modulo 2**32. NKI does not say
        how integers overflow, so the product is long multiplication on the tensor engine, in
        sums below 2**24 that fp32 holds exactly.
        """
        row_digits, column_digits = self.terms.row_digits, self.terms.column_digits
        if row_digits is None or column_digits is None:
            return None
        columns = tiles.load(column_digits[self.unit, self.member, :, self.columns])
        rows = row_digits[self.unit, self.member, :, :, self.rows]
        low, high = (tiles.contract(tiles.load(rows[half]), columns) for half in range(2))
        bits = tiles.cast(low, nl.int32)
        nisa.tensor_scalar(dst=bits, data=bits, op0=nl.right_shift, operand0=16)
        nisa.tensor_tensor(dst=bits, data1=bits, data2=high, op=nl.add)
        nisa.tensor_scalar(dst=bits, data=bits, op0=nl.bitwise_and, operand0=0xFFFF)
        kept = tiles.empty(self.shape)
        threshold = float(self.settings.drop_threshold)
        nisa.tensor_scalar(dst=kept, data=bits, op0=nl.greater_equal, operand0=threshold)
        return kept

    def window_of(self, slabs: Tensor) -> Tensor:
        """This tile's part of a tensor shaped like the bias, with its broadcast axes left at 1."""
        assert self.terms.bias_slabs is not None
        slab = nisa.scalar_load(tiles.load(self.terms.bias_slabs[self.unit, self.member]))
        rows = self.rows if slabs.shape[1] > 1 else slice(0, 1)
        columns = self.columns if slabs.shape[2] > 1 else slice(0, 1)
        return slabs[slab, rows, columns]

    def _add_alibi(self, scores: Tensor) -> None:
        if self.terms.slopes is None:
            return
        limits = tiles.load(self.terms.row_limits[self.unit, self.rows, :])
        slope = tiles.load(self.terms.slopes[self.unit, self.member, self.rows])
        distances = tiles.empty(self.shape)
        nisa.activation(dst=distances, op=nl.abs, data=self._positions(), bias=limits[:, 2:3])
        tiles.add_into(scores, distances, slope)

    def _apply_bias(self, scores: Tensor) -> None:
        if self.terms.bias is None:
            return
        height, width = self.shape
        bias = tiles.load_rows(self.window_of(self.terms.bias), height)
        if bias.shape[1] != width:
            bias = bias.broadcast(1, width)
        if bias.dtype == nl.uint8:
            tiles.overwrite_where(scores, -math.inf, bias, nl.equal, 0.0)
        else:
            nisa.tensor_tensor(dst=scores, data1=scores, data2=bias, op=nl.add)

    def _hide_other_segments(self, scores: Tensor) -> None:
        q_segments, k_segments = self.terms.q_segments, self.terms.k_segments
        if q_segments is None or k_segments is None:
            return
        q_ids = tiles.load(q_segments[self.unit, self.rows, :])
        for word in tiles.spans(0, q_ids.shape[1], 1):
            ids = tiles.load_rows(k_segments[self.unit, word, self.columns], self.shape[0])
            # A comparison would round both IDs to fp32 first.
            nisa.tensor_scalar(dst=ids, data=ids, op0=nl.bitwise_xor, operand0=q_ids[:, word])
            tiles.overwrite_where(scores, -math.inf, ids, nl.not_equal, 0.0)

    def _hide_outside_limits(self, scores: Tensor) -> None:
        if self.settings.sees_all(self.rows, self.columns):
            return
        limits = tiles.load(self.terms.row_limits[self.unit, self.rows, :])
        positions = self._positions()
        tiles.overwrite_where(scores, -math.inf, positions, nl.less, limits[:, 0:1])
        tiles.overwrite_where(scores, -math.inf, positions, nl.greater_equal, limits[:, 1:2])

    def _positions(self) -> Tensor:
        positions = tiles.empty(self.shape)
        nisa.iota(dst=positions, pattern=[[1, self.shape[1]]], offset=self.columns.start)
        return positions
