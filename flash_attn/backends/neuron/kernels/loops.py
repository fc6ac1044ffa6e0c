"""Loops on the device. Internal.

They are never nested, which AWS lists as a known issue. Both cores must take the same branches, so
each loop is equally long on both.
"""

from __future__ import annotations

from collections.abc import Callable

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import tiles
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values
from flash_attn.backends.neuron.tiling import PARTITIONS

# Of one partition, in a pass that only moves data.
SWEEP_ELEMENTS = 2048


def for_each(count: int, body: Callable[[Values], None]) -> None:
    """The body gets its index in every partition."""
    index = Values.of(0)

    def iteration(_: Index) -> None:
        body(index)
        index.assign(index + 1)

    nl.fori_loop(0, count, iteration)


def for_each_pair(outer: Index, inner: int, body: Callable[[Values, Values], None]) -> None:
    """Two nested loops as one."""
    major, minor = Values.of(0), Values.of(0)

    def iteration(_: Index) -> None:
        body(major, minor)
        continues = minor < inner - 1
        minor.fused(nl.add, 1, nl.multiply, continues, in_place=True)
        major.fused(nl.add, 1, nl.subtract, continues, in_place=True)

    nl.fori_loop(0, outer * inner, iteration)


def sweep(count: int, width: int, body: Callable[[Callable[[Tensor], Tensor]], None]) -> None:
    """Visits `count` rows of about `width` elements, which the cores divide between them.

    The body gets a function that cuts its (P, n, width) piece out of any matrix with such rows.
    """
    cores, core = nl.num_programs(0), nl.program_id(0)
    depth = max(SWEEP_ELEMENTS // width, 1)
    share = count // (cores * depth * PARTITIONS) * depth * PARTITIONS

    def visit(first: Index, height: int, rows: int) -> None:
        def piece(matrix: Tensor) -> Tensor:
            size = matrix.shape[1]
            pattern = [[rows * size, height], [size, rows], [1, size]]
            if isinstance(first, int):
                return matrix.ap(pattern, offset=first * size)
            return matrix.ap(pattern, scalar_offset=first, indirect_dim=0)

        body(piece)

    if share:
        first, step = core * share, depth * PARTITIONS
        nl.fori_loop(first, first + share, lambda row: visit(row, PARTITIONS, depth), step)
    for span in tiles.spans(count - cores * share, depth * PARTITIONS)[core::cores]:
        first = cores * share + span.start
        rows, spare = divmod(tiles.length(span), PARTITIONS)
        if rows:
            visit(first, PARTITIONS, rows)
        if spare:
            visit(first + rows * PARTITIONS, spare, 1)


def fill(tensor: Tensor, value: Values) -> None:
    """Of a tensor in shared HBM. Either core may write to it afterwards."""
    # Whole rows keep the index of a large tensor within 32 bits.
    width = tensor.shape[-1] if tensor.shape[-1] <= SWEEP_ELEMENTS else 1
    source = tiles.cast(value.widened(SWEEP_ELEMENTS), tensor.dtype)

    def write(piece: Callable[[Tensor], Tensor]) -> None:
        target = piece(tiles.as_rows(tensor, width))
        height, rows, _ = target.shape
        nisa.dma_copy(dst=target, src=source[:height, : rows * width])

    sweep(tensor.size // width, width, write)
    tiles.wait_for_other_core(tensor)
