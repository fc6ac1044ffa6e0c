"""Allocating, moving and multiplying tiles. Internal."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.tiling import BANK, PARTITIONS

Tensor = Any  # an NkiTensor, in HBM or on the chip
Index = Any  # a Python int, or an NkiScalar known only on the device
Item = TypeVar("Item")

LOWEST = -3.4028234663852886e38
# Of the tiles of weights, one in so many is transposed by the tensor engine. DMA alone would be the
# busiest engine, since it transposes at half its rate.
TENSOR_ENGINE_TURN = 3


def spans(stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(0, stop, step)]


def length(span: slice) -> int:
    return span.stop - span.start


def is_trainium1() -> bool:
    return bool(nisa.get_nc_version() == nisa.nc_version.gen2)


def ahead(results: Iterable[Item], count: int = 1) -> Iterator[Item]:
    """Issues the instructions of `count` later results before each is used, so engines overlap."""
    issued: deque[Item] = deque()
    for result in results:
        issued.append(result)
        if len(issued) > count:
            yield issued.popleft()
    while issued:
        yield issued.popleft()


def empty(shape: tuple[int, ...], dtype: str = nl.float32) -> Tensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def scratch(shape: tuple[int, ...], dtype: str = nl.float32) -> Tensor:
    """HBM that only this core sees."""
    return nl.ndarray(shape, dtype=dtype, buffer=nl.private_hbm)


def shared(name: str, shape: tuple[int, ...], dtype: str = nl.float32) -> Tensor:
    """HBM that both cores see, as a result must be."""
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm, name=name)


def wait_for_other_core(*tensors: Tensor) -> None:
    """Afterwards, each core sees what the other wrote to these."""
    for tensor in tensors if nl.num_programs(0) > 1 else ():
        nisa.core_barrier(data=tensor, cores=(0, 1))


def as_rows(tensor: Tensor, width: int) -> Tensor:
    return tensor.reshape((tensor.size // width, width))


def filled(shape: tuple[int, ...], value: float, dtype: str = nl.float32) -> Tensor:
    tile = empty(shape, dtype)
    nisa.memset(dst=tile, value=value)
    return tile


def load(source: Tensor) -> Tensor:
    tile = empty(source.shape, source.dtype)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def load_everywhere(row: Tensor, partitions: int = PARTITIONS) -> Tensor:
    """Loads a (1, ...) tensor into each partition."""
    return load(row.broadcast(0, partitions))


def gather(matrix: Tensor, rows: Tensor) -> Tensor:
    """The (P, n, width) tile of a matrix's `rows`, which are int32 (P, n)."""
    tile = empty((*rows.shape, matrix.shape[1]), matrix.dtype)
    for column in range(rows.shape[1]):
        chosen = matrix.vector_select(0, rows[:, column : column + 1])
        nisa.dma_copy(dst=tile[:, column, :], src=chosen)
    return tile


def scatter(matrix: Tensor, rows: Tensor, tile: Tensor, columns: range) -> None:
    """Undoes `gather` in these columns, and leaves out the rows that lie beyond the matrix."""
    for column in columns:
        chosen = matrix.vector_select(0, rows[:, column : column + 1])
        nisa.dma_copy(dst=chosen, src=tile[:, column, :], oob_mode=nisa.oob_mode.skip)


def cast(tile: Tensor, dtype: str) -> Tensor:
    """A copy in SBUF."""
    copy = empty(tile.shape, dtype)
    nisa.tensor_copy(dst=copy, src=tile)
    return copy


def scaled(tile: Tensor, factor: float | Tensor, dtype: str = nl.float32) -> Tensor:
    result = empty(tile.shape, dtype)
    nisa.tensor_scalar(dst=result, data=tile, op0=nl.multiply, operand0=factor)
    return result


def copy_on_scalar_engine(target: Tensor, tile: Tensor, factor: float | Tensor = 1.0) -> None:
    """The vector engine is the busier one, and Trainium 1 has no `tensor_copy` on this."""
    nisa.activation(dst=target, op=nl.copy, data=tile, scale=factor)


def add_into(total: Tensor, tile: Tensor, factor: float | Tensor = 1.0) -> None:
    """total += factor * tile, for a total in SBUF."""
    nisa.scalar_tensor_tensor(
        dst=total, data=tile, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=total
    )


def multiply_by(tile: Tensor, factors: Tensor) -> None:
    nisa.tensor_tensor(dst=tile, data1=tile, data2=factors, op=nl.multiply)


def contract(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The sum of left.T @ right over the pairs, in PSUM."""
    total = None
    for index, (left, right) in enumerate(pairs):
        if total is None:
            total = nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum)
        nisa.nc_matmul(dst=total, stationary=left, moving=right, accumulate=index > 0)
    return total


def channels_first(tile: Tensor) -> list[Tensor]:
    """(P, n, channels) as (up to 128 channels, n * P), with a tile for each 128 channels."""
    height, count, channels = tile.shape
    parts = (_transposed(tile[:, :, span]) for span in spans(channels, PARTITIONS))
    return [part.reshape((part.shape[0], count * height)) for part in parts]


def dot(rows_t: list[Tensor], rows: slice, keys_t: list[Tensor], keys: slice) -> Tensor:
    """The products of some rows with some keys, both from `channels_first`. They are in PSUM."""
    return contract((x[:, rows], y[:, keys]) for x, y in zip(rows_t, keys_t, strict=True))


def weighted_sum(weights: Tensor, values: Tensor, turn: int) -> Tensor:
    """(P, keys) @ (128, keys / 128, channels), in PSUM. `turn` counts the step's tiles."""
    height, chunks = weights.shape[0], values.shape[1]
    by_dma = weights.dtype != nl.float32 and turn % TENSOR_ENGINE_TURN != TENSOR_ENGINE_TURN - 1
    if by_dma and not is_trainium1():
        flipped = empty((PARTITIONS, 1, chunks, height), weights.dtype)
        source = weights.reshape((height, 1, chunks, PARTITIONS))
        nisa.dma_transpose(dst=flipped, src=source, axes=(3, 1, 2, 0))
        weights_t = flipped.reshape((PARTITIONS, chunks, height))
    else:
        weights_t = _transposed(weights.reshape((height, chunks, PARTITIONS)))
    return contract((weights_t[:, chunk, :], values[:, chunk, :]) for chunk in range(chunks))


def _transposed(tile: Tensor) -> Tensor:
    """(P, n, up to 128) with its first and last axes swapped, by the tensor engine."""
    height, count, width = tile.shape
    result = empty((width, count, height), tile.dtype)
    # A transpose keeps its dtype, but Trainium 1 writes only fp32 to PSUM.
    identity = _identity(height, tile.dtype) if is_trainium1() else None
    dtype = tile.dtype if identity is None else nl.float32
    for span in spans(count, BANK // height):
        bank = nl.ndarray((width, length(span), height), dtype=dtype, buffer=nl.psum)
        for index in range(length(span)):
            target, source = bank[:, index, :], tile[:, span.start + index, :]
            if identity is None:
                nisa.nc_transpose(dst=target, data=source, engine=nisa.engine.tensor)
            else:
                nisa.nc_matmul(target, source, identity, is_moving_onezero=True, accumulate=False)
        copy_on_scalar_engine(result[:, span, :], bank)
    return result


def _identity(size: int, dtype: str) -> Tensor:
    tile = filled((size, size), 1.0, dtype)
    nisa.affine_select(tile, [[-1, size]], 1, on_true_tile=tile, on_false_value=0.0)
    return tile
