"""Runs a checked cache call, through operators where a compiler or a mode must see it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_attn._problem import Problem, indices
from flash_attn._torch import autograd, dispatch, operators, passes, private, schema
from flash_attn._torch.buffers import empty_results
from flash_attn.backends import portable_append
from flash_attn.backends.portable_append import Update


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    update: Update | None,
    problem: Problem,
    backend: str | None,
    with_lse: bool,
    given: Iterable[object],
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE. Like any inference code it runs with gradients on, but has none.

    `given` is that of `autograd.attention`.
    """
    inputs = (q, k_cache, v_cache, problem.sink, *(update[:4] if update else ()))
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                tracked = [x for x in inputs if x is not None and x.requires_grad]
                with torch.no_grad():
                    results = attend(q, k_cache, v_cache, update, problem, backend, True, given)
                return _WithoutBackward.apply(*results, *tracked)  # type: ignore[no-any-return]

    if dispatch.choose((*inputs, *given)) == dispatch.DIRECT:
        if update is None and indices.checks_enabled(q):
            portable_append.check_ends(q, k_cache, problem)
        out, lse, _ = passes.forward(q, k_cache, v_cache, problem, backend, with_lse, update)
        return out, lse
    if update is None:
        return autograd.attention(q, k_cache, v_cache, problem, backend)
    if private.may_have_tangents(inputs):  # which the operator would drop in silence
        raise NotImplementedError("flash_attn_with_kvcache has no forward-mode derivative")
    rest = schema.flatten(problem, backend)
    if dispatch.compiles_for_neuron(q):
        from flash_attn._torch import neuron  # which needs torch-neuronx

        return neuron.append_and_attend(q, k_cache, v_cache, *update[:5], *rest)  # type: ignore[no-any-return]
    if torch.compiler.is_compiling() or not (k_cache.is_neg() or v_cache.is_neg()):
        return _operator(q, k_cache, v_cache, *update[:5], *rest)  # type: ignore[no-any-return]
    # The dispatcher cannot write through such a view.
    keys, values = k_cache.resolve_neg(), v_cache.resolve_neg()
    out, lse = _operator(q, keys, values, *update[:5], *rest)
    k_cache.copy_(keys)
    v_cache.copy_(values)
    return out, lse


def _kernel(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count = Update._fields.index("positions")
    problem, backend = schema.unflatten(rest[count:])
    return passes.forward(q, k_cache, v_cache, problem, backend, True, Update(*rest[:count]))[:2]


def _fake(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v_cache.shape[-1])


# Not `operators.define`: its rule for vmap would append to copies of the caches.
_library = torch.library.Library("flash_attn", "FRAGMENT")
_library.define(
    "append_and_attend(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v,"
    f" Tensor? cos, Tensor? sin, bool interleaved, {schema.PROBLEM_AND_BACKEND})"
    " -> (Tensor out, Tensor lse)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("append_and_attend", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("flash_attn::append_and_attend", _fake, lib=_library)
_operator = torch.ops.flash_attn.append_and_attend.default


def _refuse_gradient(*_: Any) -> NoReturn:
    raise NotImplementedError("flash_attn_with_kvcache has no backward; train with flash_attn_func")


# An operator, so that a compiler can trace the backward and only running it raises.
_missing_gradient = operators.define(
    "missing_cache_gradient(Tensor dout, SymInt[] shape) -> Tensor",
    _refuse_gradient,
    lambda dout, shape: dout.new_empty(shape),
)


class _WithoutBackward(torch.autograd.Function):
    """Makes a backward raise, where a detached result would drop part of a gradient in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.shapes = [x.shape for x in inputs]
        return out.clone(), lse.clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *[_missing_gradient(dout, shape) for shape in ctx.shapes]
