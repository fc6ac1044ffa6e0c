"""Rounds dense q, k and v to e4m3, with one descale for each sequence and key head.

e4m3 spans 2^14 in normal numbers, so a descale only has to keep a head within that. What costs
accuracy is a large term in every score. So K's mean is removed, as in SageAttention (Zhang et al.,
2024), and q and k are rotated.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn._problem import FP8, descales, hadamard
from flash_attn._torch import operators
from flash_attn.backends import triton

_LEAST_DESCALE = 2.0**-60


def survey(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sum over tokens, (B, H, D), and a bound on any rotated element, (B, H)."""
    panels = x.float().split(hadamard.PANEL, -1)
    return x.float().sum(1), torch.stack([each.norm(dim=-1) for each in panels]).amax((0, 2))


def rounded(x: Tensor, means: Tensor | None, units: Tensor, rotates: bool) -> Tensor:
    """(x - means) / units, rotated if asked."""
    x = x.float() if means is None else x.float() - means[:, None]
    x = hadamard.rotate(x) if rotates else x
    return descales.quantised(x, units[:, None, :, None]).contiguous()


def _kernel(q: Tensor, k: Tensor, v: Tensor, centres: bool) -> tuple[Tensor, ...]:
    if q.numel() == 0 or k.numel() == 0:
        *codes, units, means = _fake(q, k, v, centres)
        return *(x.zero_() for x in codes), units.fill_(1.0), means.zero_()
    own: Any = (survey, rounded)
    if q.element_size() == 2 and triton.is_at_hand(q.device):
        from flash_attn.backends.triton import _quantise

        own = (_quantise.survey, _quantise.rounded)
    measure, round_off = own
    (_, q_bound), (sums, k_bound), (_, v_bound) = map(measure, (q, k, v))
    group = q.shape[2] // k.shape[2]
    # The mean is no longer than the longest key.
    bounds = q_bound.unflatten(1, (-1, group)).amax(2), 2 * k_bound, v_bound
    units = (torch.stack(bounds) / descales.LARGEST).clamp_(min=_LEAST_DESCALE)
    means = (sums * (centres / k.shape[1])).contiguous()
    return (
        round_off(q, None, units[0].repeat_interleave(group, 1), True),
        round_off(k, means, units[1], True),
        round_off(v, None, units[2], False),
        units,
        means,
    )


def _fake(q: Tensor, k: Tensor, v: Tensor, centres: bool) -> tuple[Tensor, ...]:
    batch, _, heads, channels = k.shape
    shapes = (3, batch, heads), (batch, heads, channels)
    codes = (x.new_empty(x.shape, dtype=FP8) for x in (q, k, v))
    return *codes, *(q.new_empty(shape, dtype=torch.float32) for shape in shapes)


quantise = operators.define(
    "quantise(Tensor q, Tensor k, Tensor v, bool centres)"
    " -> (Tensor q8, Tensor k8, Tensor v8, Tensor descales, Tensor means)",
    _kernel,
    _fake,
)
