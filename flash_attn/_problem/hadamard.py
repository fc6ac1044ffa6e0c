"""The rotation that spreads an outlying channel of q and k over others before they are rounded.

It is orthogonal, so scores keep their values. The idea is QuIP's (Chee et al., 2023), as
FlashAttention-3 applies it (Shah et al., 2024). Internal.
"""

from __future__ import annotations

import torch
from torch import Tensor

# No more channels than this are mixed.
PANEL = 64


def block_size(channels: int) -> int:
    return min(channels & -channels, PANEL)


def signs(size: int, device: torch.device) -> Tensor:
    """Sylvester's matrix. Some rows are negated, so that a constant vector stays flat too."""
    row = torch.arange(size, device=device)[:, None]
    bits = (row & row.T) ^ (row & row >> 3)
    parity = (bits[..., None] >> torch.arange(6, device=device)).sum(-1) & 1
    return 1.0 - 2.0 * parity.float()


def rotate(x: Tensor) -> Tensor:
    """Of a float32 tensor."""
    size = block_size(x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        return (x.unflatten(-1, (-1, size)) @ signs(size, x.device)).flatten(-2) * size**-0.5
