"""From products of queries and keys to scores: scale, softcap, ALiBi and bias."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._dropout import Dropout, make_dropout
from flash_attn.backends.triton._launch import (
    AlignedData,
    AlignedInt,
    AlignedStride,
    Data,
    Float,
    Floats,
    Int,
    Stride,
)
from flash_attn.backends.triton._mask import diagonal_shift, make_mask, with_walks
from flash_attn.backends.triton._schedule import Schedule, Work
from flash_attn.backends.triton._tiles import bias_is_aligned

if TYPE_CHECKING:
    from flash_attn._problem import Problem

LOG2_E = tl.constexpr(1.4426950408889634)


class Alibi(NamedTuple):
    present: Int = 0
    slopes: Floats = None
    batch_stride: Stride = 0
    head_stride: Stride = 0
    shift: Int = 0


class Bias(NamedTuple):
    data: Data
    batch_stride: Stride
    head_stride: Stride
    query_stride: Stride
    key_stride: Stride
    keys: Int


class AlignedBias(NamedTuple):
    data: AlignedData
    batch_stride: AlignedStride
    head_stride: AlignedStride
    query_stride: AlignedStride
    keys: AlignedInt


class NoBias(NamedTuple):
    data: Floats = None


class Scoring(NamedTuple):
    """What every attention kernel needs in order to compute the same weights."""

    scale: Float
    softcap: Float
    group: Int
    alibi: Alibi
    bias: Any  # Bias, AlignedBias or NoBias, as the variant says
    mask: Any  # Mask or PatternedMask, likewise
    dropout: Dropout


def make_scoring(q: torch.Tensor, k: torch.Tensor, problem: Problem) -> Scoring:
    alibi = Alibi()
    if (slopes := problem.alibi_slopes) is not None:
        batch_stride = slopes.stride(0) if slopes.dim() == 2 else 0
        shift = problem.col_offset - problem.row_offset
        alibi = Alibi(1, slopes, batch_stride, slopes.stride(-1), shift)
    return Scoring(
        float(problem.scale),
        float(problem.softcap),
        q.shape[-2] // k.shape[-2],
        alibi,
        _make_bias(problem.bias, k.shape[-3]),
        make_mask(problem),
        make_dropout(problem),
    )


def for_tiles(
    scoring: Scoring, problem: Problem, schedule: Schedule, by_keys: bool = False
) -> Scoring:
    """What a launch that walks needs. With a mask, that takes a small kernel and a sort."""
    if problem.mask_cells is None:
        return scoring
    return scoring._replace(mask=with_walks(scoring.mask, problem, schedule, by_keys))


def _make_bias(bias: torch.Tensor | None, keys: int) -> Bias | AlignedBias | NoBias:
    if bias is None:
        return NoBias()
    batch, head, query, key = (
        0 if size == 1 else stride for size, stride in zip(bias.shape, bias.stride(), strict=True)
    )
    data = bias.view(torch.uint8) if bias.dtype == torch.bool else bias
    if bias_is_aligned(bias):
        return AlignedBias(data, batch, head, query, keys)
    return Bias(data, batch, head, query, key, keys)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the usual quotient cancels, which a large cap would magnify."""
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    quotient = 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0)
    return tl.where(square < 0.04, x * series, quotient)


@triton.jit
def slope_of(alibi: Alibi, work: Work, head: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    slope = (head * 0).to(tl.float32)
    if variant.general and (alibi.present != 0) & (work.query_length > 0):
        slope = tl.load(
            alibi.slopes + work.sequence * alibi.batch_stride + head * alibi.head_stride
        )
    return slope


@triton.jit
def transform(
    products: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    slope: tl.tensor,
    scoring: Scoring,
    work: Work,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores, and the softcap's derivative. `query`, `key` and `head` broadcast to the tile."""
    scores = products * scoring.scale
    derivative = tl.full(products.shape, 1.0, tl.float32)
    if variant.general and scoring.softcap > 0:
        capped = _tanh(scores * (1.0 / scoring.softcap))
        derivative = tl.fma(-capped, capped, 1.0)
        scores = capped * scoring.softcap
    if variant.general and scoring.alibi.present != 0:
        diagonal = query + diagonal_shift(scoring.mask, work) - scoring.alibi.shift
        scores -= slope * tl.abs((key - diagonal).to(tl.float32))
    if variant.bias != "":
        bias = scoring.bias
        row = bias.data + work.sequence * bias.batch_stride + head * bias.head_stride
        row += query * bias.query_stride
        pointers = row + (key if variant.bias_aligned else key * bias.key_stride)
        values = tl.load(pointers, mask=(query < work.query_length) & (key < bias.keys), other=0)
        if variant.bias == "torch.bool":
            scores = tl.where(values != 0, scores, float("-inf"))
        else:
            scores += values.to(tl.float32)
    return scores, derivative
