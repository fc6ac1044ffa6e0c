"""Rotary embedding (Su et al., 2021) in one pass over x."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash_attn.backends.triton._launch import (
    AlignedData,
    AlignedStride,
    Data,
    Float,
    Int,
    Int32s,
    Stride,
    launch,
)
from flash_attn.backends.triton._tiles import rows_are_aligned
from flash_attn.backends.triton._variant import Variant

_TILE_PAIRS = 2048
_TILE_TOKENS = 256
# In place of a position: a token that no sequence owns, and one that lies outside any table.
_UNOWNED, _OUTSIDE = tl.constexpr(-2), tl.constexpr(-1)


@dataclasses.dataclass(frozen=True)
class RotaryVariant(Variant):
    """`dtype` lists those of x and the tables. `width` is `pairs` as a power of two."""

    pairs: int = 0
    # The channels after the pairs that are copied, and their number as a power of two.
    rest: int = 0
    rest_width: int = 0
    interleaved: bool = False
    aligned: bool = False


class Tokens(NamedTuple):
    data: Data
    batch_stride: Stride
    position_stride: Stride
    head_stride: Stride


class AlignedTokens(NamedTuple):
    data: AlignedData
    batch_stride: AlignedStride
    position_stride: AlignedStride
    head_stride: AlignedStride


class Tables(NamedTuple):
    cos: Data
    sin: Data


class AlignedTables(NamedTuple):
    cos: AlignedData
    sin: AlignedData


class Rotation(NamedTuple):
    tokens: Int  # of one sequence
    heads: Int
    turned_heads: Int
    table_rows: Int
    sign: Float
    first: Int
    # At most one is present: each sequence's first position, or each token's own.
    offsets: Int32s
    has_offsets: Int
    positions: Int32s
    has_positions: Int


class Packing(NamedTuple):
    starts: Int32s
    sequences: Int
    first: Stride
    offsets: Int32s
    has_offsets: Int
    positions: Int32s
    tokens: Int


def packed_positions(starts: Tensor, offsets: int | Tensor, tokens: int) -> Tensor:
    """Each packed token's position, for `rotate`. Indices are contiguous int32."""
    positions = torch.empty(tokens, dtype=torch.int32, device=starts.device)
    first, each = (0, offsets) if isinstance(offsets, Tensor) else (offsets, None)
    packing = Packing(
        starts, len(starts) - 1, first, each, int(each is not None), positions, tokens
    )
    programs = -(-tokens // _TILE_TOKENS)
    launch(positions_kernel, Variant(rows=_TILE_TOKENS), programs, starts.device, packing)
    return positions


def rotate(
    x: Tensor,
    out: Tensor,
    cos: Tensor,
    sin: Tensor,
    turned_heads: int,
    offsets: int | Tensor,
    positions: Tensor | None,
    interleaved: bool,
    conjugate: bool,
) -> None:
    """Fills `out`, which may be x. Both are (B, S, H, D) with adjacent channels.

    Heads from `turned_heads` on pass through. `positions` takes the place of `offsets`.
    """
    batch, tokens, heads, channels = x.shape
    cos, sin, pairs = cos.contiguous(), sin.contiguous(), cos.shape[1]
    rest = channels - 2 * pairs
    if out is x:
        heads, rest = turned_heads, 0
    aligned = rows_are_aligned(x) and rows_are_aligned(out)
    aligned = aligned and cos.data_ptr() % 16 == sin.data_ptr() % 16 == 0
    width, rest_width = (1 << (max(size, 1) - 1).bit_length() for size in (pairs, rest))
    variant = RotaryVariant(
        rows=max(_TILE_PAIRS // max(width, rest_width // 2), 1),
        dtype=f"{x.dtype} {cos.dtype} {sin.dtype}",
        width=width,
        pairs=pairs,
        rest=rest,
        rest_width=rest_width,
        interleaved=interleaved,
        aligned=aligned,
    )
    place: tuple[Any, ...] = (offsets, None, 0, None, 0)
    if positions is not None:
        place = (0, None, 0, positions, 1)
    elif isinstance(offsets, Tensor):
        place = (0, offsets, 1, None, 0)
    rotation = Rotation(tokens, heads, turned_heads, len(cos), -1.0 if conjugate else 1.0, *place)
    layout, tables = (AlignedTokens, AlignedTables) if aligned else (Tokens, Tables)
    sides = (layout(tensor, *tensor.stride()[:3]) for tensor in (x, out))
    programs = batch * -(-tokens * heads // variant.rows)
    launch(rotary_kernel, variant, programs, x.device, *sides, tables(cos, sin), rotation)


@triton.jit
def positions_kernel(packing: Packing, variant: tl.constexpr) -> None:
    lane = tl.arange(0, variant.rows)
    faults = tl.zeros([variant.rows], tl.int32)
    for first in range(0, packing.sequences + 1, variant.rows):
        index = first + lane
        start = tl.load(packing.starts + index, mask=index <= packing.sequences, other=0)
        end = tl.load(packing.starts + index + 1, mask=index < packing.sequences, other=0)
        end = tl.where(index < packing.sequences, end, packing.tokens)
        faults |= ((start < 0) | (start > end)).to(tl.int32)

    # The number of starts that are at or before each token.
    token = tl.program_id(0) * variant.rows + lane
    count = tl.zeros([variant.rows], tl.int32)
    step = packing.sequences + 1
    while step > 0:
        half = (step + 1) // 2
        exists = count + half <= packing.sequences + 1
        start = tl.load(packing.starts + count + half - 1, mask=exists, other=0)
        count += tl.where(exists & (start <= token), half, 0)
        step -= half

    owned = (count > 0) & (count <= packing.sequences)
    start = tl.load(packing.starts + count - 1, mask=owned, other=0)
    position = packing.first + token - start
    if packing.has_offsets != 0:
        position += tl.load(packing.offsets + count - 1, mask=owned, other=0)
    position = tl.where((position < 0) | (position >= 2**31 - 1), _OUTSIDE, position).to(tl.int32)
    position = tl.where(tl.max(faults) != 0, _OUTSIDE, tl.where(owned, position, _UNOWNED))
    tl.store(packing.positions + token, position, mask=token < packing.tokens)


@triton.jit
def _heads_of(side: Tokens, sequence: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = side.data + sequence * side.batch_stride
    return start + token * side.position_stride + head * side.head_stride


@triton.jit
def rotary_kernel(
    x: Tokens, out: Tokens, tables: Tables, rotation: Rotation, variant: tl.constexpr
) -> None:
    tiles = tl.cdiv(rotation.tokens * rotation.heads, variant.rows)
    sequence = tl.program_id(0) // tiles
    row = tl.program_id(0) % tiles * variant.rows + tl.arange(0, variant.rows)[:, None]
    token, head = row // rotation.heads, row % rotation.heads
    exists, turns = token < rotation.tokens, head < rotation.turned_heads

    position = token.to(tl.int64) + rotation.first
    if rotation.has_offsets != 0:
        position += tl.load(rotation.offsets + sequence)
    if rotation.has_positions != 0:
        position = tl.load(rotation.positions + token, mask=exists, other=0).to(tl.int64)
        turns &= position != _UNOWNED
    pair = tl.arange(0, variant.width)[None, :]
    inside = exists & (pair < variant.pairs)
    listed = inside & (position >= 0) & (position < rotation.table_rows)
    entry = position * variant.pairs + pair
    cos = tl.load(tables.cos + entry, mask=listed, other=float("nan")).to(tl.float32)
    sin = tl.load(tables.sin + entry, mask=listed, other=float("nan")).to(tl.float32)
    sin *= rotation.sign

    source, target = _heads_of(x, sequence, token, head), _heads_of(out, sequence, token, head)
    if variant.interleaved:
        channel = tl.arange(0, 2 * variant.width)[None, :]
        both_inside = exists & (channel < 2 * variant.pairs)
        both = tl.load(source + channel, mask=both_inside)
        a, b = tl.split(tl.reshape(both, [variant.rows, variant.width, 2]))
    else:
        a = tl.load(source + pair, mask=inside)
        b = tl.load(source + variant.pairs + pair, mask=inside)
    wide_a, wide_b = a.to(tl.float32), b.to(tl.float32)
    a = tl.where(turns, (wide_a * cos - wide_b * sin).to(a.dtype), a)
    b = tl.where(turns, (wide_a * sin + wide_b * cos).to(b.dtype), b)
    if variant.interleaved:
        both = tl.reshape(tl.join(a, b), [variant.rows, 2 * variant.width])
        tl.store(target + channel, both, mask=both_inside)
    else:
        tl.store(target + pair, a, mask=inside)
        tl.store(target + variant.pairs + pair, b, mask=inside)

    if variant.rest > 0:
        after = tl.arange(0, variant.rest_width)[None, :]
        copied = exists & (after < variant.rest)
        values = tl.load(source + 2 * variant.pairs + after, mask=copied)
        tl.store(target + 2 * variant.pairs + after, values, mask=copied)
