"""Which positions of a sequence each rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """Consecutive positions of the whole sequence."""

    start: int
    size: int


# The spans that one tensor holds, in the order in which it stores them. None is empty.
Shard = tuple[Span, ...]


def check_layout(layout: object) -> None:
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', not {layout!r}")


def even_sizes(length: int, ranks: int) -> list[int]:
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)]


def deal(sizes: Sequence[int], layout: str) -> tuple[Shard, ...]:
    """Each rank's shard, given how many tokens each holds.

    Zigzag deals first halves from the front and second halves from the back, so that all ranks'
    queries have equally many keys before them.
    """
    fronts = sizes if layout == "contiguous" else [size // 2 for size in sizes]
    shards, start, end = [], 0, sum(sizes)
    for size, front in zip(sizes, fronts, strict=True):
        end -= size - front
        shards.append(joined([Span(start, front), Span(end, size - front)]))
        start += front
    return tuple(shards)


def joined(spans: Iterable[Span]) -> Shard:
    """The same positions in ascending order, in as few spans as possible."""
    result: list[Span] = []
    for span in sorted(span for span in spans if span.size):
        if result and result[-1].start + result[-1].size == span.start:
            result[-1] = Span(result[-1].start, result[-1].size + span.size)
        else:
            result.append(span)
    return tuple(result)


def size_of(shard: Shard) -> int:
    return sum(span.size for span in shard)


def slots(shard: Shard) -> list[tuple[int, Span]]:
    """Each span with the index at which the shard's tensor stores it."""
    return list(zip(accumulate((span.size for span in shard), initial=0), shard, strict=False))


def pick(x: Tensor, dim: int, held: Shard, wanted: Shard) -> Tensor:
    """The positions `wanted` out of `x`, which stores `held`. Each lies within a held span."""
    pieces = [
        x.narrow(dim, slot + span.start - source.start, span.size)
        for span in wanted
        for slot, source in slots(held)
        if source.start <= span.start < source.start + source.size
    ]
    return torch.cat(pieces or [x.narrow(dim, 0, 0)], dim)


def ascending(x: Tensor, dim: int, held: Shard) -> Tensor:
    """`x`, which stores `held`, in the order of the sequence."""
    wanted = tuple(sorted(held))
    return x if wanted == held else pick(x, dim, held, wanted)


def stored_as(x: Tensor, dim: int, wanted: Shard) -> Tensor:
    """Undoes `ascending`."""
    held = tuple(sorted(wanted))
    return x if wanted == held else pick(x, dim, held, wanted)
