"""Stores a transformers mask that is no window as a `flash_attn.masks.Mask`.

Query i is token `q_offset` + i and key j token `kv_offset` + j. `real_keys` is (B, Sk) or None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn import masks

Shape = tuple[int, int, int, int]


def of_causal_chunks(
    size: int,
    left_padding: Tensor,
    shape: Shape,
    q_offset: int,
    kv_offset: int,
    real_keys: Tensor | None,
) -> masks.Mask:
    """In linear time: a key is seen from its own token to the end of its chunk."""
    tokens = torch.arange(shape[3], device=left_padding.device) + kv_offset
    ends = tokens + size - (tokens - left_padding[:, None]) % size
    starts = tokens.expand_as(ends) if real_keys is None else torch.where(real_keys, tokens, ends)
    starts, ends = (x[:, None, :, None] - q_offset for x in (starts, ends))
    return masks.from_intervals(starts, ends, shape[2])


def of_function(
    function: Callable[..., Any],
    device: torch.device | str,
    shape: Shape,
    q_offset: int,
    kv_offset: int,
    real_keys: Tensor | None,
) -> masks.Mask:
    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        kept: Tensor = function(b, h, i + q_offset, j + kv_offset)
        return kept if real_keys is None else kept & real_keys[b, j]

    return masks.from_mask_mod(keeps, *shape, device)


def blind_queries(mask: masks.Mask) -> Tensor:
    """(B, 1, Sq): those that see no key."""
    if mask.intervals is not None:
        starts, ends = mask.intervals.flatten(2, 3).clamp(0, mask.queries).long().unbind(3)
        ones = (starts < ends).long()
        changes = starts.new_zeros(*starts.shape[:2], mask.queries + 1)
        changes.scatter_add_(2, starts, ones).scatter_add_(2, ends, -ones)
        return changes.cumsum(2)[..., :-1] == 0
    assert mask.bitmaps is not None
    # A bitmap's bits beyond the last key repeat that key's.
    sees = mask.bitmaps[:, 0].ne(0).any(2)
    return ~sees[mask.cells].any(3).flatten(2)[..., : mask.queries]
