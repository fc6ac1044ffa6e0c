"""Ring attention (Liu, Zaharia and Abbeel, 2023).

Queries stay, while keys and values pass from rank to rank during the previous step's compute. In
the backward their gradients follow one step behind, and a last transfer takes them home.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flash_attn._problem import Gradients, Problem, indices, tensor_fields
from flash_attn._torch import operators, passes
from flash_attn._torch.buffers import empty_gradients
from flash_attn.distributed._accumulate import add, merge, wide_zeros
from flash_attn.distributed._coarse_rows import CoarseRows
from flash_attn.distributed._layout import Shard, size_of
from flash_attn.distributed._schedule import Block, Geometry, plan
from flash_attn.distributed._transport import Link

# Each transfer uses one tag for each of its tensors, from these on.
KEYS_TAG, GRADIENTS_TAG = 0, 3

Result = TypeVar("Result")


class Ring(NamedTuple):
    link: Link
    queries: tuple[Shard, ...]
    keys: tuple[Shard, ...]
    backend: str | None = None

    def steps(self, problem: Problem) -> tuple[tuple[Block, ...], ...]:
        shift = sum(map(size_of, self.keys)) - sum(map(size_of, self.queries))
        lower, upper = (None if d is None else d + shift for d in (problem.lower, problem.upper))
        geometry = Geometry(self.queries, self.keys, lower, upper, is_positional(problem))
        return plan(geometry, self.link.rank)

    def key_count(self, step: int) -> int:
        return size_of(self.keys[self.link.rank - step])


def is_positional(problem: Problem) -> bool:
    """Whether something besides the diagonal bounds depends on where a token lies."""
    return not (problem.rng_state is problem.alibi_slopes is problem.bias is None)


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, ring: Ring
) -> tuple[Tensor, Tensor]:
    """`problem` describes the whole sequence, except that its segment IDs are this rank's."""
    # Kernels and transfers read memory, and no dispatcher resolves a negated view on their way.
    q, k, v = (x.resolve_neg() for x in (q, k, v))
    return _RingAttention.apply(q, k, v, problem.bias, problem.sink, problem, ring)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sink: Tensor | None,
        problem: Problem,
        ring: Ring,
    ) -> tuple[Tensor, Tensor]:
        ctx.coarse = CoarseRows() if indices.checks_enabled(q) else None
        out, lse = forward(q, k, v, problem, ring, ctx.coarse)
        operators.save(ctx, (q, k, v, out, lse), problem, tensor_fields(problem))
        ctx.ring = ring
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            operators.refuse_second_derivative()
        (q, k, v, out, lse), problem = operators.restore(ctx)
        needs_dbias, needs_dsink = ctx.needs_input_grad[3:5]
        dout = torch.zeros_like(out) if dout is None else dout.resolve_neg()
        dlse = None if dlse is None else dlse.resolve_neg()
        bias = problem.bias
        is_per_row = needs_dbias and bias is not None and bias.shape[3] == 1
        dq, dk, dv, dbias = backward(
            dout, dlse, q, k, v, out, lse, problem, ctx.ring, needs_dbias and not is_per_row,
            ctx.coarse,
        )  # fmt: skip
        dsink = None
        if needs_dsink or is_per_row:
            delta = (dout.to(lse.dtype) * out).sum(-1).mT - (0 if dlse is None else dlse)
            if problem.sink is not None and needs_dsink:
                dsink = passes.sink_gradient(problem.sink, lse, delta)
            if bias is not None and is_per_row:
                own = passes.row_shift_gradient(problem.sink, lse, dlse, delta)
                dbias = _among_all_queries(own, ctx.ring).sum_to_size(bias.shape)
        return dq, dk, dv, dbias, dsink, None, None


def _among_all_queries(own: Tensor, ring: Ring) -> Tensor:
    """This rank's (B, H, rows, 1) at their positions, with zeros for the other ranks' rows."""
    whole = own.new_zeros(*own.shape[:2], sum(map(size_of, ring.queries)), 1)
    spans = ring.queries[ring.link.rank]
    for span, rows in zip(spans, own.split([span.size for span in spans], 2), strict=True):
        whole.narrow(2, *span).copy_(rows)
    return whole


