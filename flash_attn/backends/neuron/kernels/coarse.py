"""Finds the maximum and the sum of rows again where their LSE is coarse. Internal.

`flash_attn._core.coarse_lse` has the rule. In a call without such a row, the loops here are empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import nki.isa as nisa
import nki.language as nl

from flash_attn._core.coarse_lse import AGREEMENT, COARSE
from flash_attn.backends.neuron.kernels import loops, softmax, tiles
from flash_attn.backends.neuron.kernels.operands import Rows, RunningSums, Window
from flash_attn.backends.neuron.kernels.plan import Block, Plan, Step
from flash_attn.backends.neuron.kernels.scores import Scores
from flash_attn.backends.neuron.kernels.softmax import Softmax, SoftmaxUpdate
from flash_attn.backends.neuron.kernels.tiles import Index, Tensor
from flash_attn.backends.neuron.kernels.values import Values
from flash_attn.backends.neuron.tiling import PARTITIONS

EPSILON = 2.0**-23


class Normaliser:
    """Views of a (height, tiles, ...) tile's last two channels.

    A weight is exp(score + shift) * factor. They start as the negated LSE and 1.
    """

    def __init__(self, state: Tensor) -> None:
        channels = state.shape[2] - 2
        self.shift, self.factor = Values(state[:, :, channels]), Values(state[:, :, channels + 1])


def refine(plan: Plan, states: RunningSums, q: Tensor, k: Tensor, lse: Tensor) -> None:
    """Rewrites the `Normaliser` in `states` of each coarse row."""
    call, passes = plan.call, _any_coarse(lse)
    sums = RunningSums(call, "softmax", 2)

    def add_keys(step: Step) -> None:
        rows, window = Rows(call, step.block, step.lane), Window(call, step)
        q_t, k_t = tiles.channels_first(rows.load(q)), window.channels_first(window.load(k))
        state = sums.load(step.number)
        update = SoftmaxUpdate(Softmax(state))
        for index, scored in enumerate(Scores(call, step, rows).whole_rows(q_t, k_t)):
            update.weights(index, *scored, q.dtype)
        update.commit()
        sums.store(step.number, state)

    def rewrite(block: Block, lane: Values, number: Index) -> None:
        parts = [Softmax(tiles.load(each[number])) for each in complete]
        shift, row_sum, _ = softmax.merge(Rows(call, block, lane), parts)
        state = states.load(number)
        _adopt(Normaliser(state), shift, row_sum + row_sum.equals(0))
        states.store(number, state)

    softmax.clear(call, sums, call.tiling.blocks * passes)
    plan.for_each_step(add_keys, passes)
    complete = sums.complete()
    plan.for_each_block(rewrite, passes)


def _adopt(given: Normaliser, shift: Values, row_sum: Values) -> None:
    size = given.shift.activated(nl.abs)
    excess = shift - given.shift - row_sum.activated(nl.log)
    own = _is_coarse(size) & (excess <= size * (AGREEMENT * EPSILON))
    given.shift.assign(given.shift.replaced(own, 0) + shift.replaced(1 - own, 0))
    given.factor.assign(row_sum.reciprocal().replaced(1 - own, 1))


def _is_coarse(size: Values) -> Values:
    return (size > COARSE) & (size < math.inf)


def _any_coarse(lse: Tensor) -> Index:
    """1 or 0, alike on both cores."""
    found = Values.of(0)

    def inspect(piece: Callable[[Tensor], Tensor]) -> None:
        size = Values(tiles.load(piece(tiles.as_rows(lse, 1)))[:, :, 0]).activated(nl.abs)
        so_far = found.top(size.height)
        so_far.assign(so_far | _is_coarse(size).reduced(nl.maximum))

    loops.sweep(lse.size, 1, inspect)
    both = tiles.shared("coarse", (nl.num_programs(0), PARTITIONS))
    nisa.dma_copy(dst=both[nl.program_id(0)], src=found.tile)
    tiles.wait_for_other_core(both)
    return Values(tiles.load(tiles.as_rows(both, both.size))).reduced(nl.maximum).scalar()
