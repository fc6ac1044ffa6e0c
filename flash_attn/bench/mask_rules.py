"""The masks of the `mask` cells. Internal, and free of torch, on whose tensors the rules run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

_PREFIX, _FRAME, _WINDOW, _SINKS, _BLOCK = 3000, 1560, 1024, 4, 128
_GRID, _BOX = (16, 32, 32), (7, 13, 13)


class Rule(NamedTuple):
    keeps: Callable[[Any, Any], Any]  # of queries and keys
    seen: Callable[[int, int], int]  # the number of keys that a query sees, of so many

    def mask_mod(self) -> Callable[[Any, Any, Any, Any], Any]:
        keeps = self.keeps
        return lambda b, h, i, j: keeps(i, j)


def _in_box(i: Any, j: Any) -> Any:
    def along(axis: int) -> Any:
        size, box, step = _GRID[axis], _BOX[axis], prod(_GRID[axis + 1 :])
        first, key = (i // step % size - box // 2).clamp(0, size - box), j // step % size
        return (first <= key) & (key < first + box)

    return along(0) & along(1) & along(2)


def _chosen(a: Any, b: Any) -> Any:
    return (a == b) | ((7919 * a + 104729 * b + a * b % 251) % 8 == 0)


@functools.cache
def _count_chosen(a: int, blocks: int) -> int:
    return sum(_chosen(a, b) for b in range(blocks))


# By `Cell.extra`.
RULES = {
    "mask-causal": Rule(lambda i, j: j <= i, lambda i, n: i + 1),
    "mask-prefix": Rule(
        lambda i, j: (j <= i) | (j < _PREFIX), lambda i, n: max(i + 1, min(_PREFIX, n))
    ),
    "mask-frames": Rule(
        lambda i, j: j // _FRAME <= i // _FRAME, lambda i, n: min(i - i % _FRAME + _FRAME, n)
    ),
    "mask-streaming": Rule(
        lambda i, j: (j <= i) & ((j > i - _WINDOW) | (j < _SINKS)),
        lambda i, n: min(i + 1, _WINDOW + _SINKS),
    ),
    "mask-neighbours": Rule(_in_box, lambda i, n: prod(_BOX)),
    "mask-blocks128": Rule(
        lambda i, j: _chosen(i // _BLOCK, j // _BLOCK),
        lambda i, n: _count_chosen(i // _BLOCK, n // _BLOCK) * _BLOCK,
    ),
}
