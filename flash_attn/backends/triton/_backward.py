"""The backward pass: one kernel owns tiles of dQ, and a second tiles of dK and dV.

Each recomputes the weights. That costs two more matrix products than adding into dQ atomically,
but needs no fp32 copy of dQ and gives the same bits on every run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._bias_gradient import fill_bias_gradient
from flash_attn.backends.triton._cells import entry_at, longest_first, places_of, step_at
from flash_attn.backends.triton._coarse_lse import Sink, is_coarse, refine
from flash_attn.backends.triton._device import describe
from flash_attn.backends.triton._gradients import (
    Backward,
    differentiate,
    head_of,
    load_side,
    make_statistics,
    statistics_start,
)
from flash_attn.backends.triton._heads import (
    Heads,
    load_rows,
    offset_of,
    readable,
    store_rows,
    writable,
    write_back,
)
from flash_attn.backends.triton._launch import Floats, Int, launch
from flash_attn.backends.triton._mask import columns_to_visit
from flash_attn.backends.triton._products import add_weighted
from flash_attn.backends.triton._schedule import (
    Schedule,
    count_programs,
    locate,
    make_schedule,
    statistic_index,
)
from flash_attn.backends.triton._scores import Scoring, for_tiles, make_scoring
from flash_attn.backends.triton._tiles import choose_variant

if TYPE_CHECKING:
    from collections.abc import Callable

    from flash_attn._problem import Gradients, Problem


class QuerySide(NamedTuple):
    dq: Heads
    out: Heads
    lse: Floats
    dlse: Floats
    has_dlse: Int
    delta: Floats
    sink: Sink


class KeySide(NamedTuple):
    dk: Heads
    dv: Heads


def run_backward(
    dout: torch.Tensor,
    dlse: torch.Tensor | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    problem: Problem,
    delta: torch.Tensor,
    gradients: Gradients,
    run: Callable[..., None] | None = None,
) -> None:
    gpu, run = describe(q.device), run or launch
    lse = lse.float().contiguous()
    dlse = None if dlse is None else dlse.float().contiguous()
    scoring = make_scoring(q, k, problem)

    variant = choose_variant("dq", gpu, q, v, problem)
    schedule = make_schedule(q, k, problem, q.shape[-2], variant.rows)
    statistics = make_statistics(schedule, q.device)
    call = Backward(readable(q), readable(k), readable(v), readable(dout), statistics)
    dq = writable(gradients.dq)
    sink = Sink(problem.sink, int(problem.sink is not None))
    queries = QuerySide(dq, readable(out), lse, dlse, int(dlse is not None), delta, sink)
    walking = for_tiles(scoring, problem, schedule)
    run(dq_kernel, variant, count_programs(schedule), q.device, call, queries, walking, schedule)

    variant = choose_variant("dkdv", gpu, q, v, problem)
    assert statistics.span % variant.step == 0, "a step must not straddle the statistics' tiles"
    schedule = make_schedule(q, k, problem, k.shape[-2], variant.rows, by_keys=True)
    keys = KeySide(writable(gradients.dk), writable(gradients.dv))
    walking = for_tiles(scoring, problem, schedule, by_keys=True)
    run(dkdv_kernel, variant, count_programs(schedule), q.device, call, keys, walking, schedule)

    if gradients.dbias is not None:
        variant = choose_variant("dbias", gpu, q, v, problem)
        schedule = make_schedule(q, k, problem, q.shape[-2], variant.rows)
        fill_bias_gradient(gradients.dbias, call, scoring, schedule, variant)
    write_back(dq, gradients.dq)
    write_back(keys.dk, gradients.dk)
    write_back(keys.dv, gradients.dv)


@triton.jit
def dq_kernel(
    call: Backward, side: QuerySide, scoring: Scoring, schedule: Schedule, variant: tl.constexpr
) -> None:
    work, head = locate(schedule, tl.program_id(0), True)
    if variant.cells != "":
        work = longest_first(scoring.mask.walks, schedule, tl.program_id(0), work, head)
    if work.first >= work.owned:
        return

    query = work.first + tl.arange(0, variant.rows)
    position = work.query_start + query
    owned = query < work.owned
    used = query < work.query_length
    q, dout = load_side(call, work, work.first, head, False, variant.rows, variant)
    out = load_rows(side.out, offset_of(side.out, work.sequence, position, head), used, variant)

    index = statistic_index(schedule, work, head, query)
    lse = tl.load(side.lse + index, mask=used, other=float("-inf"))
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if side.has_dlse != 0:
        delta -= tl.load(side.dlse + index, mask=used, other=0.0)
    keyless = lse == float("-inf")
    delta = tl.where(keyless, 0.0, delta)
    divisor = tl.where(keyless, float("inf"), lse)
    tl.store(side.delta + index, delta + work.fill, mask=owned)
    index = statistics_start(call.statistics, schedule, work, head) + query
    tl.store(call.statistics.delta + index, delta)

    begin, end = columns_to_visit(scoring.mask, schedule, work, False, variant)
    shifted = tl.max(is_coarse(divisor).to(tl.int32)) != 0
    state = head_of(head, shifted, call.statistics, scoring, schedule, work, variant)
    mask = scoring.mask
    begin, end = places_of(begin, end, state.matrix, mask, schedule, work, variant)
    if shifted:
        shift, divisor = refine(
            divisor, q, (begin, end), state, side.sink, call, scoring, schedule, work, variant
        )
        tl.store(call.statistics.shift + index, shift)
        tl.store(call.statistics.any_shift, 1.0)
        tl.debug_barrier()  # other threads read the shifts back
        if variant.reloads:
            q, dout = load_side(call, work, work.first, head, False, variant.rows, variant)
    tl.store(call.statistics.divisor + index, divisor)

    stats = (divisor, delta)
    dq = tl.zeros([variant.rows, variant.width], tl.float32)
    entry = entry_at(begin, end, state.matrix, mask, schedule, work, variant)
    for place in range(begin, end, variant.step):
        step = step_at(place, entry, variant)
        entry = entry_at(place + variant.step, end, state.matrix, mask, schedule, work, variant)
        k, v = load_side(call, work, step[0], head // scoring.group, True, variant.step, variant)
        dproducts = differentiate(
            (q, dout), (k, v), stats, step, state, scoring, schedule, work, False, variant
        )[2]
        dq = add_weighted(dq, dproducts, k, variant)

    dq = tl.where(used[:, None], dq * scoring.scale, work.fill)
    store_rows(side.dq, offset_of(side.dq, work.sequence, position, head), dq, owned, variant)


@triton.jit
def dkdv_kernel(
    call: Backward, side: KeySide, scoring: Scoring, schedule: Schedule, variant: tl.constexpr
) -> None:
    """Works on transposed scores, so that the weights are already the left operand."""
    work, key_head = locate(schedule, tl.program_id(0), False)
    if variant.cells != "":
        work = longest_first(scoring.mask.walks, schedule, tl.program_id(0), work, key_head)
    if work.first >= work.owned:
        return

    shifted = tl.load(call.statistics.any_shift) != 0
    k, v = load_side(call, work, work.first, key_head, True, variant.rows, variant)
    mask = scoring.mask
    first_query, query_end = columns_to_visit(mask, schedule, work, True, variant)
    dk = tl.zeros([variant.rows, variant.width], tl.float32)
    dv = tl.zeros([variant.rows, variant.width], tl.float32)
    for member in range(scoring.group):
        head = key_head * scoring.group + member
        state = head_of(head, shifted, call.statistics, scoring, schedule, work, variant)
        first_statistic = statistics_start(call.statistics, schedule, work, head)
        begin, end = places_of(first_query, query_end, state.matrix, mask, schedule, work, variant)
        entry = entry_at(begin, end, state.matrix, mask, schedule, work, variant)
        for place in range(begin, end, variant.step):
            step = step_at(place, entry, variant)
            entry = entry_at(place + variant.step, end, state.matrix, mask, schedule, work, variant)
            q, dout = load_side(call, work, step[0], head, False, variant.step, variant)
            index = first_statistic + step[0]
            stats = (
                tl.load(call.statistics.divisor + index + tl.arange(0, variant.step)),
                tl.load(call.statistics.delta + index + tl.arange(0, variant.step)),
            )
            weights, _, dproducts = differentiate(
                (k, v), (q, dout), stats, step, state, scoring, schedule, work, True, variant
            )
            dv = add_weighted(dv, weights, dout, variant)
            dk = add_weighted(dk, dproducts, q, variant)

    key = work.first + tl.arange(0, variant.rows)
    position = work.key_start + key
    owned = key < work.owned
    used = (key < work.key_length)[:, None]
    dk = tl.where(used, dk * scoring.scale, work.fill)
    dv = tl.where(used, dv * scoring.dropout.keep_scale, work.fill)
    store_rows(side.dk, offset_of(side.dk, work.sequence, position, key_head), dk, owned, variant)
    store_rows(side.dv, offset_of(side.dv, work.sequence, position, key_head), dv, owned, variant)
