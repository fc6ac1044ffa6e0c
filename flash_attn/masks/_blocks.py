"""Masks that list the blocks of keys that each block of queries sees."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from math import gcd
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flash_attn._core.cells import CELL, INVALID, count_cells
from flash_attn._problem.indices import checks_enabled
from flash_attn._problem.mask import Mask
from flash_attn.masks import _arguments
from flash_attn.masks._cells import bounds, classify, decide, decide_at_most
from flash_attn.masks._rules import rule_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_LAYOUT = "(batch, heads, query blocks, choices)"


def from_block_indices(indices: Tensor, block_size: int | Sequence[int], Sq: int, Sk: int) -> Mask:
    """Each block of queries sees the blocks of keys that it lists.

    It never waits for the device, so a graph can capture it.

    Args:
        indices: int32 or int64 (B, H, query blocks, n), in any order. -1 is none, and a repeated
            block counts once. Any other value that names no block raises on the CPU and with
            FLASH_ATTN_CHECK=1, and otherwise makes the results of its queries NaN.
        block_size: One number, or (queries, keys). Multiples of 64 are fastest and smallest.
        Sq: The number of queries. The last block may be short.
        Sk: The number of keys, likewise.
    """
    indices = _arguments.indices("indices", indices, _LAYOUT)
    sizes = height, width = _arguments.per_axis("block_size", block_size, 2, _arguments.positive)
    lengths = queries, keys = _arguments.size("Sq", Sq), _arguments.size("Sk", Sk)
    rows, columns = -(-queries // height), -(-keys // width)
    if indices.shape[2] != rows:
        raise ValueError(
            f"indices must have shape {_LAYOUT}, with {rows} blocks of {height} for {queries} "
            f"queries, not {tuple(indices.shape)}"
        )
    bad = (indices < -1) | (indices >= columns)
    if not torch.compiler.is_compiling() and checks_enabled(indices) and bad.any():
        place = bad.nonzero()[0].tolist()
        raise ValueError(
            f"indices{place} is {int(indices[tuple(place)])}, but must be -1 or one of the "
            f"{columns} blocks of keys"
        )

    chosen = _listed(indices.masked_fill(bad, -1), columns)
    capacity = 0
    if height % CELL or width % CELL:
        capacity = indices.numel() * _most_cells(height) * _most_cells(width)
    mask = decide_at_most(
        capacity,
        _classify(chosen, chosen, sizes, lengths),
        lambda b, h, i, j: chosen[b, h, i // height, j // width],
        *lengths,
    )
    spoiled = _any_in_cell(bad.any(3, keepdim=True), 2, height, queries)
    return dataclasses.replace(mask, cells=mask.cells.masked_fill_(spoiled, INVALID))


def from_block_mask(block_mask: BlockMask) -> Mask:
    """What FlexAttention keeps with this `BlockMask`.

    That is its full blocks, and what its `mask_mod` keeps of its partial ones. If its B or H is 1,
    the `mask_mod` gets only 0 for that.
    """
    from torch.nn.attention.flex_attention import BlockMask  # which imports the compiler

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, not {type(block_mask).__name__}")
    sizes = height, width = block_mask.BLOCK_SIZE
    lengths = queries, keys = block_mask.seq_lengths
    shape = -(-queries // height), -(-keys // width)
    listed = _counted(block_mask.kv_indices, block_mask.kv_num_blocks, *shape)
    if block_mask.full_kv_indices is None or block_mask.full_kv_num_blocks is None:
        full = torch.zeros_like(listed)
    else:
        full = _counted(block_mask.full_kv_indices, block_mask.full_kv_num_blocks, *shape)
    mask_mod = rule_of(block_mask.mask_mod)

    def rule(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        block = b, h, i // height, j // width
        return full[block] | listed[block] & mask_mod(b, h, i, j)

    return decide(_classify(listed | full, full, sizes, lengths), rule, *lengths)


def _counted(indices: Tensor, counts: Tensor, rows: int, columns: int) -> Tensor:
    """`_listed` of the first `counts` entries of each row."""
    if indices.dim() != 4 or indices.shape[2] < rows:
        raise ValueError(
            f"block_mask must have indices of shape {_LAYOUT} with {rows} query blocks, "
            f"not {tuple(indices.shape)}"
        )
    counts = counts[:, :, :rows, None]
    indices, unused = indices[:, :, :rows], torch.arange(indices.shape[3]).to(counts) >= counts
    if (~unused & ((indices < 0) | (indices >= columns))).any():
        raise ValueError(f"block_mask lists a block that is none of its {columns} blocks of keys")
    return _listed(indices.masked_fill(unused, -1), columns)


def _listed(indices: Tensor, columns: int) -> Tensor:
    """A flag for each pair of blocks, from indices that are in range or -1."""
    flags = indices.new_zeros((*indices.shape[:3], columns + 1), dtype=torch.bool)
    return flags.scatter_(3, indices.long() + 1, True)[..., 1:]


def _classify(some: Tensor, every: Tensor, sizes: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """The cells' codes, from the same flags for blocks."""
    lacking = ~every
    for dim, size, length in zip((2, 3), sizes, lengths, strict=True):
        some, lacking = (_any_in_cell(x, dim, size, length) for x in (some, lacking))
    return classify(some, ~lacking)


def _any_in_cell(flags: Tensor, dim: int, size: int, length: int) -> Tensor:
    """Turns a dimension of blocks into one of cells."""
    if size == CELL:
        return flags
    begin, end = bounds(length, flags.device)
    first = begin // size
    if size % CELL == 0:
        return flags.index_select(dim, first)
    totals = flags.cumsum(dim, dtype=torch.int32)
    later = totals.index_select(dim, (end - 1) // size) > totals.index_select(dim, first)
    return flags.index_select(dim, first) | later


def _most_cells(size: int) -> int:
    """That a block touches along one axis."""
    return count_cells(CELL - gcd(size, CELL) + size)
