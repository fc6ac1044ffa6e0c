"""Which backend takes a call. Internal."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.compiler import is_compiling

from flash_attn._core import capabilities, features
from flash_attn._core.capabilities import WIDE
from flash_attn._core.environment import (
    forced_backend,
    is_on,
    is_preference,
    preferred,
    triton_on_amd,
)
from flash_attn._core.warnings import FallbackWarning
from flash_attn._problem import is_latent, result_dtype, tensor_fields
from flash_attn.backends import orders, portable_append

if TYPE_CHECKING:
    from torch import Tensor

    from flash_attn._problem import Gradients, Problem
    from flash_attn.backends.contract import Backend

# Name -> (module, attribute). Without an attribute the module is the backend.
_LOCATIONS: dict[str, tuple[str, str | None]] = {
    "sm90": ("flash_attn.backends.native.nvidia", "sm90"),
    "sm80": ("flash_attn.backends.native.nvidia", "sm80"),
    "hip": ("flash_attn.backends.native.hip", "hip"),
    "triton": ("flash_attn.backends.triton", None),
    "neuron": ("flash_attn.backends.neuron", None),
    "aten": ("flash_attn.backends.aten", None),
    "tiled": ("flash_attn.backends.tiled", None),
}
NAMES = tuple(_LOCATIONS)
# It saves time where it can, and leaves the rest to the device's own backend, which is no fallback.
_SHORTCUT = "aten"


class Verdict(NamedTuple):
    name: str
    refusal: str | None
    # Whether another call with the same needs must get it too.
    lasting: bool = True
    # Whether the backend has no kernel for such a call anywhere, so that no remedy would bring it.
    by_design: bool = False


class Run(NamedTuple):
    direction: str  # "forward" or "backward"
    backend: str


class Plan(NamedTuple):
    """What all calls with the same device, needs and forced backend share, in every pass."""

    name: str
    backend: Backend
    append_and_attend: Callable[..., None]
    attend: Callable[..., tuple[Tensor, Tensor] | None] | None
    differentiate: Callable[..., Gradients | None] | None
    length_refusal: Callable[[Tensor, Tensor, Tensor, Problem], str | None] | None
    # Why this backend cannot run the backward too.
    backward_refusal: str | None
    gpu: int | None
    dtype: torch.dtype  # of `out`
    value_dim: int
    has_indices: bool
    tensor_fields: tuple[int, ...]


_loaded: dict[str, Backend | str] = {}
_orders: dict[torch.device, tuple[str, ...]] = {}
_plans: dict[tuple[object, ...], Plan] = {}
_warned: set[str] = set()
# Not per thread, because autograd runs an accelerator's backward on a thread of its own.
recorders: list[list[Run]] = []


def select(q: Tensor, k: Tensor, v: Tensor, problem: Problem, forced: str | None = None) -> Plan:
    """Who takes a call. Raises if a forced backend refuses, or if all do.

    `forced` names a backend. From the environment it may instead list several to try first.
    """
    forced = forced or forced_backend()
    needed = features.features_of(problem)
    head_dim = q.shape[-1]
    if head_dim > WIDE and _is_latent(k, v):
        needed += ("latent",)
    key = q.device, q.dtype, k.dtype, head_dim, v.shape[-1], needed, forced, triton_on_amd()
    plan = _plans.get(key)
    if plan is None and (own_order := orders.of_call(q, k, v, problem)):
        key += (own_order,)  # type: ignore[assignment]
        plan = _plans.get(key)
    if plan is not None and not (plan.length_refusal and plan.length_refusal(q, k, v, problem)):
        return plan

    refused: list[Verdict] = []
    for verdict in _verdicts(q, k, v, problem, forced):
        if verdict.refusal is None:
            plan = _make_plan(verdict.name, q, k, v, problem)
            # A device's own kernels are no fallback, whatever a call tries before them.
            if forced or verdict.name != order(q.device)[0]:
                _warn_once(verdict.name, [each for each in refused if each.name != _SHORTCUT])
            if all(earlier.lasting for earlier in refused):
                _plans[key] = plan
            return plan
        if forced and not is_preference(forced):
            raise ValueError(
                f"backend {forced!r} was forced but cannot take this call: {verdict.refusal}"
            )
        refused.append(verdict)
    raise RuntimeError(f"no backend can take this call. {_reasons(refused)}")


def select_for_backward(q: Tensor, k: Tensor, v: Tensor, problem: Problem, forward: Plan) -> Plan:
    """For a call whose `forward` has a `backward_refusal`."""
    _warn_once("tiled", [Verdict(forward.name, forward.backward_refusal)])
    return select(q, k, v, problem, "tiled")


def explain(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, forced: str | None = None
) -> list[Verdict]:
    """What each candidate says to a call, in order. The first without a refusal gets it."""
    return list(_verdicts(q, k, v, problem, forced or forced_backend()))


def refusal(backend: Backend, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    """Why the backend cannot take the call even if it is forced, or None."""
    needs = needs_of(q, k, v, problem)
    return _lasting_refusal(backend, q.device, needs) or _length_refusal(backend, q, k, v, problem)


def needs_of(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> capabilities.Needs:
    return capabilities.needs_of(q, k, v, problem, q.shape[-1] > WIDE and _is_latent(k, v))


def forget_plans() -> None:
    """For whoever changes what a backend answers."""
    _plans.clear()


def order(device: torch.device) -> tuple[str, ...]:
    """The backends that a device tries, fastest first, unless the call has its own order."""
    names = _orders.get(device)
    if names is None:
        names = _orders[device] = orders.of_device(device)
    return names[1:] if names[0] == "hip" and is_on(triton_on_amd()) else names


def load(name: str) -> Backend | str:
    """A backend, imported on first use, or the reason why it is missing."""
    check_name(name)
    if name not in _loaded:
        _loaded[name] = _import(name)
    return _loaded[name]


def check_name(name: Any) -> None:
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(
            f"backend (or FLASH_ATTN_BACKEND) must be one of {', '.join(NAMES)}, not {name!r}"
        )


@contextlib.contextmanager
def record() -> Iterator[list[Run]]:
    """Collects the passes that run meanwhile, on any thread."""
    runs: list[Run] = []
    recorders.append(runs)
    try:
        yield runs
    finally:
        recorders[:] = [other for other in recorders if other is not runs]


def note(direction: str, name: str) -> None:
    for runs in recorders:
        runs.append(Run(direction, name))


@contextlib.contextmanager
def substitute(name: str, backend: Backend) -> Iterator[None]:
    """Puts another implementation, such as an emulated one, under a backend's name."""
    original = load(name)
    _loaded[name] = backend
    forget_plans()
    try:
        yield
    finally:
        _loaded[name] = original
        forget_plans()


