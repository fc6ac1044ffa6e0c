"""Which backend takes a JAX call. Internal."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array

from flash_attn._core import capabilities
from flash_attn._core.environment import forced_backend, is_preference
from flash_attn._core.warnings import FallbackWarning
from flash_attn.jax._backends.cudnn import Cudnn, is_datacentre_blackwell
from flash_attn.jax._backends.fused import local_devices
from flash_attn.jax._backends.nvidia import Sm80Backend, Sm90Backend, is_hopper
from flash_attn.jax._backends.problem import Backend, Problem, is_symbolic
from flash_attn.jax._backends.rocm import HipBackend
from flash_attn.jax._backends.unfused import Unfused


class Kernels(NamedTuple):
    platform: str
    load: Callable[[], Any]  # gives a Backend, the same one every time
    suits: Callable[[Any], bool] = lambda device: True  # is tried there without being named


KERNELS = {
    "cudnn": Kernels("cuda", functools.cache(Cudnn), is_datacentre_blackwell),
    "sm90": Kernels(
        "cuda", functools.cache(lambda: Sm90Backend("sm90", "cuda", "cuda")), is_hopper
    ),
    "sm80": Kernels(
        "cuda",
        functools.cache(lambda: Sm80Backend("sm80", "cuda", "cuda")),
        lambda device: not is_hopper(device),
    ),
    "hip": Kernels("rocm", functools.cache(lambda: HipBackend("hip", "hip", "rocm"))),
    "neuron": Kernels("neuron", lambda: importlib.import_module("flash_attn.jax._backends.neuron")),
}
UNFUSED = Unfused()
# It saves time where it can, so its refusal is no reason for a warning.
_SHORTCUT = "cudnn"
# "tiled" is PyTorch's name for the same algorithm, so one FLASH_ATTN_BACKEND serves both.
_UNFUSED_NAMES = ("unfused", "tiled")


@dataclass(frozen=True)
class Choice:
    """`kernels` runs on `platform`, or everywhere if that is None; `unfused` runs elsewhere."""

    name: str = "unfused"
    kernels: Backend | None = None
    platform: str | None = None
    unfused: Unfused = field(default_factory=lambda: UNFUSED)


def candidates(backend: str | None, source: str) -> list[str]:
    """The kernels to try. `source` says where the name came from."""
    if backend in _UNFUSED_NAMES:
        return []
    if backend in (None, "fused"):
        return [
            name
            for name, entry in KERNELS.items()
            if any(map(entry.suits, local_devices(entry.platform)))
        ]
    if isinstance(backend, str) and backend in KERNELS:
        return [backend]
    known = ", ".join(map(repr, ("fused", *KERNELS, *_UNFUSED_NAMES)))
    raise ValueError(f"{source} is {backend!r}, but JAX's backends are {known}")


def choose(backend: str | None, q: Array, k: Array, v: Array, problem: Problem) -> Choice:
    source = "backend"
    if backend is None:
        source, backend = "FLASH_ATTN_BACKEND", forced_backend() or None
        if backend and is_preference(backend):  # it orders PyTorch's; each GPU has one kind here
            backend = None
    if backend in _UNFUSED_NAMES:
        return _unfused(q, k, v, problem)
    refusals = {}
    for name in candidates(backend, source):
        kernels = KERNELS[name].load()
        if (reason := _shape_refusal(q, k, problem) or refusal(kernels, q, k, v, problem)) is None:
            return Choice(name, kernels, None if backend else KERNELS[name].platform)
        refusals[name] = f"{name} cannot take the call: {reason}"
    if backend:
        reasons = "; ".join(refusals.values()) or "JAX has no CUDA, ROCm or Neuron device"
        raise ValueError(f"{source} is {backend!r}, but {reasons}")
    choice = _unfused(q, k, v, problem)
    for name, reason in refusals.items():
        if name != _SHORTCUT:
            warn_of_unfused(reason)
    return choice


def refusal(backend: Backend, q: Array, k: Array, v: Array, problem: Problem) -> str | None:
    """Why the backend cannot take the call, or None."""
    needs = capabilities.needs_of(q, k, v, problem)
    reason = backend.machine_refusal() or capabilities.refusal(backend.capabilities(), needs)
    if reason is None and hasattr(backend, "length_refusal"):
        reason = backend.length_refusal(q, k, v, problem)
    if reason is None and hasattr(backend, "distrust"):
        reason = backend.distrust(needs)
    return reason


def _shape_refusal(q: Array, k: Array, problem: Problem) -> str | None:
    offsets = () if problem.cu_seqlens_q is None else problem.cu_seqlens_q.shape
    if is_symbolic(*q.shape, *k.shape, *offsets):
        return "it takes no symbolic shapes; export fixed ones, or use backend='unfused'"
    return None


def _unfused(q: Array, k: Array, v: Array, problem: Problem) -> Choice:
    if reason := refusal(UNFUSED, q, k, v, problem):
        raise ValueError(f"the unfused backend cannot take the call: {reason}")
    return Choice()


def warn_of_unfused(reason: str) -> None:
    _warn_once(f"flash_attn.jax uses its slower unfused backend, because {reason}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
