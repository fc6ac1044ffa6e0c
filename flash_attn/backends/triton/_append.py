"""`portable_append.append` as one kernel: it rotates, scales, saturates and writes.

A program takes all heads of one token. One more for each sequence stores its new end.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.graph import increment_version

from flash_attn._problem import FP8, sizes
from flash_attn._problem.extents import capacity
from flash_attn.backends.portable_append import Update, queries_advance
from flash_attn.backends.triton._device import describe
from flash_attn.backends.triton._fp8 import Descale, as_bytes, conversion, make_descale, narrow
from flash_attn.backends.triton._launch import Data, Int, Int32s, Stride, launch
from flash_attn.backends.triton._variant import Variant

if TYPE_CHECKING:
    from flash_attn._problem import Problem

_TILE_ELEMENTS = 1024


@dataclasses.dataclass(frozen=True)
class AppendVariant(Variant):
    """`dtype` lists those of the tokens, the cache and the tables. `fp8` is set if it rounds."""

    rotates: bool = False


class Strided(NamedTuple):
    """Packed tokens have a batch stride of 0, and what is absent has no heads."""

    data: Data
    batch_stride: Stride
    position_stride: Stride
    head_stride: Stride
    channel_stride: Stride
    tokens: Int
    heads: Int
    channels: Int


class Copy(NamedTuple):
    source: Strided
    target: Strided
    descale: Descale


class Indices(NamedTuple):
    data: Int32s
    present: Int


class Sequences(NamedTuple):
    batch: Int
    tokens: Int  # of one, or of all if they are packed
    count: Int  # of new keys, unless they are packed
    starts: Indices
    old_ends: Int32s
    new_ends: Int32s
    leftpad: Indices
    room: Int
    pages: Int
    page_size: Int
    table: Indices  # `cache_batch_idx` is one of width 1
    table_width: Stride


class Rotary(NamedTuple):
    cos: Data
    sin: Data
    rows: Int
    pairs: Int
    interleaved: Int
    advances: Int
    span: Int  # the positions that dense queries take
    positions: Indices


def append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, update: Update, problem: Problem
) -> tuple[Tensor, Tensor]:
    sizes.check(q, k_cache, problem)
    k, v, cos, sin, interleaved, positions = update
    old_ends, table, starts = problem.seqused_k, problem.block_table, problem.cu_seqlens_q
    assert old_ends is not None
    batch, new_ends = len(old_ends), torch.empty_like(old_ends)
    if batch == 0:
        return q, new_ends

    def optional(tensor: Tensor | None) -> Indices:
        return Indices(old_ends, 0) if tensor is None else Indices(tensor, 1)

    rotated = q if cos is None else torch.empty_like(q, memory_format=torch.contiguous_format)
    copies = (
        _copy(q, rotated, None, cos is not None),
        _copy(k, k_cache, problem.k_descale, True),
        _copy(k if v is None else v, v_cache, problem.v_descale, v is not None),
    )
    tokens = max(k.shape[-3], 0 if cos is None else q.shape[-3], 1)
    homes = optional(problem.cache_batch_idx if table is None else table)
    sequences = Sequences(
        batch, tokens, k.shape[-3], optional(starts), old_ends, new_ends,
        optional(problem.leftpad_k), capacity(k_cache, table), len(k_cache),
        max(k_cache.shape[1], 1), homes, 1 if table is None else table.shape[1],
    )  # fmt: skip
    advances = queries_advance(problem)
    tables: tuple[Any, Any, int, int] = (
        (old_ends, old_ends, 0, 0) if cos is None else (cos, sin, len(cos), cos.shape[1])
    )
    span = q.shape[-3] if advances else 1
    rotary = Rotary(*tables, int(interleaved), int(advances), span, optional(positions))
    width = min(triton.next_power_of_2(max(q.shape[-1], v_cache.shape[-1], 64)), _TILE_ELEMENTS)
    variant = AppendVariant(
        rows=_TILE_ELEMENTS // width,
        step=_TILE_ELEMENTS,
        warps=8,
        dtype=f"{k.dtype} {k_cache.dtype} {tables[0].dtype}",
        width=width,
        fp8=conversion(describe(q.device)) if k_cache.dtype is FP8 is not k.dtype else "",
        rotates=cos is not None,
    )
    programs = batch + tokens * (batch if starts is None else 1)
    launch(append_kernel, variant, programs, q.device, sequences, rotary, *copies)
    increment_version((k_cache, v_cache))
    return rotated, new_ends


def _copy(source: Tensor, target: Tensor, descale: Tensor | None, wanted: bool) -> Copy:
    def strided(x: Tensor) -> Strided:
        tokens, heads, channels = x.shape[-3:]
        return Strided(as_bytes(x), *(0, *x.stride())[-4:], tokens, heads * wanted, channels)  # type: ignore[call-arg]

    return Copy(strided(source), strided(target), make_descale(descale))


@triton.jit
def _owner(
    sequences: Sequences, token: tl.tensor, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The last sequence that starts by a packed token, and whether the starts are sound."""
    before, bad = tl.zeros([variant.step], tl.int32), tl.zeros([variant.step], tl.int32)
    starts, batch = sequences.starts.data, sequences.batch
    for first in range(0, batch + 1, variant.step):
        index = first + tl.arange(0, variant.step)
        start = tl.load(starts + index, mask=index <= batch, other=0)
        end = tl.load(starts + index + 1, mask=index < batch, other=sequences.count)
        before += ((index <= batch) & (start <= token)).to(tl.int32)
        bad |= ((start < 0) | (end < start)).to(tl.int32)
    return tl.sum(before) - 1, tl.sum(bad) == 0


