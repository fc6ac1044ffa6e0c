"""The forward pass: online softmax over tiles of keys (Dao, 2023).

A tile's rows are pairs of a query and a head, so that with few queries one read of K and V serves
a whole group. With few tiles the keys are split among programs, and `_splits` joins the results.

Matrix instructions truncate their accumulator, which over a million keys loses half a percent. So
a program with very many keys takes them in laps, and adds up the laps with ordinary rounding.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from flash_attn.backends.triton._cells import (
    entry_at,
    hide_cells,
    longest_first,
    matrix_of,
    places_of,
    step_at,
)
from flash_attn.backends.triton._device import Gpu, describe
from flash_attn.backends.triton._dropout import keeps, streams_of
from flash_attn.backends.triton._fp8 import as_key, as_query, descale_of, widen
from flash_attn.backends.triton._heads import (
    Heads,
    UnalignedHeads,
    load_panel,
    load_rows,
    offset_of,
    readable,
    readable_cache,
    store_rows,
    writable,
    write_back,
)
from flash_attn.backends.triton._keys import Pages, load_keys, mark_missing
from flash_attn.backends.triton._launch import Floats, Int, launch
from flash_attn.backends.triton._mask import columns_to_visit, hidden_drafts, hide, hide_drafts
from flash_attn.backends.triton._panels import Extras, make_operands, needs_extras
from flash_attn.backends.triton._plan import UNDIVIDED, Division, key_capacity
from flash_attn.backends.triton._products import add_weighted, dot_rows
from flash_attn.backends.triton._schedule import (
    Schedule,
    Work,
    count_programs,
    locate,
    make_schedule,
    statistic_index,
)
from flash_attn.backends.triton._scores import (
    LOG2_E,
    Scoring,
    for_tiles,
    make_scoring,
    slope_of,
    transform,
)
from flash_attn.backends.triton._splits import (
    Splits,
    fixed_pieces,
    join,
    make_splits,
    pieces_of,
    store_piece,
)
from flash_attn.backends.triton._tiles import choose_variant
from flash_attn.backends.triton._variant import SMALLEST_TILE

if TYPE_CHECKING:
    from flash_attn._problem import Problem

# Fewer keys than this repay neither a split of their own nor the decoding tile.
_MANY_KEYS = 256
_MOST_SPLITS = 128
_PROGRAMS_PER_PROCESSOR = 4
_MOST_KEYS_WITHOUT_LAPS = tl.constexpr(32768)
_LAP_KEYS = tl.constexpr(16384)


class Forward(NamedTuple):
    q: Heads
    k: Heads | UnalignedHeads
    v: Heads | UnalignedHeads
    out: Heads
    lse: Floats
    sink: Floats
    has_sink: Int
    heads_per_tile: Int
    pages: Pages


class ExtendedForward(NamedTuple):
    """`Forward` and more, for the calls that `needs_extras` names."""

    q: Heads
    k: Heads | UnalignedHeads
    v: Heads | UnalignedHeads
    out: Heads
    lse: Floats
    sink: Floats
    has_sink: Int
    heads_per_tile: Int
    pages: Pages
    extras: Extras


class Rows(NamedTuple):
    """What a program knows of its tile."""

    q: tl.tensor
    query: tl.tensor
    head: tl.tensor
    key_head: tl.tensor
    slope: tl.tensor
    streams: tl.tuple
    hidden_drafts: tl.tensor
    matrix: tl.tensor
    # The second panel, and for FP8 what each panel's products are multiplied by.
    second_q: tl.tensor
    factor: tl.tensor
    second_factor: tl.tensor


def run_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    problem: Problem,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    *batch, rows, heads, _ = q.shape
    if lse is None:
        lse = q.new_empty((*batch, heads, rows), dtype=torch.float32)
    if lse.numel() == 0:
        return

    gpu = describe(q.device)
    # Dropout draws the keys' bits per head, and a walk is one head's, so a tile cannot mix heads.
    group = heads // k.shape[-2] if problem.rng_state is problem.mask_cells is None else 1
    pages = Pages()
    if (table := problem.block_table) is not None:
        pages = Pages(table, table.shape[1], k.shape[0], k.shape[1])
    is_cache, operands = _reads_a_cache(problem), None
    if needs_extras(k, v, problem):
        operands = make_operands(q, k, v, problem, gpu, is_cache)
        inputs = operands[:3]
    else:
        keys, values = readable_cache(k, v) if is_cache else (readable(k), readable(v))
        inputs = readable(q), keys, values
    result, sink = writable(out), problem.sink
    scoring = make_scoring(q, k, problem)

    for kernel, division in _choose_kernels(q, k, problem, group):
        if operands is None:
            variant = choose_variant(kernel, gpu, q, v, problem)
        else:
            variant = operands.variant(kernel, gpu, problem)
        together = next(n for n in range(min(group, variant.rows), 0, -1) if group % n == 0)
        span = 1 if variant.chosen else variant.rows // together
        schedule = make_schedule(q, k, problem, heads // together, span, division=division)
        if (programs := count_programs(schedule)) == 0:
            continue
        if problem.num_splits:
            count = fixed_pieces(problem.num_splits, _fewest_queries(q, problem, division))
            most_keys = schedule.key_rows
        else:
            count = _count_splits(gpu, programs, schedule.key_rows, kernel)
            most_keys = -(-schedule.key_rows // count)
        if most_keys > _MOST_KEYS_WITHOUT_LAPS.value:
            variant = dataclasses.replace(variant, laps=True)
        if isinstance(inputs[1], UnalignedHeads):
            variant = variant.for_unaligned_keys()

        common = *inputs, result, lse, sink, int(sink is not None), together, pages
        call = Forward(*common) if operands is None else ExtendedForward(*common, operands.extras)
        splits = make_splits(count, problem, lse, result)
        walking = for_tiles(scoring, problem, schedule)
        launch(forward_kernel, variant, programs * count, q.device, schedule, call, walking, splits)
        if count > 1:
            join(splits, result, lse, schedule, variant)
    write_back(result, out)


def _reads_a_cache(problem: Problem) -> bool:
    indices = problem.block_table, problem.cache_batch_idx, problem.seqused_k, problem.indices
    return problem.cu_seqlens_k is None and any(x is not None for x in indices)


def _choose_kernels(
    q: torch.Tensor, k: torch.Tensor, problem: Problem, group: int
) -> tuple[tuple[str, Division], ...]:
    if problem.indices is not None:  # a tile has one token
        return (("decode" if group <= SMALLEST_TILE else "forward", UNDIVIDED),)
    short = SMALLEST_TILE // group
    if problem.num_splits:
        # A sequence's bits depend on its tile, so only its own queries may choose that.
        decodes = q.shape[-3] <= short
        if short > 0 and not decodes and _lengths_vary(problem):
            return ("decode", Division(short, 1)), ("forward", Division(short, 0))
    elif (starts := problem.cu_seqlens_q) is not None:
        few = q.shape[0] * group <= SMALLEST_TILE * (len(starts) - 1)
        decodes = few and problem.cu_seqlens_k is None
    else:
        decodes = q.shape[1] <= short and key_capacity(k, problem) >= _MANY_KEYS
    return (("decode" if decodes else "forward", UNDIVIDED),)


def _lengths_vary(problem: Problem) -> bool:
    return problem.cu_seqlens_q is not None or problem.seqused_q is not None


def _fewest_queries(q: torch.Tensor, problem: Problem, division: Division) -> int:
    """Of a sequence that a launch attends for."""
    if not _lengths_vary(problem):
        return q.shape[1]
    return 1 if division.takes_short else int(division.short) + 1


def _count_splits(gpu: Gpu, programs: int, keys: int, kernel: str) -> int:
    # A decoding tile is small enough for several to share a processor.
    wanted = gpu.processors * (_PROGRAMS_PER_PROCESSOR if kernel == "decode" else 1)
    return max(1, min(wanted // programs, keys // _MANY_KEYS, _MOST_SPLITS))


@triton.jit
def _products(
    rows: Rows, call: ExtendedForward, work: Work, start: tl.tensor, variant: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of all panels together, and the first one's keys."""
    k = load_keys(call.k, call, work, start, rows.key_head, variant.width, variant)
    k = as_key(k, variant)
    products = dot_rows(rows.q, k, variant)
    if variant.fp8 != "":
        products *= rows.factor[:, None]
    if variant.second_width > 0:
        stored = call.extras.second_k
        second = load_keys(stored, call, work, start, rows.key_head, variant.second_width, variant)
        more = dot_rows(rows.second_q, as_key(second, variant), variant)
        # A plain sum would chain the products, and the compiler would then give all warps one
        # axis of the first: with 64 rows, two warpgroups would repeat each other's work.
        products = tl.fma(more, rows.second_factor[:, None], products)
    return products, k


