"""The Triton backend, for AMD and NVIDIA GPUs. Internal.

Triton is imported only once a call could use it, so this module loads without it.
"""

from __future__ import annotations

import functools
import os
import shutil
from typing import TYPE_CHECKING

import torch

from flash_attn._core import features
from flash_attn._core.capabilities import Capability, Needs, for_each_type
from flash_attn._core.checks import MAX_ROWS
from flash_attn.backends.triton._tiles import WIDTHS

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

    if needs.types.q == "float32" and WIDTHS[-2] < max(needs.head_dim, needs.value_dim):
        gpu = describe(device)
        if gpu.target.backend == "cuda" and gpu.shared_bytes < _WIDEST_FP32_SHARED_BYTES:
            return f"this GPU's shared memory holds fp32 heads up to {WIDTHS[-2]}; use fp16 or bf16"
    return None


def capabilities() -> tuple[Capability, ...]:
    dtypes = ("float16", "bfloat16", "float32")
    return for_each_type(dtypes, features.TRAINING | features.CACHES | {"tree_mask"}, WIDTHS[-1])


def length_refusal(q: Tensor, k: Tensor, problem: Problem) -> str | None:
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
    run_backward(dout, dlse, q, k, v, out, lse, problem, delta, gradients)


def can_merge(device: torch.device, rows: int) -> bool:
    """Whether `merge` takes results of so many rows."""
    return rows < 2**31 and is_at_hand(device)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    from flash_attn.backends.triton import _merge

    _merge.merge(outs, lses, out, lse)


@functools.cache
def is_at_hand(device: torch.device) -> bool:
    """Whether a small kernel can stand in for PyTorch's operations, whichever backend attends."""
    # Triton builds its launchers with a C compiler, and a native backend runs without one.
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return device.type == "cuda" and bool(has_compiler) and not _unavailable(device, "bfloat16")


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
