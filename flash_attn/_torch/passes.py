"""The forward and backward on real tensors: all that lies between autograd and a backend.

Only a compiler for Neuron traces them, and it has no indices to check.
"""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from flash_attn._core.checks import MAX_ROWS
from flash_attn._problem import FP8, Gradients, Problem, indices, sizes
from flash_attn._torch import arguments, overlap, private
from flash_attn._torch.buffers import empty_gradients, empty_like, empty_lse, empty_results
from flash_attn.backends import append_checks, selection
from flash_attn.backends.portable_append import Update

NO_FP8_BACKWARD = "attention in FP8 (float8_e4m3fn) has no backward; train in 16 bits"


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    forced: str | None = None,
    with_lse: bool = True,
    update: Update | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, selection.Plan]:
    """`out`, which is made unless given, the LSE or None, and the plan that made them.

    With an `update`, k and v are caches, and whatever can raise does so before they are touched.
    """
    if q.numel() > MAX_ROWS:  # backends check sizes too, but `out` is allocated first
        sizes.check(q, k, problem)
    if private.deterministic_algorithms():
        problem = problem._replace(deterministic=True)
    plan = selection.select(q, k, v, problem, forced)
    if plan.has_indices and indices.checks_enabled(q) and not is_compiling():
        if update is None:
            indices.check(q, k, problem)
        else:
            append_checks.check(q, k, update, problem)
    if selection.recorders:
        selection.note("forward", plan.name)
    try:
        if out is None:
            if plan.attend and not update and (found := plan.attend(q, k, v, problem, with_lse)):
                return *found, plan
            out, lse = empty_results(q, plan.value_dim, with_lse, plan.gpu, plan.dtype)
        else:
            overlap.check_out(out, _named_inputs(q, k, v, problem, update, plan))
            increment_version(out)
            lse = empty_lse(q) if with_lse else None  # type: ignore[assignment]
        if update is None:
            plan.backend.forward(q, k, v, problem, out, lse)
        else:
            if problem.k_descale is not problem.v_descale and not is_compiling():
                append_checks.check_latent_descales(k, v, problem)
            if update.v is None:
                update = append_checks.with_latent_values(update, k, v)
            plan.append_and_attend(q, k, v, update, problem, out, lse)
    except Exception:
        # Rare causes are named only now, which keeps their checks out of a good call's time.
        for argument, tensor in zip("qkv", (q, k, v), strict=True):
            arguments.check_is_tensor(argument, tensor)
        sizes.check(q, k, problem)
        raise
    return out, lse, plan


def _named_inputs(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, update: Update | None, plan: selection.Plan
) -> list[tuple[str, object]]:
    named: list[tuple[str, object]] = [(Problem._fields[i], problem[i]) for i in plan.tensor_fields]
    if update is None:
        return [("q", q), ("the keys", k), ("the values", v), *named]
    named += zip(Update._fields, update, strict=True)
    return [("q", q), ("k_cache", k), ("v_cache", v), *named]


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    gradients: Gradients,
    forced: str | None = None,
    plan: selection.Plan | None = None,
) -> Tensor:
    """Fills `gradients` and returns delta. `plan` is the forward's, if that is known."""
    problem, plan = _plan_backward(q, k, v, problem, forced, plan)
    return _fill(dout, dlse, q, k, v, out, lse, problem, gradients, plan)


def new_gradients(
    tensors: tuple[Any, ...],
    problem: Problem,
    needs_dbias: bool,
    forced: str | None = None,
    plan: selection.Plan | None = None,
    with_delta: bool = True,
    may_round_dbias: bool = False,
) -> tuple[Gradients, Tensor]:
    """`backward` of its first seven arguments, without buffers. An unwanted delta may be None.

    With `may_round_dbias`, dbias may have the bias's dtype instead of the LSE's.
    """
    dout, dlse, q, k, v, out, lse = tensors
    problem, plan = _plan_backward(q, k, v, problem, forced, plan)
    if plan.differentiate and dlse is None and not needs_dbias:
        delta = empty_like(lse, plan.gpu) if with_delta else None
        if found := plan.differentiate(dout, q, k, v, out, lse, problem, delta):
            return found, delta  # type: ignore[return-value]
    bias = problem.bias if needs_dbias else None
    rounded = needs_dbias and may_round_dbias and getattr(plan.backend, "rounds_dbias", False)
    gradients = empty_gradients(q, k, v, lse, bias, plan.gpu, rounded)
    return gradients, _fill(dout, dlse, q, k, v, out, lse, problem, gradients, plan)


def why_forward_only(k: Tensor, problem: Problem) -> str | None:
    if k.dtype is FP8:
        return NO_FP8_BACKWARD
    if problem.qv is not None:
        return "attention with qv has no backward; to train, join qv to q and v to k"
    if problem.indices is not None:
        return "attention with indices has no backward; to train, give flash_attn_func a mask"
    return None


def _plan_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    forced: str | None,
    plan: selection.Plan | None,
) -> tuple[Problem, selection.Plan]:
    if not (
        problem.block_table is problem.cache_batch_idx is None
        and problem.leftpad_k is problem.tree_mask is None
    ):
        raise NotImplementedError(
            "attention over a KV cache (block_table, cache_batch_idx, leftpad_k, tree_mask) has no "
            "backward; gather the keys and values into packed tensors to train"
        )
    if private.deterministic_algorithms():
        problem = problem._replace(deterministic=True)
        forced, plan = plan.name if plan else forced, None  # the forward may not have needed it
    if plan is None:
        plan = selection.select(q, k, v, problem, forced)
    if plan.backward_refusal:
        if reason := why_forward_only(k, problem):
            raise NotImplementedError(reason)
        plan = selection.select_for_backward(q, k, v, problem, plan)
    if plan.has_indices and indices.checks_enabled(q) and not is_compiling():
        indices.check(q, k, problem)
    if selection.recorders:
        selection.note("backward", plan.name)
    return problem, plan


def _fill(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    gradients: Gradients,
    plan: selection.Plan,
) -> Tensor:
    delta, dbias = empty_like(lse, plan.gpu), gradients.dbias
    if dbias is not None and dbias.shape[3] <= 1:
        gradients = gradients._replace(dbias=None)
    plan.backend.backward(dout, dlse, q, k, v, out, lse, problem, delta, gradients)
    if dbias is not None and dbias.shape[3] == 1:  # at 0 there are no keys
        dbias.copy_(row_shift_gradient(problem.sink, lse, dlse, delta).sum_to_size(dbias.shape))
    return delta


def row_shift_gradient(
    sink: Tensor | None, lse: Tensor, dlse: Tensor | None, delta: Tensor
) -> Tensor:
    """The gradient of a bias that a row's keys share, as (B, H, Sq, 1).

    Such a shift moves only the LSE and the sink's share. Summing dS instead would cancel to the
    same value and leave the rounding errors of `out` behind.
    """
    gradient = torch.zeros_like(lse) if dlse is None else dlse
    if sink is not None:
        gradient = gradient + (sink[:, None] - lse).exp() * delta
    return torch.where(lse == -inf, 0.0, gradient)[..., None]


def sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient is -probability * delta."""
    per_row = torch.where(lse == -inf, 0.0, (sink[:, None] - lse).exp() * delta)
    return -per_row.sum((0, 2) if lse.dim() == 3 else 1)
