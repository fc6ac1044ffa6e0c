"""The backward's own maximum and sum, for the rows that `_core/coarse_lse.py` describes."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn._core.coarse_lse import AGREEMENT, COARSE
from flash_attn.backends.triton._cells import entry_at, step_at
from flash_attn.backends.triton._gradients import Backward, Head, load_side, scores_of
from flash_attn.backends.triton._launch import Floats, Int
from flash_attn.backends.triton._products import dot_rows
from flash_attn.backends.triton._schedule import Schedule, Work
from flash_attn.backends.triton._scores import LOG2_E, Scoring

_COARSE = tl.constexpr(COARSE)
_SLACK = tl.constexpr(AGREEMENT * torch.finfo(torch.float32).eps)


class Sink(NamedTuple):
    logits: Floats
    present: Int


@triton.jit
def is_coarse(lse: tl.tensor) -> tl.tensor:
    return (tl.abs(lse) > _COARSE) & (tl.abs(lse) < float("inf"))


@triton.jit
def refine(
    lse: tl.tensor,
    q: tl.tensor,
    places: tl.tuple,
    head: Head,
    sink: Sink,
    call: Backward,
    scoring: Scoring,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`lse` as a shift and a remainder, which keeps what rounding took from a coarse one."""
    row_max = tl.full([variant.rows], float("-inf"), tl.float32)
    row_sum = tl.zeros([variant.rows], tl.float32)
    if sink.present != 0:
        row_max = row_sum + tl.load(sink.logits + head.number)
        row_sum += 1.0
    key_head = head.number // scoring.group
    # This loop is rare, so it gets no shared memory for a pipeline.
    for place in tl.range(places[0], places[1], variant.step, num_stages=1):
        entry = entry_at(place, places[1], head.matrix, scoring.mask, schedule, work, variant)
        step = step_at(place, entry, variant)
        k = load_side(call, work, step[0], key_head, True, variant.step, variant)[0]
        products = dot_rows(q, k, variant)
        scores = scores_of(products, step, head, scoring, schedule, work, False, variant)[0]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        row_sum *= tl.exp2((row_max - base) * LOG2_E)
        row_sum += tl.sum(tl.exp2((scores - base[:, None]) * LOG2_E), 1)
        row_max = new_max
    log_sum = tl.log(row_sum)
    own = is_coarse(lse) & (lse - (row_max + log_sum) <= _SLACK * tl.abs(lse))
    return tl.where(own, row_max, 0.0), tl.where(own, log_sum, lse)
