"""For a ring, which cannot weigh the blocks of a row whose LSE is very large."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import lse_dtype
from flash_attn._torch import arguments

# Where neighbouring floats are this far apart, adding a score changes nothing. -1e9 is, in fp32.
_SWALLOWING_STEP = 64.0


def level(q: Tensor, mask: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Restates the rows whose mask is so low, as `finfo.min` is, that it swallows every score.

    Such a row weighs its keys equally, but its LSE cannot hold their count. A query of zeros under
    a mask raised to 0 has the same weights. It sends no gradient to queries and keys.
    """
    if not mask.is_floating_point() or mask.dtype is torch.float16:
        return q, mask
    arguments.check_tensor("attn_mask", mask, q)
    shape = checks.bias_shape(mask.shape, (q.shape[0], q.shape[2], q.shape[1], keys))
    if 0 in shape:
        return q, mask
    mask = arguments.unexpanded(mask.view(shape))
    top = mask.detach().amax(-1, keepdim=True)
    threshold = -_SWALLOWING_STEP / torch.finfo(lse_dtype(q.dtype)).eps
    swallows = top.isfinite() & (top < threshold)
    return q.masked_fill(swallows.transpose(1, 2), 0.0), mask - top.masked_fill(~swallows, 0.0)
