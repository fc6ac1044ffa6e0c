"""Differentiable attention on a checked problem. Internal."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from flash_attn.jax._backends.problem import Problem, accumulator_dtype, lse_shape, sum_to_shape
from flash_attn.jax._backends.selection import Choice, choose
from flash_attn.jax._backends.types import (
    all_varying,
    sharded_like,
    standard_promotion,
    untyped_backward,
    untyped_forward,
)
from flash_attn.jax._transforms import passes


def attend(
    q: Array, k: Array, v: Array, problem: Problem, backend: str | None
) -> tuple[Array, Array]:
    """`out` and `lse`."""
    return _attend(choose(backend, q, k, v, problem), q, k, v, problem)


@partial(jax.jit, static_argnums=0)
def _attend(choice: Choice, q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, Array]:
    q, k, v, problem = all_varying(q, k, v, problem)
    if q.size == 0 or (problem.cu_seqlens_q is not None and problem.cu_seqlens_q.size == 1):
        out = jnp.zeros_like(q, shape=(*q.shape[:-1], v.shape[-1]))
        return out, jnp.full_like(q, -jnp.inf, accumulator_dtype(q), lse_shape(q))
    if k.size == 0:
        # One key that nobody sees stands in for none.
        k, v = (jnp.zeros_like(x, shape=(*x.shape[:-3], 1, *x.shape[-2:])) for x in (k, v))
        if not problem.packed:
            hidden = jnp.zeros_like(q, jnp.bool_, (1, 1, 1, 1))
            problem = replace(problem, bias=hidden, segment_ids_q=None, segment_ids_k=None)
            problem = replace(problem, mask_cells=None, mask_bitmaps=None, mask_intervals=None)
    return _attention(
        choice, q, k, v, problem.bias, problem.sink, replace(problem, bias=None, sink=None)
    )


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(
    choice: Choice,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    sink: Array | None,
    problem: Problem,
) -> tuple[Array, Array]:
    problem = replace(problem, bias=bias, sink=sink)
    return untyped_forward(partial(passes.forward, choice), q, k, v, problem)


def _save(choice: Choice, *primals: Any) -> tuple[tuple[Array, Array], Any]:
    q, k, v, bias, sink, problem = custom_vjp_primal_tree_values(primals)
    problem = replace(problem, bias=bias, sink=sink)
    outputs = untyped_forward(partial(passes.forward, choice), q, k, v, problem)
    out, lse = checkpoint_name(outputs, problem.checkpoint_name)
    # Residuals are pytrees, so a static flag has to be structure.
    bias_marker = () if bias is not None and primals[3].perturbed else None
    return (out, lse), (q, k, v, out, lse, problem, bias_marker)


def output_cotangents(out: Array, cotangents: tuple[Any, Any]) -> tuple[Array, Array | None]:
    dout, dlse = cotangents
    return (
        jnp.zeros_like(out) if isinstance(dout, SymbolicZero) else dout,
        None if isinstance(dlse, SymbolicZero) else dlse,
    )


def _differentiate(choice: Choice, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Any, ...]:
    q, k, v, out, lse, problem, bias_marker = saved
    needs_dbias = bias_marker is not None
    primals = (q, k, v, problem.bias if needs_dbias else None, problem.sink)
    operands = (*output_cotangents(out, cotangents), q, k, v, out, lse, problem)
    return *untyped_backward(partial(_gradients, choice, needs_dbias), primals, *operands), None


@standard_promotion()
def _gradients(choice: Choice, needs_dbias: bool, *operands: Any) -> tuple[Array | None, ...]:
    dout, dlse, q, k, v, out, lse, problem = operands
    shifts_rows = needs_dbias and problem.bias.shape[3] == 1
    dq, dk, dv, delta, dbias = passes.backward(
        choice, dout, dlse, q, k, v, out, lse, problem, needs_dbias and not shifts_rows
    )
    attends = lse != -jnp.inf
    dsink, sink_terms = None, jnp.zeros_like(lse)
    if problem.sink is not None:
        sink, delta = sharded_like(problem.sink, lse, slice(-2, -1)), sharded_like(delta, lse)
        sink_terms = jnp.where(attends, jnp.exp(sink[:, None] - lse) * delta, 0)
        dsink = -sink_terms.sum(-1 if problem.packed else (0, 2))
    if shifts_rows:
        # A bias that a row's keys share moves only the LSE and the sink's share. Summing the
        # scores' gradients would cancel to the same value and leave `out`'s rounding behind.
        per_row = sink_terms if dlse is None else sink_terms + jnp.where(attends, dlse, 0)
        dbias = sum_to_shape(per_row[..., None], problem.bias.shape)
    if dbias is not None:
        dbias = dbias.astype(problem.bias.dtype)
    return dq, dk, dv, dbias, dsink


_attention.defvjp(_save, _differentiate, symbolic_zeros=True)