@triton.jit
def _fits(
    sequences: Sequences,
    rotary: Rotary,
    sequence: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """Of a sequence whose `count` new tokens lie from `first` on among all."""
    old_end = tl.load(sequences.old_ends + sequence).to(tl.int64)
    leftpad = tl.load(sequences.leftpad.data + sequence, sequences.leftpad.present != 0, 0)
    fits = (leftpad >= 0) & (old_end >= leftpad) & (old_end + count <= sequences.room)
    if variant.rotates:
        if rotary.positions.present != 0:
            bad = tl.zeros([variant.step], tl.int32)
            for start in range(0, count, variant.step):
                index = start + tl.arange(0, variant.step)
                position = tl.load(rotary.positions.data + first + index, index < count, 0)
                bad |= ((position < 0) | (position >= rotary.rows)).to(tl.int32)
            fits &= tl.sum(bad) == 0
        else:
            span = tl.where(sequences.starts.present != 0, count, tl.maximum(count, rotary.span))
            fits &= old_end + span <= rotary.rows
    return fits


@triton.jit
def _move(
    copy: Copy,
    source: tl.tensor,
    target: tl.tensor,
    sequence: tl.tensor,
    rotary: Rotary,
    position: tl.tensor,
    rotates: tl.constexpr,
    rounds: tl.constexpr,
    variant: tl.constexpr,
) -> None:
    """One token, from and to these offsets."""
    channel = tl.arange(0, variant.width)[None, :]
    for first in range(0, copy.source.heads, variant.rows):
        head = first + tl.arange(0, variant.rows)[:, None]
        exists = (head < copy.source.heads) & (channel < copy.source.channels)
        heads = copy.source.data + source + head * copy.source.head_stride
        x = tl.load(heads + channel * copy.source.channel_stride, mask=exists, other=0)
        if rotates:
            turns, woven = channel < 2 * rotary.pairs, rotary.interleaved != 0
            leads = tl.where(woven, channel & 1, channel // rotary.pairs) == 0
            distance = tl.where(woven, 1, rotary.pairs)
            partner = channel + tl.where(leads, distance, -distance)
            entry = position * rotary.pairs + tl.where(woven, channel >> 1, channel % rotary.pairs)
            cos = tl.load(rotary.cos + entry, mask=turns, other=0).to(tl.float32)
            sin = tl.load(rotary.sin + entry, mask=turns, other=0).to(tl.float32)
            y = tl.load(heads + partner * copy.source.channel_stride, mask=exists & turns, other=0)
            x = x.to(tl.float32)
            x = tl.where(turns, x * cos + y.to(tl.float32) * tl.where(leads, -sin, sin), x)
        if rounds:
            wide = x.to(tl.float32)
            if copy.descale.present != 0:
                offset = sequence * copy.descale.batch_stride + head * copy.descale.head_stride
                descale = tl.load(copy.descale.data + offset, head < copy.source.heads, 1.0)
                wide = tl.div_rn(wide, tl.broadcast_to(descale, wide.shape))
            x = narrow(wide, variant)
        offsets = target + head * copy.target.head_stride + channel * copy.target.channel_stride
        tl.store(copy.target.data + offsets, x.to(copy.target.data.dtype.element_ty), mask=exists)


@triton.jit
def _offset(x: Strided, batch: tl.tensor, position: tl.tensor) -> tl.tensor:
    return batch * x.batch_stride + position * x.position_stride


@triton.jit
def append_kernel(
    sequences: Sequences, rotary: Rotary, q: Copy, k: Copy, v: Copy, variant: tl.constexpr
) -> None:
    number = tl.program_id(0) - sequences.batch
    token = tl.maximum(number, 0) % sequences.tokens
    sequence = tl.where(number < 0, tl.program_id(0), number // sequences.tokens)
    first, count, place = sequence.to(tl.int64) * sequences.count, sequences.count, token
    sound = sequences.batch > 0
    if sequences.starts.present != 0:
        owner, sound = _owner(sequences, token, variant)
        sequence = tl.where(number < 0, sequence, owner)
        sound &= (sequence >= 0) & (sequence < sequences.batch)
        sequence = tl.where(sound | (number < 0), sequence, 0)
        start = tl.load(sequences.starts.data + sequence, mask=sound, other=0)
        count = tl.load(sequences.starts.data + sequence + 1, mask=sound, other=0) - start
        first, place = start.to(tl.int64), token - start
    fits = _fits(sequences, rotary, sequence, first, count, variant) & sound
    old_end = tl.load(sequences.old_ends + sequence)
    if number < 0:
        pads = (old_end == -count) & (count > 0)
        tl.store(sequences.new_ends + sequence, tl.where(fits | pads, old_end + count, -1))
        return

    slot = tl.where(fits, old_end + place, 0)
    k_position, q_position = slot, tl.where(fits & (rotary.advances == 0), old_end, slot)
    if variant.rotates:
        if rotary.positions.present != 0:
            k_position = tl.load(rotary.positions.data + first + place, fits & (place < count), 0)
            q_position = k_position
        if token < q.source.tokens:
            source, target = _offset(q.source, sequence, token), _offset(q.target, sequence, token)
            _move(
                q, source, target, sequence, rotary, q_position.to(tl.int64), True, False, variant
            )

    writes = fits & (place < count)
    entry = sequences.table.data + sequence * sequences.table_width + slot // sequences.page_size
    page = tl.load(entry, mask=writes & (sequences.table.present != 0), other=0)
    page = tl.where(sequences.table.present != 0, page, sequence)
    if writes & (page >= 0) & (page < sequences.pages):
        slot, row = slot % sequences.page_size, k_position.to(tl.int64)
        source, target = _offset(k.source, sequence, token), _offset(k.target, page, slot)
        _move(k, source, target, sequence, rotary, row, variant.rotates, variant.fp8 != "", variant)
        tl.debug_barrier()  # V may lie within K, and is written last
        source, target = _offset(v.source, sequence, token), _offset(v.target, page, slot)
        _move(v, source, target, sequence, rotary, row, False, variant.fp8 != "", variant)
