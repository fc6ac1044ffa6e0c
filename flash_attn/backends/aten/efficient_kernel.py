"""PyTorch's memory-efficient attention (Rabe and Staats, 2021), which came from xFormers.

Tensors are (B, S, H, D) as `gpu.py` lays them out, and an LSE is (B, H, Sq).
"""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_attn.backends.aten.band import Band

# Offsets within a sequence have 32 bits.
MOST_ELEMENTS = 2**31 - 1
# Its backward reads the LSE in blocks of this many rows, and wants +inf past the last.
_LSE_BLOCK = 32
_NO_MASK, _TOP_LEFT, _BOTTOM_RIGHT = range(3)


def padded_size(channels: int) -> int:
    """Heads are multiples of 8 channels, for cuDNN too."""
    return -(-channels // 8) * 8


def forward(
    q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    out, lse, *_ = torch.ops.aten._efficient_attention_forward.default(
        q, _repeated(k, q), _repeated(v, q), None, None, None, None, None,
        0.0, _mask(band), with_lse, scale=scale,
    )  # fmt: skip
    return out, lse[:, :, : band.rows] if with_lse else None


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    band: Band,
    scale: float,
    deterministic: bool,
) -> list[Tensor]:
    if missing := -band.rows % _LSE_BLOCK:
        lse = pad(lse, (0, missing), value=inf)
    no_seed = torch.empty((), dtype=torch.int64, device="cpu")
    dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward.default(
        dout, q, _repeated(k, q), _repeated(v, q), None, out, None, None, band.rows, band.keys,
        lse, 0.0, no_seed, no_seed, _mask(band), False,
        scale=scale, num_splits_key=1 if deterministic else None,
    )  # fmt: skip
    if k.shape[2] < q.shape[2]:
        dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=x.dtype) for x in (dk, dv))
    return [dq, dk, dv]


def _mask(band: Band) -> int:
    if band.is_full:
        return _NO_MASK
    assert band.lower <= 1 - band.rows and band.upper in (0, band.keys - band.rows), band
    return _TOP_LEFT if band.upper == 0 else _BOTTOM_RIGHT


def _repeated(x: Tensor, q: Tensor) -> Tensor:
    """K or V with a head for each of q's, since the kernel knows no groups."""
    if (group := q.shape[2] // x.shape[2]) > 1:
        x = x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
    return x
