"""cuDNN's attention, through PyTorch's operators.

Tensors are (B, S, H, D) as `gpu.py` lays them out, and an LSE is (B, H, Sq).
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from flash_attn._core.cudnn import OLDEST_VERSION
from flash_attn.backends.aten.band import Band
from flash_attn.backends.aten.efficient_kernel import padded_size


def takes(q: Tensor, v: Tensor, band: Band, deterministic: bool, major: int) -> bool:
    """Of a call whose head sizes are yet to be padded, on a GPU of that major capability."""
    sizes = padded_size(q.shape[3]), padded_size(v.shape[3])
    return (
        (sizes[0] == sizes[1] <= 128 or (sizes == (192, 128) and major in (9, 10)))
        and q.dtype in (torch.float16, torch.bfloat16)
        and (band.is_full or (band.is_triangle and band.rows == band.keys))
        # It takes no single key, and several releases take no single query on Blackwell.
        and min(band.rows, band.keys) > 1
        and not deterministic
        and 8 <= major <= 12
        and torch.backends.cuda.cudnn_sdp_enabled()
        and _version() >= OLDEST_VERSION
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    operands = (x.transpose(1, 2) for x in (q, k, v))
    run = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    out, lse, *_ = run(*operands, None, with_lse, 0.0, not band.is_full, scale=scale)
    return out.transpose(1, 2), lse.flatten(2) if with_lse else None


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
    assert not deterministic
    operands = (x.transpose(1, 2) for x in (dout, q, k, v, out))
    no_seed = q.new_empty((), dtype=torch.int64)
    gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *operands, lse[..., None], no_seed, no_seed, None, None, None,
        band.rows, band.keys, 0.0, not band.is_full, scale=scale,
    )  # fmt: skip
    return [x.transpose(1, 2) for x in gradients]


@functools.cache
def _version() -> int:
    try:
        return torch.backends.cudnn.version() or 0  # type: ignore[no-untyped-call]
    except RuntimeError:  # the library that was loaded does not suit this torch
        return 0
