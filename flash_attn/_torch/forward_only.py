"""Calls without a backward. Like any inference code they run with gradients on, but have none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_attn._problem import Problem
from flash_attn._torch import autograd, operators, passes

CACHE = "flash_attn_with_kvcache has no backward; train with flash_attn_func"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    backend: str | None,
    with_lse: bool,
    given: Collection[object],
) -> tuple[Tensor, Tensor]:
    """`autograd.attention` with `qv` or descales, whose gradients it would drop in silence."""
    inputs = (q, k, v, *given)
    attend = partial(autograd.attention, q, k, v, problem, backend, given=given)
    if torch.is_grad_enabled() and tracked(inputs):
        return run(attend, inputs, passes.why_forward_only(k, problem) or CACHE)
    return attend(with_lse)


def tracked(values: Iterable[object]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and x.requires_grad]


def run(
    attend: Callable[[], tuple[Tensor, Tensor]], inputs: Iterable[object], message: str
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE, whose backward raises `message`."""
    with torch.no_grad():
        results = attend()
    return _WithoutBackward.apply(message, *results, *tracked(inputs))  # type: ignore[no-any-return]


def _refuse_gradient(dout: Tensor, shape: Any, message: str | None = None) -> NoReturn:
    raise NotImplementedError(message or CACHE)


# An operator, so that a compiler can trace the backward and only running it raises.
_missing_gradient = operators.define(
    "missing_cache_gradient(Tensor dout, SymInt[] shape, str? message=None) -> Tensor",
    _refuse_gradient,
    lambda dout, shape, message=None: dout.new_empty(shape),
)


class _WithoutBackward(torch.autograd.Function):
    """Makes a backward raise, where a detached result would drop part of a gradient in silence."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, out: Tensor, lse: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return out.clone(), lse.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.message, ctx.shapes = inputs[0], [x.shape for x in inputs[3:]]

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *[_missing_gradient(dout, x, ctx.message) for x in ctx.shapes]
