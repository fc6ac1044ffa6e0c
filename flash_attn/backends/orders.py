"""The order in which a call tries the backends. docs/backends.md gives the reasons. Internal."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from flash_attn._core import features
from flash_attn._core.cudnn import DECODING_ROWS
from flash_attn.backends import triton
from flash_attn.backends.aten.gpu import nvidia_major, runs_on_cudnn

if TYPE_CHECKING:
    from torch import Tensor

    from flash_attn._problem import Problem

Order = tuple[str, ...]

_DATACENTRE_BLACKWELL = 10


def of_device(device: torch.device) -> Order:
    """For all calls that `of_call` does not tell apart."""
    if device.type == "cuda":
        if torch.version.hip:
            return ("hip", "triton", "tiled")
        major, _ = torch.cuda.get_device_capability(device)
        if major < 8:
            return ("aten", "tiled")
        return ("sm90" if major == 9 else "sm80", "triton", "tiled")
    if device.type in ("neuron", "xla"):
        return ("neuron", "tiled")
    return ("aten", "tiled") if device.type == "cpu" else ("tiled",)


def of_call(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Order | None:
    """None if the device and the dtype alone say that the device's order holds."""
    major = nvidia_major(q.device)
    if major >= 8 and q.dtype is torch.float32:
        if _decodes(q, problem) or torch.backends.cuda.matmul.fp32_precision == "tf32":
            return ("triton", "aten", "tiled")
        if _repeats_much(q, k, v) and triton.is_at_hand(q.device):
            return ("triton", "aten", "tiled")
        return ("aten", "triton", "tiled")
    if major != _DATACENTRE_BLACKWELL:
        return None
    if _decodes(q, problem):
        return ("sm80", "triton", "tiled")
    ours = ("triton", "sm80") if triton.is_at_hand(q.device) else ("sm80", "triton")
    return ("aten", *ours, "tiled") if runs_on_cudnn(q, k, v, problem) else (*ours, "tiled")


def _decodes(q: Tensor, problem: Problem) -> bool:
    """Whether it may. The lengths of packed queries are on the device."""
    if not features.SERVING.isdisjoint(features.features_of(problem)):
        return True
    return problem.cu_seqlens_k is None if q.dim() == 3 else q.shape[1] <= DECODING_ROWS


def _repeats_much(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `aten`'s K and V, with a head for each of q's, are over twice the call's tensors."""
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads == kv_heads:
        return False
    cached = k.numel() + v.numel()
    return cached * heads > 2 * (cached + 2 * q.numel()) * kv_heads  # `out` counts like q
