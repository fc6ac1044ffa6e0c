"""Allocating, moving and multiplying tiles. Internal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import nki.isa as nisa
import nki.language as nl

Tensor = Any  # an NkiTensor, in HBM or on the chip
Index = Any  # a Python int, or an NkiScalar known only on the device

PARTITIONS = 128
# The fp32 elements of one PSUM bank, which is the widest result of a matrix product.
KEY_BLOCK = 512


def spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def length(span: slice) -> int:
    return span.stop - span.start


def for_each_unit(count: int, body: Callable[[Index], None]) -> None:
    """Shares `count` units among the cores of a logical core."""
    cores, core = nl.num_programs(0), nl.program_id(0)
    # Loops on the device must be equally long on every core, so a leftover unit is unrolled.
    share = count // cores
    if share:
        nl.fori_loop(core * share, (core + 1) * share, body)
    if cores * share + core < count:
        body(cores * share + core)


def empty(shape: tuple[int, ...], dtype: str = nl.float32) -> Tensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def filled(shape: tuple[int, ...], value: float) -> Tensor:
    tile = empty(shape)
    nisa.memset(dst=tile, value=value)
    return tile


def load(source: Tensor) -> Tensor:
    tile = empty(source.shape, source.dtype)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def load_rows(source: Tensor, rows: int) -> Tensor:
    """Loads a matrix of `rows` rows, or a single row into that many partitions."""
    return load(source if source.shape[0] == rows else source.broadcast(0, rows))


def cast(tile: Tensor, dtype: str) -> Tensor:
    """A copy in SBUF."""
    copy = empty(tile.shape, dtype)
    nisa.tensor_copy(dst=copy, src=tile)
    return copy


def store_scaled(target: Tensor, tile: Tensor, factor: float | Tensor) -> None:
    scaled = empty(tile.shape, target.dtype)
    nisa.tensor_scalar(dst=scaled, data=tile, op0=nl.multiply, operand0=factor)
    nisa.dma_copy(dst=target, src=scaled)


def clear(target: Tensor) -> None:
    """Zeroes an fp32 matrix in HBM."""
    height, width = target.shape
    zeros = filled((min(height, PARTITIONS), min(width, KEY_BLOCK)), 0.0)
    for rows in spans(0, height, PARTITIONS):
        for columns in spans(0, width, KEY_BLOCK):
            nisa.dma_copy(dst=target[rows, columns], src=zeros[: length(rows), : length(columns)])


def add_into(total: Tensor, tile: Tensor, factor: float | Tensor = 1.0) -> None:
    """total += factor * tile, for a total in SBUF."""
    nisa.scalar_tensor_tensor(
        dst=total, data=tile, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=total
    )


def add_into_hbm(target: Tensor, tile: Tensor, factor: float = 1.0) -> None:
    total = load(target)
    add_into(total, tile, factor)
    nisa.dma_copy(dst=target, src=total)


def multiply_by(tile: Tensor, factors: Tensor) -> None:
    nisa.tensor_tensor(dst=tile, data1=tile, data2=factors, op=nl.multiply)


def overwrite_where(
    tile: Tensor, value: float, data: Tensor, comparison: Any, operand: float | Tensor
) -> None:
    """tile[comparison(data, operand)] = value."""
    chosen = empty(tile.shape, nl.uint8)
    nisa.tensor_scalar(dst=chosen, data=data, op0=comparison, operand0=operand)
    nisa.tensor_copy_predicated(dst=tile, src=value, predicate=chosen)


def contract(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, in PSUM."""
    product = nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=product, stationary=left, moving=right, accumulate=False)
    return product


def weighted_sum(weights: Tensor, chunks: list[Tensor]) -> Tensor:
    """fp32 `weights` @ the matrix whose rows `chunks` holds, 128 to a tile. The sum is in PSUM."""
    rows, width = weights.shape
    weights_t = []
    for columns in spans(0, width, PARTITIONS):
        # A transpose cannot cast, and Trainium 1 writes PSUM in fp32: narrow it afterwards.
        flipped = nl.ndarray((length(columns), rows), dtype=nl.float32, buffer=nl.psum)
        nisa.nc_transpose(dst=flipped, data=weights[:, columns], engine=nisa.engine.tensor)
        weights_t.append(cast(flipped, chunks[0].dtype))

    total = nl.ndarray((rows, chunks[0].shape[1]), dtype=nl.float32, buffer=nl.psum)
    for index, chunk in enumerate(chunks):
        nisa.nc_matmul(dst=total, stationary=weights_t[index], moving=chunk, accumulate=index > 0)
    return total


def load_chunks(matrix: Tensor, rows: slice) -> list[Tensor]:
    return [load(matrix[chunk, :]) for chunk in spans(rows.start, rows.stop, PARTITIONS)]
