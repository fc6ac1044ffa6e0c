"""The blockwise algorithm in plain PyTorch, for every device, dtype and option. Internal."""

from __future__ import annotations

from torch import Tensor

from flash_attn._problem import Problem
from flash_attn.backends.tiled.passes import backward, forward, signed_weights

__all__ = ["backward", "forward", "refusal", "signed_weights"]


def refusal(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    return None
