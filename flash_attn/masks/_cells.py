"""Decides cells by a rule, a few at a time, and stores the partial ones as bitmaps.

A builder first says what it can of each cell, and calls the rest PARTIAL.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from flash_attn._core.cells import CELL, FULL, PARTIAL, WORD_BITS, count_cells
from flash_attn._problem.mask import Mask, pack, unpack

# Of batch entries and heads (n, 1, 1), queries (n, 64, 1) and keys (n, 1, 64): bool (n, 64, 64).
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The fewest and most cells of one evaluation. A CPU wants them in its cache, a GPU few launches.
_CPU_CELLS, _ACCELERATOR_CELLS = (16, 256), (1024, 4096)
# Between those it takes this share of all cells, since a pair may need several int64s.
_EVALUATIONS = 64


def classify(some: Tensor, every: Tensor) -> Tensor:
    """Codes, from whether a cell may keep some pair, and whether it is sure to keep every one."""
    return some.to(torch.int32, memory_format=torch.contiguous_format) * PARTIAL - every.int()


def bounds(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each cell's first position, and the one after its last."""
    first = torch.arange(count_cells(length), dtype=torch.int32, device=device) * CELL
    return first, (first + CELL).clamp_(max=length)


def by_cell(values: Tensor, dim: int) -> Tensor:
    """Splits a dimension of positions into (cells, 64). The last position fills the last cell."""
    length = values.shape[dim]
    if length % CELL:
        positions = torch.arange(count_cells(length) * CELL, device=values.device)
        values = values.index_select(dim, positions.clamp_(max=length - 1))
    return values.unflatten(dim, (count_cells(length), CELL))


def uniform_bitmaps(device: torch.device) -> Tensor:
    """Those of EMPTY and FULL."""
    words = -torch.arange(PARTIAL, dtype=torch.int32, device=device)
    return words.view(-1, 1, 1, 1).repeat(1, 2, CELL, CELL // WORD_BITS)


def decide(cells: Tensor, rule: Rule, queries: int, keys: int) -> Mask:
    """Cells that turn out empty or full become so, and equal ones share a bitmap."""
    codes, step = cells.view(-1), _step(cells)
    numbers = (codes == PARTIAL).nonzero()[:, 0]
    found, count = [], 0
    for some in numbers.split(step) if len(numbers) else ():
        bits = _evaluate(rule, some, cells, queries, keys)
        least, most = bits.flatten(1).view(torch.uint8).aminmax(dim=1)
        codes[some] = least.int() * FULL
        if (mixed := least != most).any():
            distinct, index = pack(bits[mixed]).unique(dim=0, return_inverse=True)
            codes[some[mixed]] = index.int() + (PARTIAL + count)
            found.append(distinct)
            count += len(distinct)
    bitmaps = [uniform_bitmaps(cells.device)]
    if found:
        distinct, index = torch.cat(found).unique(dim=0, return_inverse=True)
        partial = codes >= PARTIAL
        codes[partial] = index[codes[partial] - PARTIAL].int() + PARTIAL
        bitmaps += [_both_ways(unpack(words)) for words in distinct.split(step)]
    return Mask(cells, torch.cat(bitmaps), None, queries, keys)


def decide_at_most(capacity: int, cells: Tensor, rule: Rule, queries: int, keys: int) -> Mask:
    """`decide` without waiting for the device, in room for `capacity` partial cells."""
    codes, bitmaps = cells.view(-1), [uniform_bitmaps(cells.device)]
    if capacity := min(capacity, len(codes)):
        partial = codes == PARTIAL
        numbers = partial.to(torch.uint8).argsort(descending=True, stable=True)[:capacity]
        for some in numbers.split(_step(cells)):
            bitmaps.append(_both_ways(_evaluate(rule, some, cells, queries, keys)))
        codes = torch.where(partial, partial.cumsum(0, dtype=torch.int32) + (PARTIAL - 1), codes)
    return Mask(codes.view(cells.shape), torch.cat(bitmaps), None, queries, keys)


def _step(cells: Tensor) -> int:
    fewest, most = _CPU_CELLS if cells.is_cpu else _ACCELERATOR_CELLS
    return min(max(cells.numel() // _EVALUATIONS, fewest), most)


def _evaluate(rule: Rule, numbers: Tensor, cells: Tensor, queries: int, keys: int) -> Tensor:
    """A rule is never asked beyond the last query or key. Those stand in for what follows."""
    _, heads, rows, columns = cells.shape
    numbers, within = numbers[:, None, None], torch.arange(CELL, device=numbers.device)
    matrix = numbers // (rows * columns)
    i = (numbers // columns % rows * CELL + within[:, None]).clamp_(max=queries - 1)
    j = (numbers % columns * CELL + within).clamp_(max=keys - 1)
    return rule(matrix // heads, matrix % heads, i, j)


def _both_ways(bits: Tensor) -> Tensor:
    return pack(torch.stack([bits, bits.mT], 1))
