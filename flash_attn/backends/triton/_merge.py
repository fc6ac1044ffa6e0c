"""Joining the results of programs that each saw a part of the keys."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._heads import Heads, offset_of
from flash_attn.backends.triton._launch import (
    AlignedFloats,
    AlignedInt,
    Floats,
    Int,
    launch,
)
from flash_attn.backends.triton._tiles import Variant


class Splits(NamedTuple):
    """Partial outputs (row, split, channel) and LSEs (row, split), with rows in the LSE's order."""

    number: Int
    channels: AlignedInt
    out: AlignedFloats = None
    lse: Floats = None


class Merged(NamedTuple):
    out: Heads
    lse: Floats
    heads: Int
    query_rows: Int


def make_splits(count: int, lse: torch.Tensor, out: Heads) -> Splits:
    if count == 1:
        return Splits(count, out.channels)
    shape = (lse.numel(), count)
    return Splits(count, out.channels, lse.new_empty((*shape, out.channels)), lse.new_empty(shape))


def merge(splits: Splits, out: Heads, lse: torch.Tensor, forward: Variant) -> None:
    variant = Variant(rows=1, dtype=forward.dtype, width=forward.width)
    merged = Merged(out, lse, *lse.shape[-2:])
    launch(merge_kernel, variant, lse.numel(), lse.device, splits, merged)


@triton.jit
def store_split(
    splits: Splits,
    split: tl.tensor,
    row: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    wanted: tl.tensor,
    variant: tl.constexpr,
) -> None:
    index = row * splits.number + split
    channel = tl.arange(0, variant.width)[None, :]
    mask = wanted[:, None] & (channel < splits.channels)
    tl.store(splits.out + index[:, None] * splits.channels + channel, out, mask=mask)
    tl.store(splits.lse + index, lse, mask=wanted)


@triton.jit
def merge_kernel(splits: Splits, merged: Merged, variant: tl.constexpr) -> None:
    row = tl.program_id(0)
    first = row.to(tl.int64) * splits.number
    lane = tl.arange(0, variant.step)
    channel = tl.arange(0, variant.width)

    tops = tl.full([variant.step], float("-inf"), tl.float32)
    for start in range(0, splits.number, variant.step):
        split = start + lane
        lse = tl.load(splits.lse + first + split, mask=split < splits.number, other=float("-inf"))
        tops = tl.maximum(tops, lse)
    top = tl.max(tops)
    top = tl.where(top == float("-inf"), 0.0, top)

    weight_sums = tl.zeros([variant.step], tl.float32)
    totals = tl.zeros([variant.step, variant.width], tl.float32)
    for start in range(0, splits.number, variant.step):
        split = start + lane
        lse = tl.load(splits.lse + first + split, mask=split < splits.number, other=float("-inf"))
        pointers = splits.out + (first + split)[:, None] * splits.channels + channel[None, :]
        mask = (split < splits.number)[:, None] & (channel < splits.channels)[None, :]
        weight = tl.exp(lse - top)
        weight_sums += weight
        totals += weight[:, None] * tl.load(pointers, mask=mask, other=0.0)

    denominator = tl.sum(weight_sums)
    out = tl.sum(totals, 0) * tl.where(denominator == 0, 0.0, 1.0 / denominator)
    batch_head = row // merged.query_rows
    offset = offset_of(
        merged.out, batch_head // merged.heads, row % merged.query_rows, batch_head % merged.heads
    )
    out = out.to(merged.out.data.dtype.element_ty)
    tl.store(merged.out.data + offset + channel, out, mask=channel < splits.channels)
    tl.store(merged.lse + row, top + tl.log(denominator))
