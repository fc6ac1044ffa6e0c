"""PyTorch's own fused attention, held to our meaning. Internal."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn._core import features
from flash_attn._core.capabilities import Capability, Needs, for_each_type
from flash_attn._problem import Problem
from flash_attn.backends.aten import cpu, cpu_kernel, gpu


def machine_refusal(device: torch.device, needs: Needs) -> str | None:
    # On ROCm the same operators run other kernels, with other conventions.
    if device.type == "cuda" and not torch.version.hip:
        return gpu.machine_refusal(device, needs)
    if device.type != "cpu":
        return f"it runs on a CPU or an NVIDIA GPU, which {device} is not"
    if not cpu_kernel.is_present():
        return f"torch {torch.__version__} lacks the fused attention that it calls"
    return None


def capabilities() -> tuple[Capability, ...]:
    """On a CPU. A GPU takes a part of that."""
    taken = features.BASIC | features.TABLES | {"cache_leftpad", "alibi_slopes", "bias"}
    return for_each_type(("float16", "bfloat16", "float32", "float64"), taken)


def length_refusal(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    return None if q.is_cpu else gpu.length_refusal(q, k, v, problem)


def _on_its_device(name: str) -> Any:
    def run(tensor: Tensor, *rest: Any) -> Any:
        return getattr(cpu if tensor.is_cpu else gpu, name)(tensor, *rest)

    return run


forward, backward = _on_its_device("forward"), _on_its_device("backward")
attend, differentiate = _on_its_device("attend"), _on_its_device("differentiate")
