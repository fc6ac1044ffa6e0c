"""The dropout mask of csrc/core/dropout.h."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from flash_attn._core.checks import dropout_threshold
from flash_attn._core.dropout import FIRST_MIXER, KEY_AXIS, POSITION_STEP, QUERY_AXIS, SECOND_MIXER
from flash_attn.backends.triton._launch import Float, Int, Int64s

if TYPE_CHECKING:
    from flash_attn._problem import Problem

_QUERY_AXIS, _KEY_AXIS = tl.constexpr(QUERY_AXIS), tl.constexpr(KEY_AXIS)
_POSITION_STEP = tl.constexpr(POSITION_STEP)
_FIRST_MIXER, _SECOND_MIXER = tl.constexpr(FIRST_MIXER), tl.constexpr(SECOND_MIXER)


class Dropout(NamedTuple):
    threshold: Int  # in 65536ths; 0 drops nothing
    keep_scale: Float
    rng_state: Int64s
    batch_offset: Int
    head_offset: Int
    row_offset: Int
    col_offset: Int


def make_dropout(problem: Problem) -> Dropout:
    offsets = (problem.batch_offset, problem.head_offset, problem.row_offset, problem.col_offset)
    return Dropout(
        dropout_threshold(problem.dropout_p),
        1 / (1 - problem.dropout_p),
        problem.rng_state,
        *offsets,
    )


@triton.jit
def _mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MIXER
    x = (x ^ (x >> 13)) * _SECOND_MIXER
    return x ^ (x >> 16)


@triton.jit
def streams_of(
    dropout: Dropout, sequence: tl.tensor, head: tl.tensor, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The states from which one head's queries and keys draw."""
    queries = tl.full([], _QUERY_AXIS, tl.uint32)
    keys = tl.full([], _KEY_AXIS, tl.uint32)
    if variant.dropout:
        seed = tl.load(dropout.rng_state)
        offset = tl.load(dropout.rng_state + 1)
        batch = sequence + dropout.batch_offset
        words = (seed, seed >> 32, offset, offset >> 32, batch, head + dropout.head_offset)
        for index in tl.static_range(6):
            queries = _mix_bits(queries ^ words[index].to(tl.uint32))
            keys = _mix_bits(keys ^ words[index].to(tl.uint32))
    return queries, keys


@triton.jit
def keeps(dropout: Dropout, streams: tl.tuple, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which weights survive. `query` and `key` are positions that broadcast to the tile."""
    row = _mix_bits(streams[0] + (query + dropout.row_offset).to(tl.uint32) * _POSITION_STEP) | 1
    column = _mix_bits(streams[1] + (key + dropout.col_offset).to(tl.uint32) * _POSITION_STEP) | 1
    return row * column >= dropout.threshold.to(tl.uint32) << 16
