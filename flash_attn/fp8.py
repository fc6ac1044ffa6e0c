"""For 16-bit inputs that are to be rounded to FP8. docs/fp8.md is the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import hadamard
from flash_attn._problem.mask import Mask
from flash_attn._torch import arguments, forward_only, passes
from flash_attn._torch.quantise import quantise
from flash_attn.flash_attn_interface import flash_attn_func

__all__ = ["attention", "rotate"]


def rotate(x: Tensor) -> Tensor:
    """Turns the last dimension by a fixed orthogonal matrix, which spreads outlying channels.

    Scores keep their values if both q and k are turned, and k then loses less in an FP8 cache.
    """
    arguments.check_is_tensor("x", x)
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"x must be float16, bfloat16 or float32, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have channels, but its shape is {tuple(x.shape)}")
    return hadamard.rotate(x.float()).to(x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    bias: Tensor | None = None,
    mask: Mask | None = None,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on q, k and v rounded to e4m3. It is approximate, and has no backward.

    Every token counts towards its head's scale and K's mean, even one that is masked, so none may
    hold NaN. The result has q's dtype and at most bfloat16's precision.
    """
    q, k, v = arguments.qkv(q, k, v)
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    scale = checks.softmax_scale(softmax_scale, q.shape[3])
    with_lse = checks.flag("return_lse", return_lse)
    # Removing the mean shifts all of a row's scores alike, which only these two would notice.
    centres = learnable_sink is None and not checks.softcap(softcap)

    def attend() -> tuple[Tensor, Tensor]:
        q8, k8, v8, units, means = quantise(q, k, v, centres)
        out, lse = flash_attn_func(
            q8, k8, v8, softmax_scale=scale, causal=causal, window_size=window_size,
            softcap=softcap, bias=bias, mask=mask, learnable_sink=learnable_sink,
            q_descale=units[0], k_descale=units[1], v_descale=units[2],
            return_lse=True, backend=backend,
        )  # fmt: skip
        if with_lse and centres:
            shifts = (q.unflatten(2, (k.shape[2], -1)) * means[:, None, :, None]).sum(-1)
            lse = lse + (scale * shifts.flatten(2).mT).float()
        return out.to(q.dtype), lse

    inputs = q, k, v, bias, learnable_sink
    if torch.is_grad_enabled() and forward_only.tracked(inputs):
        out, lse = forward_only.run(attend, inputs, passes.NO_FP8_BACKWARD)
    else:
        out, lse = attend()
    return (out, lse) if with_lse else out
