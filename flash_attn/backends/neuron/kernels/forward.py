"""The forward kernel. Internal.

It is the decode kernel too: a block of few queries makes one tile of a whole group's heads, and its
windows are read from the cache, through the page table if there is one.
"""

from __future__ import annotations

import math

import nki.isa as nisa
import nki.language as nl

from flash_attn.backends.neuron.kernels import loops, softmax, tiles
from flash_attn.backends.neuron.kernels.dropout import Dropout
from flash_attn.backends.neuron.kernels.operands import Rows, RunningSums, Window
from flash_attn.backends.neuron.kernels.options import Call, Options
from flash_attn.backends.neuron.kernels.plan import Block, Plan, Step
from flash_attn.backends.neuron.kernels.scores import Scores
from flash_attn.backends.neuron.kernels.softmax import Softmax, SoftmaxUpdate
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values
from flash_attn.backends.neuron.settings import Settings
from flash_attn.backends.neuron.tiling import BANK


def flash_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
    leftpad_k: Tensor | None,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    q_ids: Tensor | None,
    k_ids: Tensor | None,
    sink: Tensor | None,
    seed: Tensor | None,
    origin: Tensor | None,
    alibi_shift: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE."""
    call = Call(settings, Options.among(locals()))
    *batch, length, heads, _ = q.shape
    out = tiles.shared("out", (*batch, length, heads, settings.value_dim), q.dtype)
    lse = tiles.shared("lse", (*batch, heads, length))
    plan, sums = Plan(call), RunningSums(call, "row_sums", settings.value_dim + 2)
    dropout = None if seed is None else Dropout(call)
    if call.ragged:
        loops.fill(out, plan.outside_blocks(0.0))
        loops.fill(lse, plan.outside_blocks(-math.inf))

    def attend(step: Step) -> None:
        state = sums.load(step.number)
        _attend(call, step, Softmax(state), q, k, v, dropout)
        sums.store(step.number, state)

    def finish(block: Block, lane: Values, number: Index) -> None:
        parts = [Softmax(tiles.load(each[number])) for each in complete]
        _store_results(Rows(call, block, lane), parts, out, lse)

    softmax.clear(call, sums, call.tiling.blocks)
    plan.for_each_step(attend)
    complete = sums.complete()
    plan.for_each_block(finish)
    return out, lse


def _attend(
    call: Call,
    step: Step,
    state: Softmax,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: Dropout | None,
) -> None:
    rows, window = Rows(call, step.block, step.lane), Window(call, step)
    scores, mask = Scores(call, step, rows), dropout.mask(step) if dropout else None
    q_t, values = tiles.channels_first(rows.load(q)), window.load(v)
    k_t = window.channels_first(window.load_keys(k))
    update = SoftmaxUpdate(state)
    for index, scored in enumerate(scores.whole_rows(q_t, k_t)):
        weights = update.weights(index, *scored, v.dtype)
        if mask is not None:
            for columns in tiles.spans(step.width, BANK):
                tiles.multiply_by(weights[:, columns], mask.kept(rows.span(index), columns))
        update.add(index, tiles.weighted_sum(weights, values[:, :, rows.unit_of(index), :], index))
    update.commit()


def _store_results(rows: Rows, parts: list[Softmax], out: Tensor, lse: Tensor) -> None:
    shift, row_sum, shares = softmax.merge(rows, parts)

    # A row without keys divides its zeros by 1, which also keeps the logarithm in its range.
    keyless = row_sum.equals(0)
    divisor = (row_sum + keyless).replaced(rows.block.spoiled, math.nan)
    log_sum = (divisor.activated(nl.log) - shift).replaced(keyless > rows.block.spoiled, -math.inf)
    rows.store_statistic(lse, log_sum)

    inverse = divisor.reciprocal() * rows.call.settings.keep_scale
    factors = [share * inverse for share in shares]
    result = tiles.empty(parts[0].total.shape, out.dtype)
    for index in rows.stored:
        total, factor = parts[0].total[:, index, :], factors[0].column(index)
        for part, other in zip(parts[1:], factors[1:], strict=False):
            total, factor = tiles.scaled(total, factor), 1.0
            tiles.add_into(total, part.total[:, index, :], other.column(index))
        nisa.activation(dst=result[:, index, :], op=nl.copy, data=total, scale=factor)
    rows.store(out, result)
