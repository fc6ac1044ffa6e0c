"""Where each token lies in its sequence, worked out on the device. Internal.

Tokens are (B, S). A packed call has B = 1, and the kernels see it as one long masked sequence.
"""

from __future__ import annotations

import math

from flash_attn.backends.neuron.framework import Array, Framework


class Side:
    """The queries or the keys of a call."""

    def __init__(
        self, framework: Framework, shape: tuple[int, int], offsets: Array, lengths: Array
    ) -> None:
        """`offsets` and `lengths` are the call's cu_seqlens and seqused, and may be None."""
        self.xp = xp = framework.xp
        batch, self.rows = shape
        self.packed = offsets is not None
        self.ragged = self.packed or lengths is not None
        tokens = xp.broadcast_to(framework.arange(self.rows), shape)

        if self.packed:
            ordered = (offsets[1:] >= offsets[:-1]).all()
            self.corrupt = ~(ordered & (offsets[0] >= 0) & (offsets[-1] <= self.rows))
            offsets = xp.clip(offsets, 0, self.rows)
            self.starts, capacities = offsets[:-1], offsets[1:] - offsets[:-1]
            following = xp.searchsorted(offsets, tokens[0], side="right")
            self.sequence = xp.clip(following - 1, 0, len(capacities) - 1)[None]
        else:
            self.corrupt = False
            entries = framework.arange(batch)
            self.starts, capacities = xp.zeros_like(entries), xp.full_like(entries, self.rows)
            self.sequence = xp.broadcast_to(entries[:, None], shape)

        lengths = capacities if lengths is None else lengths
        self.possible = (lengths >= 0) & (lengths <= capacities)
        self.lengths = lengths * self.possible
        self.position = tokens - self.starts[self.sequence]
        self.owned = (self.position >= 0) & (self.position < capacities[self.sequence])
        self.used = self.owned & (self.position < self.lengths[self.sequence])

    def holds_any(self, flags: Array) -> Array:
        """For each packed sequence, whether one of its used tokens is flagged."""
        counts = self.xp.cumsum((flags & self.used)[0], 0)
        counts = self.xp.concatenate([self.xp.zeros_like(counts[:1]), counts])
        return counts[self.starts + self.lengths] > counts[self.starts]


class Sequences:
    """Keeps what is wrong with one sequence from reaching the others.

    The kernels hide a key by giving it a weight of zero, which would not cancel a NaN. So they get
    zeros for unused tokens and for spoiled sequences: those with an impossible length and, when
    packed, those that hold a NaN or an infinity. A spoiled sequence's results are made NaN.
    """

    def __init__(self, queries: Side, keys: Side) -> None:
        self.xp, self.queries, self.keys = queries.xp, queries, keys
        self.ragged = queries.ragged or keys.ragged
        self.corrupt = queries.corrupt | keys.corrupt
        self.spoiled = ~(queries.possible & keys.possible) | self.corrupt

    def inspect(self, side: Side, *arrays: Array) -> None:
        """Spoils each packed sequence that is not finite in one of these (B, S, H, D) arrays."""
        for x in arrays if side.packed else ():
            finite = self.xp.isfinite(x).reshape(1, side.rows, -1).all(-1)
            self.spoiled = self.spoiled | side.holds_any(~finite)

    def active(self, side: Side) -> Array:
        return side.used & ~self.spoiled[side.sequence]

    def cleaned(self, side: Side, x: Array, filler: float = 0.0) -> Array:
        return self.xp.where(self.active(side)[:, :, None, None], x, filler) if self.ragged else x

    def marked(self, side: Side, x: Array) -> Array:
        if not self.ragged:
            return x
        lost = (self.spoiled[side.sequence] & side.owned) | self.corrupt
        return self.xp.where(lost[:, :, None, None], math.nan, x)