@triton.jit
def _exponent_scale(scoring: Scoring, variant: tl.constexpr) -> tl.tensor:
    """Plain variants leave the scale out of the scores, and apply it with the change of base."""
    return LOG2_E if variant.transforms else scoring.scale * LOG2_E


@triton.jit
def _attend(
    rows: Rows,
    row_max: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    call: ExtendedForward,
    scoring: Scoring,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new `row_max`, and relative to it the sums of these keys' weights and weighted values."""
    query, head = rows.query[:, None], rows.head[:, None]
    row_sum = tl.zeros([variant.rows], tl.float32)
    total = tl.zeros([variant.rows, variant.width], tl.float32)
    mask, matrix = scoring.mask, rows.matrix
    entry = entry_at(begin, end, matrix, mask, schedule, work, variant)
    for place in range(begin, end, variant.step):
        start, partial = step_at(place, entry, variant)
        entry = entry_at(place + variant.step, end, matrix, mask, schedule, work, variant)
        key = tl.multiple_of(start, variant.step) + tl.arange(0, variant.step)
        scores, k = _products(rows, call, work, start, variant)
        if variant.transforms:
            scores = transform(
                scores, query, key[None, :], head, rows.slope, scoring, work, variant
            )[0]
        scores = mark_missing(scores, call, work, start, key, variant)
        if variant.cells != "" and partial:
            scores = hide_cells(
                scores, rows.query, start, matrix, mask.cells, schedule, False, variant
            )
        scores = hide(scores, rows.query, start, mask, schedule, work, False, variant)
        if variant.tree:
            scores = hide_drafts(scores, rows.hidden_drafts, start, schedule, work, variant)

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights = tl.exp2((scores - base[:, None]) * _exponent_scale(scoring, variant))
        rescale = tl.exp2((row_max - base) * _exponent_scale(scoring, variant))
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        if variant.dropout:
            kept = keeps(scoring.dropout, rows.streams, query, key[None, :])
            weights = tl.where(kept, weights, 0.0)
        if variant.values_are_keys:
            v = k
        else:
            v = load_keys(call.v, call, work, start, rows.key_head, variant.width, variant)
            v = widen(v, variant)
        total *= rescale[:, None]
        total = add_weighted(total, weights, v, variant)
    return row_max, row_sum, total


@triton.jit
def _attend_in_laps(
    rows: Rows,
    row_max: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    call: ExtendedForward,
    scoring: Scoring,
    schedule: Schedule,
    work: Work,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_sum = tl.zeros([variant.rows], tl.float32)
    total = tl.zeros([variant.rows, variant.width], tl.float32)
    # A single lap gives the bits of the other variant, which a longer neighbour must not change.
    lap = tl.where(end - begin > _MOST_KEYS_WITHOUT_LAPS, _LAP_KEYS, _MOST_KEYS_WITHOUT_LAPS)
    for start in range(begin, end, lap):
        stop = tl.minimum(start + lap, end)
        new_max, lap_sum, lap_total = _attend(
            rows, row_max, start, stop, call, scoring, schedule, work, variant
        )
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        rescale = tl.exp2((row_max - base) * _exponent_scale(scoring, variant))
        row_sum = row_sum * rescale + lap_sum
        total = total * rescale[:, None] + lap_total
        row_max = new_max
    return row_max, row_sum, total


@triton.jit
def forward_kernel(
    schedule: Schedule,
    call: ExtendedForward,
    scoring: Scoring,
    splits: Splits,
    variant: tl.constexpr,
) -> None:
    piece = tl.program_id(0) % splits.number
    program = tl.program_id(0) // splits.number
    work, head_block = locate(schedule, program, True)
    if variant.cells != "":
        work = longest_first(scoring.mask.walks, schedule, program, work, head_block)
    pieces = pieces_of(splits, work)
    if (work.first >= work.owned) | (piece >= pieces):
        return

    row = tl.arange(0, variant.rows)
    first_head = head_block * call.heads_per_tile
    head = first_head + row % call.heads_per_tile
    query = work.first + row // call.heads_per_tile
    owned = query < tl.minimum(work.first + schedule.span, work.owned)
    used = owned & (query < work.query_length)
    position = work.query_start + query
    q = load_rows(call.q, offset_of(call.q, work.sequence, position, head), used, variant)
    slope = slope_of(scoring.alibi, work, head[:, None], variant)
    streams = streams_of(scoring.dropout, work.sequence, first_head, variant)
    drafts = hidden_drafts(scoring.mask, schedule, work, query, variant)
    matrix = matrix_of(scoring.mask, work, first_head, variant)
    key_head = first_head // scoring.group
    ones = tl.full([variant.rows], 1.0, tl.float32)
    second_q, q_factor, second_factor = q, ones, ones
    if variant.second_width > 0:
        stored = call.extras.second_q
        offsets = offset_of(stored, work.sequence, position, head)
        second_q = load_panel(stored, offsets, used, variant.second_width)
    if variant.fp8 != "":
        q, q_factor = as_query(q, variant)
        second_q, second_factor = as_query(second_q, variant)
        own = descale_of(call.extras.q_descale, work, key_head)
        q_factor *= own * descale_of(call.extras.k_descale, work, key_head)
        second_factor *= own * descale_of(call.extras.second_descale, work, key_head)
    rows = Rows(
        q, query, head, key_head, slope, streams, drafts, matrix, second_q, q_factor, second_factor
    )

    begin, end = columns_to_visit(scoring.mask, schedule, work, False, variant)
    begin, end = places_of(begin, end, matrix, scoring.mask, schedule, work, variant)
    share = tl.cdiv(tl.maximum(end - begin, 0), pieces * variant.step) * variant.step
    begin += piece * share
    end = tl.minimum(begin + share, end)

    row_max = tl.full([variant.rows], float("-inf"), tl.float32)
    if variant.laps:
        row_max, row_sum, total = _attend_in_laps(
            rows, row_max, begin, end, call, scoring, schedule, work, variant
        )
    else:
        row_max, row_sum, total = _attend(
            rows, row_max, begin, end, call, scoring, schedule, work, variant
        )
    if not variant.transforms:
        row_max *= scoring.scale

    sink = tl.full([variant.rows], float("-inf"), tl.float32)
    if (call.has_sink != 0) & (piece == 0):
        sink = tl.load(call.sink + head)
    top = tl.maximum(row_max, sink)
    base = tl.where(top == float("-inf"), 0.0, top)
    key_share = tl.exp(row_max - base)
    denominator = row_sum * key_share + tl.exp(sink - base)
    factor = tl.where(denominator == 0, 0.0, key_share * scoring.dropout.keep_scale / denominator)
    if variant.fp8 != "":
        factor *= descale_of(call.extras.v_descale, work, key_head)
    out = tl.where(used[:, None], total * factor[:, None], work.fill)

    if pieces > 1:
        store_piece(splits, work, piece, head, query, (out, top, denominator), used, variant)
    else:
        store_rows(
            call.out, offset_of(call.out, work.sequence, position, head), out, owned, variant
        )
        lse = tl.where(used, base + tl.log(denominator), work.fill + float("-inf"))
        tl.store(call.lse + statistic_index(schedule, work, head, query), lse, mask=owned)
