"""The `torch.ops.flash_attn` operators, which are what tracers, modes and subclasses see.

Each takes its tensors, and then a `Problem` and a forced backend as `schema` lays them out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_attn._problem import Problem, tensor_fields
from flash_attn._torch import passes, schema
from flash_attn._torch.buffers import empty_gradients, empty_results

# Positions among the forward's arguments.
_BIAS, _SINK = 3 + schema.position("bias"), 3 + schema.position("sink")

_library = torch.library.Library("flash_attn", "FRAGMENT")


def define(signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator for all devices, and returns it."""
    operator = define_mutating(signature, kernel, fake)
    torch.library.register_vmap(operator, _one_by_one(operator), lib=_library)
    return operator


def define_mutating(signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The same without a rule for vmap, which would write to copies."""
    name = _library.define(signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flash_attn::{name}", fake, lib=_library)
    return getattr(torch.ops.flash_attn, name).default


def _one_by_one(operator: Any) -> Callable[..., Any]:
    def batched(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        # The entry of `dims` for a list, such as a shape, is a list too.
        pairs = list(zip(arguments, dims, strict=True))
        results = [
            operator(*(_entry(x, dim, i) if isinstance(dim, int) else x for x, dim in pairs))
            for i in range(max(info.batch_size, 1))
        ]

        def stack(entries: Sequence[Tensor]) -> Tensor:
            return torch.stack(list(entries))[: info.batch_size]

        if isinstance(results[0], Tensor):
            return stack(results), 0
        return tuple(map(stack, zip(*results, strict=True))), (0,) * len(results[0])

    return batched


def _entry(tensor: Tensor, dim: int, index: int) -> Tensor:
    if tensor.shape[dim] == 0:  # an entry of zeros gives the shapes of the empty results
        return tensor.sum(dim, dtype=tensor.dtype).contiguous()
    return tensor.select(dim, index).contiguous()


def forward_kernel(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return passes.forward(q, k, v, *schema.unflatten(rest))[:2]


def forward_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v.shape[-1])


def backward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    lse, needs_dbias, *rest = arguments[6:]
    problem, backend = schema.unflatten(rest)
    (dq, dk, dv, dbias), delta = passes.new_gradients(arguments[:7], problem, needs_dbias, backend)
    return dq, dk, dv, lse.new_empty(0) if dbias is None else dbias, delta


def backward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    _, _, q, k, v, _, lse, needs_dbias, *rest = arguments
    bias = schema.unflatten(rest)[0].bias if needs_dbias else None
    dq, dk, dv, dbias = empty_gradients(q, k, v, lse, bias)
    return dq, dk, dv, lse.new_empty(0) if dbias is None else dbias, lse.new_empty(lse.shape)


attention_forward = define(
    f"attention_forward(Tensor q, Tensor k, Tensor v, {schema.PROBLEM_AND_BACKEND})"
    " -> (Tensor out, Tensor lse)",
    forward_kernel,
    forward_fake,
)
attention_backward = define(
    "attention_backward(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out,"
    f" Tensor lse, bool needs_dbias, {schema.PROBLEM_AND_BACKEND})"
    " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dbias, Tensor delta)",
    backward_kernel,
    backward_fake,
)


def save(ctx: Any, tensors: tuple[Tensor, ...], problem: Problem, present: Sequence[int]) -> None:
    """Saves the problem's tensors at `present` too, so that autograd notices an overwritten one."""
    ctx.set_materialize_grads(False)
    ctx.saved_fields = present
    if present:
        fields: Sequence[Any] = problem
        tensors += tuple(fields[i] for i in present)
        problem = _with_fields(problem, present, [None] * len(present))
    ctx.save_for_backward(*tensors)
    ctx.problem = problem


def restore(ctx: Any) -> tuple[tuple[Tensor, ...], Problem]:
    tensors, present = ctx.saved_tensors, ctx.saved_fields
    if not present:
        return tensors, ctx.problem
    return tensors[: -len(present)], _with_fields(ctx.problem, present, tensors[-len(present) :])


def _with_fields(problem: Problem, positions: Sequence[int], values: Sequence[Any]) -> Problem:
    fields = list(problem)
    for position, value in zip(positions, values, strict=True):
        fields[position] = value
    return Problem._make(fields)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    problem, ctx.backend = schema.unflatten(inputs[3:])
    save(ctx, (*inputs[:3], *output), problem, tensor_fields(problem))


def differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, backward: Any = attention_backward
) -> tuple[Tensor | None, ...]:
    """The gradients of `attention_forward`'s arguments."""
    (q, k, v, out, lse), problem = restore(ctx)
    needed = ctx.needs_input_grad
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, dbias, delta = backward(
        dout, dlse, q, k, v, out, lse, needed[_BIAS], *schema.flatten(problem, ctx.backend)
    )
    gradients = [dq, dk, dv] + [None] * (len(needed) - 3)
    if needed[_BIAS]:
        gradients[_BIAS] = dbias
    if problem.sink is not None and needed[_SINK]:
        gradients[_SINK] = passes.sink_gradient(problem.sink, lse, delta)
    return tuple(gradients)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "flash_attn has no second derivative; for one, use scaled_dot_product_attention under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    )


torch.library.register_autograd(
    attention_forward, differentiate, setup_context=setup_context, lib=_library
)
torch.library.register_autograd(attention_backward, refuse_second_derivative, lib=_library)
