"""Weighs a ring's blocks in rows whose LSE is too large to hold the logarithm of a count.

A backend gives no more than that LSE, so such a block's maximum and sum are found again in plain
PyTorch. The host must read the LSE to know when.
"""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor

from flash_attn._problem import Problem
from flash_attn.backends.tiled.softmax import is_coarse
from flash_attn.backends.tiled.tiles import Tiling

Scored = tuple[Tensor, Tensor, Problem]  # a block's q, k and problem


class CoarseRows:
    """Once a row has a coarse block, the ring counts each row's LSE from an origin of its own."""

    def __init__(self) -> None:
        self._origin: Tensor | None = None
        self._rest: Tensor | None = None

    def rebase(self, lse: Tensor, rows: slice, part_lse: Tensor, block: Scored) -> Tensor:
        """Moves `lse` to the origin that suits this block too, and gives the block's from there."""
        coarse = is_coarse(part_lse)
        high, low = torch.zeros_like(part_lse), part_lse
        if coarse.any():
            row_max, log_sum = _split_lse(*block)
            high, low = row_max.where(coarse, high), log_sum.where(coarse, low)
            if self._origin is None:
                self._origin = torch.zeros_like(lse)
        if self._origin is None:
            return part_lse
        origin, rest = self._origin[:, :, rows], lse[:, :, rows]
        moved = high.where(part_lse > origin + rest, origin)
        rest.copy_(_shifted(rest, origin - moved))
        origin.copy_(moved)
        return _shifted(low, high - moved)

    def finish(self, lse: Tensor) -> Tensor:
        """The LSE from 0, after the last block."""
        if self._origin is None:
            return lse
        self._rest = lse
        return self._origin + lse

    def localise(
        self, rows: slice, dout: Tensor, dlse: Tensor | None, lse: Tensor, block: Scored
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """What a block's backward gets in place of these rows' own.

        A backend scales a coarse row's weights to a sum of 1, so its gradients carry the block's
        share of the row instead.
        """
        if self._origin is None or self._rest is None:
            return dout, dlse, lse
        origin, rest = self._origin[:, :, rows], self._rest[:, :, rows]
        if not (coarse := origin != 0).any():
            return dout, dlse, lse
        row_max, log_sum = _split_lse(*block)
        share = _shifted(log_sum - rest, row_max - origin).exp().where(coarse, 1.0)
        return (
            (dout * share.mT[..., None]).to(dout.dtype),
            None if dlse is None else dlse * share,
            (row_max + log_sum).where(coarse, lse),
        )


def _shifted(lse: Tensor, shift: Tensor) -> Tensor:
    """A row without keys stays so, even if the shift has overflowed."""
    return lse.where(lse == -inf, lse + shift)


def _split_lse(q: Tensor, k: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    """Each row's greatest score, and the LSE from there."""
    tiling, terms = Tiling(q, k, problem), []
    with torch.autocast(q.device.type, enabled=False):
        for rows in tiling.row_blocks():
            softmax = tiling.softmax(rows, tiling.queries(q, rows) * problem.scale, k, None)
            terms.append(torch.cat((softmax.row_max, softmax.row_sum.log()), 3))
    row_max, log_sum = torch.cat(terms, 2).unbind(3)
    return row_max, log_sum
