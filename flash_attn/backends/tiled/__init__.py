"""The blockwise algorithm in plain PyTorch, for every device, dtype and option. Internal."""

from __future__ import annotations

import torch

from flash_attn._core import features
from flash_attn._core.capabilities import Capability, Needs, for_each_type, for_fp8
from flash_attn.backends.tiled.passes import backward, forward, signed_weights

__all__ = ["backward", "capabilities", "forward", "machine_refusal", "signed_weights"]


def machine_refusal(device: torch.device, needs: Needs) -> str | None:
    return None


def capabilities() -> tuple[Capability, ...]:
    dtypes = ("float16", "bfloat16", "float32", "float64")
    taken = features.TRAINING | features.SERVING | features.PATTERNS | features.INFERENCE
    return for_each_type(dtypes, taken) + for_fp8(dtypes, taken)
