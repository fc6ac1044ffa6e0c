"""Ring attention (Liu, Zaharia and Abbeel, 2023). Internal: import it from `flash_attn.jax`.

Queries stay, while keys and values pass from rank to rank. In the backward, their gradients
follow them around the ring and arrive home after a last hop.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from flash_attn._core import checks
from flash_attn.jax._api import arguments
from flash_attn.jax._backends.problem import Problem, accumulator_dtype, is_symbolic, lse_shape
from flash_attn.jax._backends.selection import Choice, choose
from flash_attn.jax._backends.types import (
    all_varying,
    untyped_backward,
    untyped_forward,
    varying_like,
)
from flash_attn.jax._backends.unfused import row_factor
from flash_attn.jax._ring.layout import chunks_by_rank
from flash_attn.jax._ring.schedule import Bounds, Meeting, Side, plan
from flash_attn.jax._transforms import passes
from flash_attn.jax._transforms.autodiff import output_cotangents

State = TypeVar("State")
Sums = tuple[Array, Array, Array]  # dq, dk, dv


def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: Hashable,
    layout: str | None = None,
    length: int | tuple[int, int] | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    segment_ids: Array | tuple[Array, Array] | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    dropout_rng: Array | None = None,
) -> Any:
    """`flash_attn_func` on a sequence that `shard_map` has split over the mesh axis `axis_name`.

    q, k, v, `segment_ids` and the results are this rank's parts.

    Args:
        layout: "contiguous" or "zigzag", as given to `arrange_sequence`. Needed whenever
            position matters: with `causal`, a window, dropout or `length`.
        length: The whole sequence's length before `arrange_sequence` padded it, or a pair for
            queries and keys. Padding is hidden, and gives zeros.
        dropout_rng: With the same key on every rank, the mask is that of a single device.
    """
    q, k, v = arguments.qkv(q, k, v)
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    if q.size == 0 or k.size == 0:
        raise ValueError(f"a rank needs queries and keys, but q is {q.shape} and k is {k.shape}")
    options = arguments.scalar_options(
        q, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, dropout_rng
    )
    q_ids, k_ids = arguments.segment_ids(segment_ids, q, k)
    problem = replace(options, segment_ids_q=q_ids, segment_ids_k=k_ids)
    try:
        ranks = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name is {axis_name!r}, but no enclosing jax.shard_map has such an axis"
        ) from None

    if layout is not None:
        chunks_by_rank(ranks, layout)
    if (problem.lower, problem.upper, length) == (None, None, None) and not problem.dropout_p:
        layout = "contiguous"  # any order gives the same result, and this one the fewest calls
    elif layout is None:
        raise ValueError(
            "layout must be 'contiguous' or 'zigzag' with causal, a window, dropout or length, "
            "since the result depends on each token's position"
        )
    arguments.check_static(length=length)
    q_length, k_length = length if isinstance(length, (tuple, list)) else (length, length)
    sides = _side("q", q, ranks, layout, q_length), _side("k", k, ranks, layout, k_length)
    choice = choose(backend, q, k, v, replace(problem, bottom_right=False))  # as its parts are
    ring = _Ring(choice, axis_name, ranks, layout, *sides)
    out, lse = _run(ring, q, k, v, problem)
    return (out, lse) if return_lse else out


def _side(name: str, x: Array, ranks: int, layout: str, length: int | None) -> Side:
    chunks, rows = chunks_by_rank(ranks, layout).shape[1], x.shape[1]
    if is_symbolic(rows):
        raise ValueError(
            f"{name} has the symbolic length {rows}, but a ring is planned from the lengths; "
            "give jax.export a number for it"
        )
    if rows % chunks:
        raise ValueError(
            f"{name} has {rows} positions on each rank, but zigzag needs an even number; "
            "pad with arrange_sequence and pass length"
        )
    if length is not None and not (isinstance(length, int) and 0 <= length <= ranks * rows):
        raise ValueError(f"length must be an integer from 0 to {ranks * rows}, not {length!r}")
    return Side(rows // chunks, ranks * rows if length is None else length)


@dataclass(frozen=True)
class _Ring:
    choice: Choice
    axis_name: Hashable
    ranks: int
    layout: str
    queries: Side
    keys: Side

    def send(self, tree: State) -> State:
        hops = [(rank, (rank + 1) % self.ranks) for rank in range(self.ranks)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.axis_name, hops), tree)

    def q_chunk(self, x: Array, at: Meeting, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, at.q_slot, self.queries.chunk_size, axis)

    def k_chunk(self, x: Array, at: Meeting) -> Array:
        return lax.dynamic_slice_in_dim(x, at.k_slot, self.keys.chunk_size, 1)

    def circulate(
        self,
        k: Array,
        v: Array,
        problem: Problem,
        meet: Callable[[Meeting, Array, Array, Problem, State], State],
        state: State,
        after_step: Callable[[State, State], State] = lambda _, state: state,
        before_step: Callable[[State], State] = lambda state: state,
    ) -> State:
        """Calls `meet` with each chunk of keys and values that a chunk of queries can see."""
        bounds = (problem.lower, problem.upper)
        schedule = plan(self.ranks, self.layout, self.queries, self.keys, bounds)

        def step(carry: tuple[Any, State], meetings: Array) -> tuple[tuple[Any, State], None]:
            visiting, state = carry
            k, v, k_ids = visiting

            def call(bounds: Bounds | None, at: Meeting, state: State) -> State:
                if bounds is None:
                    return state
                part = self._part(replace(problem, segment_ids_k=k_ids), bounds, at, k.shape[0])
                return meet(at, self.k_chunk(k, at), self.k_chunk(v, at), part, state)

            def dispatch(state: State, fields: Array) -> tuple[State, None]:
                at = Meeting(*fields)
                calls = [partial(call, bounds) for bounds in schedule.variants]
                return lax.switch(at.variant, calls, at, state), None

            # The transfers do not depend on this step's work, so XLA may overlap the two.
            arriving = self.send(visiting)
            worked, _ = lax.scan(dispatch, before_step(state), meetings)
            return (arriving, after_step(state, worked)), None

        steps = jnp.asarray(schedule.table)[lax.axis_index(self.axis_name)]
        (_, state), _ = lax.scan(step, ((k, v, problem.segment_ids_k), state), steps)
        return state

    def _part(self, problem: Problem, bounds: Bounds, at: Meeting, batch: int) -> Problem:
        """The problem of one chunk of queries and one of keys."""
        part = replace(problem, lower=bounds[0], upper=bounds[1], bottom_right=False)
        if problem.segment_ids_q is not None and problem.segment_ids_k is not None:
            q_ids = self.q_chunk(problem.segment_ids_q, at)
            k_ids = self.k_chunk(problem.segment_ids_k, at)
            part = replace(part, segment_ids_q=q_ids, segment_ids_k=k_ids)
        if problem.dropout_origin is not None:
            origin = problem.dropout_origin.at[2:].set(jnp.stack([at.q_position, at.k_position]))
            part = replace(part, dropout_origin=origin)
        chunks = chunks_by_rank(self.ranks, self.layout).size
        if any(side.length < chunks * side.chunk_size for side in (self.queries, self.keys)):
            used = jnp.full(batch, at.q_used), jnp.full(batch, at.k_used)
            part = replace(part, seqused_q=used[0], seqused_k=used[1])
        return part


@partial(jax.jit, static_argnums=0)
def _run(ring: _Ring, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
    q = varying_like(q, lax.axis_index(ring.axis_name))
    return _attention(ring, *all_varying(q, k, v, problem))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(ring: _Ring, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
    return untyped_forward(partial(_forward, ring), q, k, v, problem)


def _save(ring: _Ring, *primals: Any) -> tuple[tuple[Array, Array], Any]:
    q, k, v, problem = custom_vjp_primal_tree_values(primals)
    outputs = untyped_forward(partial(_forward, ring), q, k, v, problem)
    out, lse = checkpoint_name(outputs, problem.checkpoint_name)
    return (out, lse), (q, k, v, out, lse, problem)


def _differentiate(ring: _Ring, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Any, ...]:
    q, k, v, out, *_ = saved
    dout, dlse = output_cotangents(out, cotangents)
    return *untyped_backward(partial(_backward, ring), (q, k, v), dout, dlse, saved), None


_attention.defvjp(_save, _differentiate, symbolic_zeros=True)


def _forward(ring: _Ring, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
    def merge(
        at: Meeting, k: Array, v: Array, part: Problem, state: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        out, lse = state
        new_out, new_lse = passes.forward(ring.choice, ring.q_chunk(q, at), k, v, part)
        old_lse = ring.q_chunk(lse, at, axis=2)
        total = jnp.logaddexp(old_lse, new_lse)
        # Not from `total`, whose rounding would keep the two shares from adding up to 1.
        share = row_factor(jax.nn.sigmoid(new_lse - jnp.where(new_lse == -jnp.inf, 0, old_lse)))
        merged = ring.q_chunk(out, at) * (1 - share) + new_out.astype(out.dtype) * share
        return (
            lax.dynamic_update_slice_in_dim(out, merged, at.q_slot, 1),
            lax.dynamic_update_slice_in_dim(lse, total, at.q_slot, 2),
        )

    wide = accumulator_dtype(q)
    nothing = (
        jnp.zeros_like(q, wide, (*q.shape[:3], v.shape[3])),
        jnp.full_like(q, -jnp.inf, wide, lse_shape(q)),
    )
    out, lse = ring.circulate(k, v, problem, merge, nothing)
    return out.astype(q.dtype), lse


def _backward(ring: _Ring, dout: Array, dlse: Array | None, saved: Any) -> Sums:
    q, k, v, out, lse, problem = saved

    def accumulate(at: Meeting, k: Array, v: Array, part: Problem, sums: Sums) -> Sums:
        rows = partial(ring.q_chunk, at=at)
        dlse_rows = None if dlse is None else rows(dlse, axis=2)
        dq, dk, dv, *_ = passes.backward(
            ring.choice, rows(dout), dlse_rows, rows(q), k, v, rows(out), rows(lse, axis=2), part
        )
        return (
            _add_rows(sums[0], dq, at.q_slot),
            _add_rows(sums[1], dk, at.k_slot),
            _add_rows(sums[2], dv, at.k_slot),
        )

    # A step sums into fresh zeros, so that it need not wait for the sums on their way to it.
    def start_afresh(sums: Sums) -> Sums:
        return sums[0], jnp.zeros_like(sums[1]), jnp.zeros_like(sums[2])

    def join_arrivals(before: Sums, worked: Sums) -> Sums:
        dk, dv = ring.send(before[1:])
        return worked[0], dk + worked[1], dv + worked[2]

    zeros = (
        jnp.zeros_like(q, lse.dtype),
        jnp.zeros_like(k, lse.dtype),
        jnp.zeros_like(v, lse.dtype),
    )
    dq, dk, dv = ring.circulate(k, v, problem, accumulate, zeros, join_arrivals, start_afresh)
    dk, dv = ring.send((dk.astype(k.dtype), dv.astype(v.dtype)))
    return dq.astype(q.dtype), dk, dv


def _add_rows(total: Array, rows: Array, start: Array) -> Array:
    old = lax.dynamic_slice_in_dim(total, start, rows.shape[1], 1)
    return lax.dynamic_update_slice_in_dim(total, old + rows.astype(total.dtype), start, 1)