def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, ring: Ring, coarse: CoarseRows | None = None
) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = q.shape
    out = wide_zeros((batch, length, heads, v.shape[3]), q)
    lse = out.new_full((batch, heads, length), -inf)
    if problem.sink is not None:
        lse.copy_(problem.sink[:, None])

    def attend(call: _Call) -> None:
        rows = call.block.rows
        part, part_lse, _ = passes.forward(q[:, rows], call.k, call.v, call.problem, ring.backend)
        if coarse:
            part_lse = coarse.rebase(lse, rows, part_lse, (q[:, rows], call.k, call.problem))
        merge(out[:, rows], lse[:, :, rows], part, part_lse)

    for _ in _circulate(k, v, problem, ring, attend):
        pass
    return out.to(q.dtype), coarse.finish(lse) if coarse else lse


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    ring: Ring,
    needs_dbias: bool = False,
    coarse: CoarseRows | None = None,
) -> Gradients:
    dq = wide_zeros(q.shape, q)
    dbias = lse.new_zeros(problem.bias.shape) if needs_dbias and problem.bias is not None else None

    def differentiate(call: _Call) -> tuple[slice, Tensor, Tensor]:
        rows = call.block.rows
        inputs = q[:, rows], call.k, call.v
        parts = empty_gradients(*inputs, lse, None if dbias is None else call.problem.bias)
        given = dout[:, rows], None if dlse is None else dlse[:, :, rows], lse[:, :, rows]
        if coarse:
            given = coarse.localise(rows, *given, (q[:, rows], call.k, call.problem))
        own_dout, own_dlse, own_lse = given
        delta = passes.backward(
            own_dout, own_dlse, *inputs, out[:, rows], own_lse, call.problem, parts, ring.backend
        )
        add(dq[:, rows], parts.dq)
        if dbias is not None and (part := parts.dbias) is not None:
            if part.shape[3] == 1:
                column = _single_key_gradient(own_dout, q[:, rows], own_lse, delta, call, ring)
                part = column.sum_to_size(part.shape)
            _bias_block(dbias, call.block).add_(part)
        return call.block.columns, parts.dk, parts.dv

    last = len(ring.steps(problem)) - 1
    arrival = None
    for step, key_parts in enumerate(_circulate(k, v, problem, ring, differentiate)):
        # Awaited only now, so that the transfer has had this step's compute to hide behind.
        dk, dv = arrival() if arrival else (wide_zeros(k.shape, k), wide_zeros(v.shape, v))
        while key_parts:
            _add_key_parts(dk, dv, *key_parts.pop())
        if step < last:
            arrival = ring.link.shift((dk, dv), 1, ring.key_count(step + 1), GRADIENTS_TAG)

    # The sums are complete, so they can travel in the inputs' dtype.
    dk, dv = dk.to(k.dtype), dv.to(v.dtype)
    arrival = ring.link.shift((dk, dv), -last, ring.key_count(0), GRADIENTS_TAG) if last else None
    dq = dq.to(q.dtype)
    dk, dv = arrival() if arrival else (dk, dv)
    return Gradients(dq, dk, dv, dbias)


class _Call(NamedTuple):
    block: Block
    k: Tensor
    v: Tensor
    problem: Problem


def _single_key_gradient(
    dout: Tensor, q: Tensor, lse: Tensor, delta: Tensor, call: _Call, ring: Ring
) -> Tensor:
    """The gradient of the bias of a block of one key, as (B, H, rows, 1).

    `passes.backward` takes that bias for one that the whole row shares, which moves no weight.
    """
    part, part_lse, _ = passes.forward(q, call.k, call.v, call.problem, ring.backend)
    share = torch.where(part_lse == -inf, 0.0, (part_lse - lse).clamp(max=0).exp())
    return (share * ((dout.to(lse.dtype) * part).sum(-1).mT - delta))[..., None]


def _add_key_parts(
    dk: Tensor, dv: Tensor, columns: slice, dk_part: Tensor, dv_part: Tensor
) -> None:
    add(dk[:, columns], dk_part)
    add(dv[:, columns], dv_part)


def _circulate(
    k: Tensor, v: Tensor, problem: Problem, ring: Ring, visit: Callable[[_Call], Result]
) -> Iterator[list[Result]]:
    """Visits each step's calls while the next step's keys are under way, and yields the results.

    Only `visit` sees the keys, so that they are freed as soon as their step ends.
    """
    steps = ring.steps(problem)
    held = [x.contiguous() for x in (k, v, problem.segment_ids_k) if x is not None]
    for step, blocks in enumerate(steps):
        arrival = None
        if step + 1 < len(steps):
            arrival = ring.link.shift(held, 1, ring.key_count(step + 1), KEYS_TAG)
        yield [visit(_call(block, problem, ring, *held)) for block in blocks]
        if arrival:
            held = arrival()


def _call(
    block: Block, problem: Problem, ring: Ring, k: Tensor, v: Tensor, k_ids: Tensor | None = None
) -> _Call:
    q_ids = problem.segment_ids_q
    # ALiBi measures from the bottom-right diagonal. Its offsets are also dropout's coordinates.
    row_offset = block.row_position
    if problem.alibi_slopes is not None:
        row_offset += sum(map(size_of, ring.keys)) - sum(map(size_of, ring.queries))
    local = problem._replace(
        lower=block.lower,
        upper=block.upper,
        bottom_right=False,
        row_offset=row_offset,
        col_offset=block.column_position,
        bias=None if problem.bias is None else _bias_block(problem.bias, block),
        segment_ids_q=None if q_ids is None else q_ids[:, block.rows].contiguous(),
        segment_ids_k=None if k_ids is None else k_ids[:, block.columns].contiguous(),
        sink=None,
    )
    return _Call(block, k[:, block.columns], v[:, block.columns], local)


def _bias_block(bias: Tensor, block: Block) -> Tensor:
    sides = (2, block.row_position, block.rows), (3, block.column_position, block.columns)
    for dim, position, extent in sides:
        if bias.shape[dim] > 1:
            bias = bias.narrow(dim, position, extent.stop - extent.start)
    return bias
