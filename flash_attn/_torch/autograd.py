"""Differentiable attention, by whichever way `dispatch` chooses."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from flash_attn._problem import Gradients, Problem
from flash_attn._torch import dispatch, operators, passes, private, schema
from flash_attn.backends.selection import Plan


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    backend: str | None = None,
    with_lse: bool = True,
    given: Collection[object] | None = None,
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE of a checked problem. Without `with_lse`, the LSE may be None.

    `given` holds at least the problem's tensors, and spares a look at all its other fields.
    """
    inputs: tuple[Tensor, ...] = q, k, v
    others = problem if given is None else given
    way = dispatch.choose((q, k, v, *others) if others else inputs)
    if way != dispatch.DIRECT:
        run = _Transformable.apply if way == dispatch.FUNCTION else operators.attention_forward
        if dispatch.compiles_for_neuron(q):
            from flash_attn._torch import neuron  # which needs torch-neuronx

            run = neuron.attention_forward
        return run(q, k, v, *schema.flatten(problem, backend))  # type: ignore[no-any-return]
    if others and (problem.bias is not None or problem.sink is not None):
        inputs += tuple(x for x in (problem.bias, problem.sink) if x is not None)
    if is_grad_enabled():
        for tensor in inputs:
            if tensor.requires_grad:
                results = _apply_direct((problem, backend, with_lse), *map(private.unwrap, inputs))
                return results if with_lse else (results, None)  # type: ignore[no-any-return, return-value]
    out, lse, _ = passes.forward(q, k, v, problem, backend, with_lse)
    return out, lse


def backward(
    dout: Tensor | None,
    dlse: Tensor | None,
    saved: tuple[Tensor, ...],
    problem: Problem,
    plan: Plan | None,
    needs_dbias: bool = False,
    buffers: Gradients | None = None,
    with_delta: bool = True,
) -> tuple[Gradients, Tensor]:
    """Gradients and delta, from q, k, v, out and the LSE. Only a direct call fills `buffers`.

    `plan` is that of a direct forward, which has looked at the tensors that it saved.
    """
    q, k, v, out, lse = saved
    tensors = (torch.zeros_like(out) if dout is None else dout, dlse, q, k, v, out, lse)
    unseen = (q, dout, dlse) if plan else tensors
    # With `create_graph`, the operator's node is what refuses a second derivative.
    if dispatch.choose((*unseen, *(buffers or ()))) != dispatch.DIRECT or torch.is_grad_enabled():
        dq, dk, dv, dbias, delta = operators.attention_backward(
            *tensors, needs_dbias, *schema.flatten(problem, plan.name if plan else None)
        )
        return Gradients(dq, dk, dv, dbias if needs_dbias else None), delta
    if buffers is None:
        return passes.new_gradients(
            tensors, problem, needs_dbias, None, plan, with_delta, may_round_dbias=True
        )
    return buffers, passes.backward(*tensors, problem, buffers, None, plan)


class _Direct(torch.autograd.Function):
    """Every argument costs host time, so the bias and the sink follow only if there are any."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Problem, str | None, bool],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *_: Tensor,
    ) -> Any:
        problem, backend, with_lse = call
        out, lse, ctx.plan = passes.forward(q, k, v, problem, backend)
        operators.save(ctx, (q, k, v, out, lse), problem, ctx.plan.tensor_fields)
        return (out, lse) if with_lse else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Any, ...]:
        saved, problem = operators.restore(ctx)
        bias, sink = problem.bias, problem.sink
        needs_dbias = bias is not None and ctx.needs_input_grad[4]
        (dq, dk, dv, dbias), delta = backward(
            dout, dlse, saved, problem, ctx.plan, needs_dbias, with_delta=sink is not None
        )
        gradients = (None, dq, dk, dv) if bias is None else (None, dq, dk, dv, dbias)
        if sink is None:
            return gradients
        needs_dsink = ctx.needs_input_grad[-1]
        return *gradients, passes.sink_gradient(sink, saved[-1], delta) if needs_dsink else None


_apply_direct = private.bare_apply(_Direct)


class _Transformable(torch.autograd.Function):
    """The forward operator in the form that `torch.func` asks for."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return operators.attention_forward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        operators.setup_context(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        return operators.differentiate(ctx, dout, dlse, _TransformableBackward.apply)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("flash_attn has no forward-mode derivative; use reverse mode")


class _TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return operators.attention_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        operators.refuse_second_derivative()

    jvp = backward
