"""Every private name of torch that the package uses. Each has a fallback, which is only slower."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


def _perhaps() -> bool:
    return True


def _empty_strided_on_gpu(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _keep_gpu_busy(cycles: int) -> None:
    memory = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    for _ in range(cycles // 100_000 + 1):  # a fill takes at least so many cycles
        memory.zero_()


# Who may be watching a call. Assuming that somebody is sends it through the operators.
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _perhaps)
function_mode_enabled = _find("torch._C:_is_torch_function_mode_enabled", _perhaps)
transforms_active = _find("torch._C:_are_functorch_transforms_active", _perhaps)
jit_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
# Indexed by `PROFILING`, which takes half the time of a call.
PROFILING = "_is_profiler_enabled"
profiler_state = _find("torch.autograd.profiler:__dict__", {})
if PROFILING not in profiler_state:
    profiler_state = {PROFILING: True}

any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _perhaps)
deterministic_algorithms = _find(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)

# What Inductor allocates with, on the current GPU. It takes half the time of `new_empty`.
empty_strided = _find("torch._C:_dynamo.guards._empty_strided_cuda", _empty_strided_on_gpu)
current_gpu = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
spin = _find("torch.cuda:_sleep", _keep_gpu_busy)

# False for the gradients of `is_grads_batched`, which look like plain tensors.
has_storage = _find("torch._C:_has_storage", lambda tensor: False)
# How a view was made, which `can_rewrite_history` needs. None if torch does not tell.
creation_meta = _find("torch._C:_autograd._get_creation_meta")

_check = _find("torch:_check", bool)
_base_apply = _find("torch._C:_FunctionBase.__dict__", {}).get("apply")
_unwrap = _find("torch._C:_functorch.unwrap_if_dead")
unwrap = _unwrap or (lambda tensor: tensor)
_has_dual_level = _find("torch.autograd.forward_ad:_current_level") is not None
_compiler_config = _find("torch._functorch.config")
_has_memory_budget = all(
    hasattr(_compiler_config, name)
    for name in ("activation_memory_budget", "aggressive_recomputation")
)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`, which must not be active.

    Its tensors must have been through `unwrap`: one that has outlived its transform would pass on
    no gradient.
    """
    return _base_apply.__get__(None, function) if _base_apply and _unwrap else function.apply  # type: ignore[no-any-return]


def may_have_tangents(values: Iterable[object]) -> bool:
    """Whether forward-mode differentiation could be following any of these."""
    if _has_dual_level:
        return forward_ad._current_level >= 0
    return any(forward_ad.unpack_dual(x).tangent is not None for x in values if torch.is_tensor(x))


def can_rewrite_history(x: Tensor) -> bool:
    """Whether autograd lets an operation overwrite x, which requires a gradient."""
    if x._base is None:
        return not x.is_leaf
    return not x._base.is_leaf and creation_meta(x).name == "DEFAULT"


def assume_equal(size: int, other: int) -> None:
    """Tells a compiler that two sizes which depend on data are equal. Its program checks that."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow, but loaded by now

    if guard_or_true(size == other):
        _check(size == other)


def may_recompute() -> bool:
    """Whether the compiler is short of memory, and may repeat part of a forward in the backward."""
    if not _has_memory_budget:
        return True
    config = _compiler_config
    return bool(config.activation_memory_budget < 1 or config.aggressive_recomputation)
