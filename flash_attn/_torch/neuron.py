"""The operators once more, for `torch.compile` on a Neuron device.

Its compiler lowers whole graphs, and has no way to call back into an operator of ours. One that is
made with torch-neuronx's `nki_op` is traced through instead, down to its kernels.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from torch import SymFloat, SymInt, Tensor
from torch_neuronx import nki_op

from flash_attn._problem import Problem
from flash_attn._torch import operators, schema
from flash_attn._torch.kvcache import operator as cache_operator
from flash_attn.backends.portable_append import Update

_HINTS = {
    "dlse": Tensor | None,
    "needs_dbias": bool,
    "backend": str | None,
    **typing.get_type_hints(Problem),
    **typing.get_type_hints(Update),
    **dict.fromkeys(("q", "k", "v", "k_cache", "v_cache", "out", "lse", "dout"), Tensor),
}


def _fixed(value: Any) -> Any:
    """Kernels are compiled for fixed sizes and options, so this makes the tracer fix them."""
    if isinstance(value, (SymInt, SymFloat)):
        return int(value) if isinstance(value, SymInt) else float(value)
    if isinstance(value, Tensor) and any(isinstance(size, SymInt) for size in value.shape):
        return value.view([int(size) for size in value.shape])
    return value


def _define(
    name: str,
    results: int,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    mutated: tuple[str, ...] = (),
) -> Any:
    parameters = schema.ARGUMENTS[name].split()
    rng_position = parameters.index("rng_state")

    def body(*given: Any) -> Any:
        arguments = list(map(_fixed, given))
        # Run eagerly, `nki_op` narrows int64. A state that was drawn on Neuron loses nothing by it.
        if arguments[rng_position] is not None:
            arguments[rng_position] = arguments[rng_position].long()
        return kernel(*arguments)

    # `nki_op` reads the schema from the signature.
    body.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [_parameter(each) for each in parameters],
        return_annotation=tuple[(Tensor,) * results],  # type: ignore[misc]
    )
    own_name = f"flash_attn::neuron_{name.removeprefix('attention_')}"
    return nki_op(own_name, body, mutates_args=mutated, fake_fn=fake)


def _parameter(name: str) -> inspect.Parameter:
    default = schema.DEFAULTS.get(name, inspect.Parameter.empty)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=default, annotation=_HINTS[name])


attention_forward = _define(
    "attention_forward", 2, operators.forward_kernel, operators.forward_fake
)
attention_backward = _define(
    "attention_backward", 5, operators.backward_kernel, operators.backward_fake
)
append_and_attend = _define(
    "append_and_attend",
    2,
    cache_operator.append_kernel,
    operators.forward_fake,
    mutated=("k_cache", "v_cache"),
)

attention_forward.register_autograd(
    functools.partial(operators.differentiate, backward=attention_backward),
    setup_context=operators.setup_context,
)
attention_backward.register_autograd(operators.refuse_second_derivative)
