"""The Triton backend, for AMD and NVIDIA GPUs. Internal.

Triton is imported only once a call could use it, so this module loads without it.
"""

from __future__ import annotations

import functools
import os
import shutil
import sysconfig
from typing import TYPE_CHECKING

import torch

from flash_attn._core import features
from flash_attn._core.capabilities import Capability, Needs, for_each_type, for_fp8
from flash_attn._core.checks import MAX_ROWS
from flash_attn.backends import portable_append
from flash_attn.backends.triton._tiles import LATENT_WIDTH, WIDTHS

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from flash_attn._problem import Gradients, Problem

_OLDEST_TRITON = (3, 6)
# What the smallest backward tile of the widest fp32 heads takes on NVIDIA GPUs.
_WIDEST_FP32_SHARED_BYTES = 136 * 1024


def machine_refusal(device: torch.device, needs: Needs) -> str | None:
    if reason := _unavailable(device, needs.types.q):
        return reason

    from flash_attn.backends.triton._device import describe

    if (
        needs.types.q == "float32"
        and WIDTHS[-2] < max(needs.head_dim, needs.value_dim)
        and not _is_latent(needs)
    ):
        gpu = describe(device)
        if gpu.target.backend == "cuda" and gpu.shared_bytes < _WIDEST_FP32_SHARED_BYTES:
            return f"this GPU's shared memory holds fp32 heads up to {WIDTHS[-2]}; use fp16 or bf16"
    return None


def capabilities() -> tuple[Capability, ...]:
    dtypes = ("float16", "bfloat16", "float32")
    taken = features.TRAINING | features.SERVING | features.PATTERNS | features.INFERENCE
    plain = for_each_type(dtypes, taken, WIDTHS[-1]) + for_fp8(dtypes[:2], taken, WIDTHS[-1])
    return plain + tuple(x._replace(features=taken - {"qv"}, head_dim=LATENT_WIDTH) for x in plain)


def backward_refusal(needs: Needs) -> str | None:
    if needs.head_dim > WIDTHS[-1]:
        return f"its backward takes head sizes up to {WIDTHS[-1]}, not {needs.head_dim}"
    return None


def _is_latent(needs: Needs) -> bool:
    return needs.head_dim > WIDTHS[-1] or not features.INFERENCE.isdisjoint(needs.features)


def length_refusal(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    from flash_attn.backends.triton._plan import key_capacity

    offsets = abs(problem.row_offset), abs(problem.col_offset)
    if (rows := max(q.shape[-3], key_capacity(k, problem), *offsets)) > MAX_ROWS:
        return f"it takes positions up to {MAX_ROWS}, not {rows}; split the call"
    return None


def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
) -> None:
    from flash_attn.backends.triton._forward import run_forward

    run_forward(q, k, v, problem, out, lse)


def append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    update: portable_append.Update,
    problem: Problem,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """The caches that no native backend takes get a kernel."""
    from flash_attn.backends.triton import _append, _panels

    is_ours = _panels.needs_extras(k_cache, v_cache, problem)
    q, ends = (_append if is_ours else portable_append).append(q, k_cache, v_cache, update, problem)
    forward(q, k_cache, v_cache, portable_append.after(problem, ends), out, lse)


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    delta: Tensor,
    gradients: Gradients,
) -> None:
    from flash_attn.backends.triton._backward import run_backward

    for name in ("block_table", "cache_batch_idx", "leftpad_k", "tree_mask"):
        if getattr(problem, name) is not None:
            raise ValueError(f"attention with {name} has no backward pass")
    if q.shape[-1] > WIDTHS[-1]:
        raise ValueError(f"attention with heads of {q.shape[-1]} has no backward pass in Triton")
    run_backward(dout, dlse, q, k, v, out, lse, problem, delta, gradients)


def can_merge(device: torch.device, rows: int) -> bool:
    """Whether `merge` takes results of so many rows."""
    return rows < 2**31 and is_at_hand(device)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    from flash_attn.backends.triton import _merge

    _merge.merge(outs, lses, out, lse)


def fill_delta(dout: Tensor, out: Tensor, delta: Tensor) -> None:
    from flash_attn.backends.triton import _assist

    _assist.fill_delta(dout, out, delta)


def redo_if_coarse(inputs: tuple[Tensor, ...], problem: Problem, gradients: Gradients) -> None:
    from flash_attn.backends.triton import _assist

    _assist.redo_if_coarse(inputs, problem, gradients)


@functools.cache
def is_at_hand(device: torch.device) -> bool:
    """Whether a small kernel can stand in for PyTorch's operations, whichever backend attends."""
    return device.type == "cuda" and _builds_launchers() and not _unavailable(device, "bfloat16")


def _builds_launchers() -> bool:
    """Triton needs a C compiler and Python's headers, and a native backend runs without them."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    # Debian's own scheme points to /usr/local, where neither the headers are nor Triton looks.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = os.path.join(sysconfig.get_path("include", scheme), "Python.h")
    return bool(has_compiler) and os.path.isfile(header)


@functools.cache
def _unavailable(device: torch.device, dtype: str) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install the one that your PyTorch requires"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        return f"it needs Triton {oldest} or later, not {triton.__version__}; upgrade PyTorch"

    from flash_attn.backends.triton._device import INTERPRETED

    if INTERPRETED:
        if dtype == "bfloat16":
            return "Triton's interpreter computes bf16 wrongly; use fp16 or unset TRITON_INTERPRET"
        return None
    if device.type != "cuda":
        return f"it needs a GPU, not {device}; move the inputs there or set TRITON_INTERPRET=1"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return 'Triton needs an NVIDIA GPU from Ampere on; use backend="tiled"'
    return None
