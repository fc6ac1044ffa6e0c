"""Runs a checked cache call, through operators where a compiler or a mode must see it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from flash_attn._problem import Problem, indices
from flash_attn._torch import (
    autograd,
    dispatch,
    forward_only,
    in_place,
    operators,
    passes,
    private,
    schema,
)
from flash_attn.backends import append_checks
from flash_attn.backends.portable_append import Update


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    update: Update | None,
    problem: Problem,
    backend: str | None,
    with_lse: bool,
    given: tuple[object, ...],
    out: Tensor | None = None,
    floats: tuple[Tensor | None, ...] = (),
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE. Like any inference code it runs with gradients on, but has none.

    `given` is that of `autograd.attention`, and `out` has passed `in_place.check`. `floats` are
    the problem's tensors that could require a gradient.
    """
    inputs: tuple[Tensor | None, ...]
    if update is None:
        inputs, positions = (q, k_cache, v_cache), None
    else:
        k, v, cos, sin, _, positions = update
        inputs = (
            (q, k_cache, v_cache, k, v) if cos is None else (q, k_cache, v_cache, k, v, cos, sin)
        )
    inputs += floats
    if is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                call = q, k_cache, v_cache, update, problem, backend, True, given
                message = passes.why_forward_only(k_cache, problem) or forward_only.CACHE
                return forward_only.run(partial(attend, *call), inputs, message)

    if out is not None or positions is not None:
        given += (out, positions)
    way = dispatch.choose(inputs + given)
    if way == dispatch.DIRECT:
        if update is None and indices.checks_enabled(q):
            append_checks.check_ends(q, k_cache, problem)
        out, lse, _ = passes.forward(q, k_cache, v_cache, problem, backend, with_lse, update, out)
        return out, lse
    if update is None:
        if out is None:
            return autograd.attention(q, k_cache, v_cache, problem, backend)
        return in_place.attention(out, q, k_cache, v_cache, problem, backend, with_lse, given)
    if private.may_have_tangents(inputs):  # which the operator would drop in silence
        raise NotImplementedError("flash_attn_with_kvcache has no forward-mode derivative")
    rest = schema.flatten_append(update, problem, backend)
    if dispatch.compiles_for_neuron(q):
        from flash_attn._torch import neuron  # which needs torch-neuronx

        result, lse = neuron.append_and_attend(q, k_cache, v_cache, *rest)
    elif not torch.compiler.is_compiling() and (k_cache.is_neg() or v_cache.is_neg()):
        # The dispatcher cannot write through such a view.
        keys, values = k_cache.resolve_neg(), v_cache.resolve_neg()
        result, lse = _operator(q, keys, values, *rest)
        k_cache.copy_(keys)
        v_cache.copy_(values)
    elif out is not None and in_place.suits_an_operator(out, way):
        return out, _operator_into(out, q, k_cache, v_cache, *rest)
    else:
        result, lse = _operator(q, k_cache, v_cache, *rest)
    return result if out is None else out.copy_(result), lse


def append_kernel(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    update, problem, backend = schema.unflatten_append(rest)
    return passes.forward(q, k_cache, v_cache, problem, backend, True, update, out)[:2]


_ARGUMENTS = f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {schema.APPEND}"
_operator = operators.define_mutating(
    f"append_and_attend({_ARGUMENTS}) -> (Tensor out, Tensor lse)",
    append_kernel,
    operators.forward_fake,
)
_operator_into = operators.define_mutating(
    f"append_and_attend_into(Tensor(c!) out, {_ARGUMENTS}) -> Tensor lse",
    lambda out, *arguments: append_kernel(*arguments, out=out)[1],
    in_place.fake_lse,
)
