"""A compiled module's table of kernels, which is how a native backend declares what it takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from flash_attn._core.capabilities import FP8, WIDE, WIDEST_APART, Capability, Needs, Types
from flash_attn._core.features import SERVING

# Kernels move this many bytes at a time, so heads begin and end on its multiples.
CHUNK_BYTES = 16

Dims = tuple[int, int]  # the head sizes of q and of v


class Row(NamedTuple):
    """csrc/core/kernel_row.h."""

    family: str
    name: str
    backward: bool
    types: tuple[str, str, str]
    head_dim: int
    value_dim: int
    features: frozenset[str]


class Family:
    """The forward kernels that the backend `name` may use: its own, and the decode kernels."""

    def __init__(self, name: str, table: Iterable[tuple[Any, ...]]) -> None:
        rows = [row for row in map(Row._make, table) if row.family in (name, "decode")]
        # A build that was filtered down to forwards says so when a backward is run.
        sizes = (row.head_dim for row in rows if row.backward)
        self.widest_backward = max(sizes, default=WIDEST_APART)
        rows = [row for row in rows if not row.backward]
        self.capabilities = tuple(each for row in rows for each in _capabilities(row))
        self.absence = None
        if not any(row.family == name for row in rows):
            self.absence = f"this installation has no {name} kernels; reinstall on this machine"

    def padded_dims(self, needs: Needs) -> Dims:
        """One pair of head sizes for all the calls that run on the same kernels as this."""
        sizes = ((x.head_dim, x.value_dim) for x in self.capabilities if x.holds_heads(needs))
        head_dim, value_dim = min(sizes, default=(needs.head_dim, needs.value_dim))
        return int(head_dim), int(value_dim)


def _capabilities(row: Row) -> tuple[Capability, ...]:
    """As `KernelRow::takes` has them."""
    whole = _capability(row)._replace(least_dim=WIDE if row.value_dim > WIDE else 0)
    if row.family == "decode" or row.head_dim <= WIDEST_APART:
        return (whole,)
    as_view = whole._replace(features=row.features - {"qv"}, only_latent=True)
    with_qv = whole._replace(head_dim=row.head_dim - row.value_dim, only_with=frozenset({"qv"}))
    return (as_view, with_qv) if "qv" in row.features else (as_view,)


def _capability(row: Row) -> Capability:
    types = Types(*row.types)
    # Of the other 16-bit calls, the router gives a decode kernel only those of certain lengths.
    is_choosy = row.family == "decode" and types.kv != FP8
    only_with = SERVING if is_choosy else frozenset()
    return Capability(types, row.features, row.head_dim, row.value_dim, only_with)