def _is_latent(k: Tensor, v: Tensor) -> bool:
    """A compiled call chooses its backend as it runs, when the tensors have addresses."""
    return not is_compiling() and is_latent(k, v)


def _import(name: str) -> Backend | str:
    path, attribute = _LOCATIONS[name]
    try:
        module: Any = importlib.import_module(path)
    except ImportError as error:
        return f"it cannot be imported ({error}); install what is missing"
    backend: Backend = getattr(module, attribute) if attribute else module
    return backend


def _verdicts(q: Tensor, k: Tensor, v: Tensor, problem: Problem, forced: str) -> Iterator[Verdict]:
    needs = needs_of(q, k, v, problem)
    names = orders.of_call(q, k, v, problem) or order(q.device)
    insists = bool(forced) and not is_preference(forced)
    if forced:
        names = (forced,) if insists else tuple(dict.fromkeys((*preferred(forced), *names)))
        for name in names:
            check_name(name)
    for name in names:
        backend = load(name)
        if isinstance(backend, str):
            yield Verdict(name, backend)
        elif reason := _lasting_refusal(backend, q.device, needs):
            yield Verdict(name, reason, by_design=_is_by_design(backend, q.device, needs))
        else:
            reason = _length_refusal(backend, q, k, v, problem)
            if reason is None and not insists and hasattr(backend, "distrust"):
                reason = backend.distrust(q.device, needs)
            yield Verdict(name, reason, lasting=False)


def _lasting_refusal(
    backend: Backend, device: torch.device, needs: capabilities.Needs
) -> str | None:
    reason = backend.machine_refusal(device, needs)
    return reason or capabilities.refusal(backend.capabilities(), needs)


def _is_by_design(backend: Backend, device: torch.device, needs: capabilities.Needs) -> bool:
    """Of a lasting refusal. A cast, or other arguments, would lift most; not so these."""
    if backend.machine_refusal(device, needs):
        return False
    return _is_forward_only(needs) or not any(x.holds_heads(needs) for x in backend.capabilities())


def _is_forward_only(needs: capabilities.Needs) -> bool:
    return needs.types.kv == capabilities.FP8 or not features.INFERENCE.isdisjoint(needs.features)


def _length_refusal(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> str | None:
    return backend.length_refusal(q, k, v, problem) if hasattr(backend, "length_refusal") else None


def _make_plan(name: str, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Plan:
    backend: Any = _loaded[name]
    needs = needs_of(q, k, v, problem)
    no_backward = "no backend has one" if _is_forward_only(needs) else None
    if no_backward is None and hasattr(backend, "backward_refusal"):
        no_backward = backend.backward_refusal(needs)
    return Plan(
        name,
        backend,
        append_and_attend=portable_append.of(backend),
        attend=getattr(backend, "attend", None),
        differentiate=getattr(backend, "differentiate", None),
        length_refusal=getattr(backend, "length_refusal", None),
        backward_refusal=no_backward,
        gpu=q.get_device() if q.is_cuda else None,
        dtype=result_dtype(q.dtype),
        value_dim=v.shape[-1],
        has_indices=features.has_indices(problem),
        tensor_fields=tensor_fields(problem),
    )


def _warn_once(name: str, refused: list[Verdict]) -> None:
    if refused and (reasons := _reasons(refused)) not in _warned:
        _warned.add(reasons)
        used = f"the slower {name!r} backend"
        if all(each.by_design for each in refused):
            used = f"the {name!r} backend, the fastest that it has for this call on this device"
        warnings.warn(f"flash_attn uses {used}. {reasons}", FallbackWarning, stacklevel=3)


def _reasons(refused: list[Verdict]) -> str:
    return " ".join(f"Not {each.name!r}: {str(each.refusal).rstrip('.')}." for each in refused)
