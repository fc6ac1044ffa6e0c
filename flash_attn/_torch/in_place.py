"""Attention into the caller's `out`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import Problem, result_dtype
from flash_attn._torch import arguments, autograd, dispatch, operators, passes, schema
from flash_attn._torch.buffers import empty_lse


def check(out: Tensor, q: Tensor, value_dim: int, inputs: Iterable[Tensor | None]) -> None:
    """All that a tracer can see too. `passes.forward` looks at the memory."""
    arguments.check_tensor("out", out, q)
    if out.dtype is not (dtype := result_dtype(q.dtype)):
        raise TypeError(f"out is {out.dtype}, but must have the result's dtype, {dtype}")
    arguments.match_sizes(out, q, q.dim() - 2)
    checks.check_shape("out", out.shape, (*q.shape[:-1], value_dim), "of the result")
    if torch.is_grad_enabled():
        for tensor in (out, q, *inputs):
            if tensor is not None and tensor.requires_grad:
                raise ValueError(
                    "out cannot be given with gradients, but it or an input requires one; "
                    "leave out `out`, or call under torch.no_grad()"
                )


def attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    backend: str | None,
    with_lse: bool,
    given: Collection[object],
) -> tuple[Tensor, Tensor]:
    """`autograd.attention`, into a checked `out`."""
    way = dispatch.choose((q, k, v, out, *given))
    if way == dispatch.DIRECT:
        return passes.forward(q, k, v, problem, backend, with_lse, None, out)[:2]
    if suits_an_operator(out, way):
        return out, _operator(out, q, k, v, *schema.flatten(problem, backend))
    result, lse = autograd.attention(q, k, v, problem, backend)
    return out.copy_(result), lse


def suits_an_operator(out: Tensor, way: str) -> bool:
    """Transforms and Neuron's compiler need a copy, as does a view that only a flag negates."""
    if way != dispatch.OPERATOR or dispatch.compiles_for_neuron(out):
        return False
    return torch.compiler.is_compiling() or not out.is_neg()


def fake_lse(out: Tensor, q: Tensor, *_: Any) -> Tensor:
    return empty_lse(q)


def _kernel(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return passes.forward(q, k, v, *schema.unflatten(rest), out=out)[1]


_operator = operators.define_mutating(
    "attention_forward_into(Tensor(a!) out, Tensor q, Tensor k, Tensor v,"
    f" {schema.PROBLEM_AND_BACKEND}) -> Tensor lse",
    _kernel,
    fake_lse,
)
