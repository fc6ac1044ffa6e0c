"""Between true values and their e4m3 codes, in plain PyTorch. Internal."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._problem import FP8, Problem, extents

LARGEST = torch.finfo(FP8).max


def of_tokens(descale: Tensor | None, tokens: Tensor, problem: Problem) -> Tensor | float:
    """What broadcasts to `tokens`, which lie like the queries, in at least one sequence."""
    if descale is None:
        return 1.0
    if (starts := problem.cu_seqlens_q) is None:
        rows = descale[:, None]
    else:
        numbers = torch.arange(tokens.shape[-3], device=tokens.device)
        rows = descale[extents.owners(starts, numbers)[0]]
    return rows.repeat_interleave(tokens.shape[-2] // descale.shape[1], dim=-1)[..., None]


def quantised(values: Tensor, descale: Tensor | float) -> Tensor:
    """Saturates, where a plain cast would give NaN."""
    return (values.float() / descale).clamp_(-LARGEST, LARGEST).to(FP8)
