"""Masks of which nothing is known until every pair is looked at."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn._core.cells import CELL, PARTIAL, count_cells
from flash_attn._problem.mask import Mask
from flash_attn.masks import _arguments
from flash_attn.masks._cells import Rule, decide


def from_dense(keep: Tensor) -> Mask:
    """The mask of a bool tensor (B, H, Sq, Sk), where True keeps. B and H may be left out."""
    keep = _arguments.tensor("keep", keep)
    if keep.dtype is not torch.bool:
        raise TypeError(f"keep must be bool (True keeps), not {keep.dtype}")
    if not 2 <= keep.dim() <= 4:
        raise ValueError(
            f"keep must have shape (batch, heads, queries, keys), not {tuple(keep.shape)}"
        )
    whole = keep[(None,) * (4 - keep.dim())]
    return _from_rule(lambda b, h, i, j: whole[b, h, i, j], *whole.shape, device=whole.device)


def from_mask_mod(
    fn: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    Sq: int,
    Sk: int,
    device: torch.device | str | None = None,
) -> Mask:
    """The mask of a FlexAttention `mask_mod` (Dong et al., 2024), in quadratic time.

    Args:
        fn: `fn(b, h, i, j)` is True if query i sees key j. It runs under `vmap`, here and never
            again, so a later change to a tensor that it reads has no effect.
        B: The batch size. None or 1 broadcasts, and `fn` then gets only 0.
        H: The number of query heads, likewise.
        Sq: The number of queries.
        Sk: The number of keys.
        device: Where `fn` runs and the mask lies. Defaults to torch's default device.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (b, h, i, j), not {type(fn).__name__}")
    sizes = {"B": 1 if B is None else B, "H": 1 if H is None else H, "Sq": Sq, "Sk": Sk}
    checked = [_arguments.size(name, value) for name, value in sizes.items()]
    return _from_rule(rule_of(fn), *checked, device=device)


def rule_of(mask_mod: Callable[..., Tensor]) -> Rule:
    # Here, because it imports the compiler.
    from torch.nn.attention.flex_attention import create_mask

    def rule(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b, h, i, j = b.flatten(), h.flatten(), i.flatten(1), j.flatten(1)

        def of_pair(cell: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Tensor:
            keeps = mask_mod(b[cell], h[cell], i[cell, row], j[cell, column])
            if not isinstance(keeps, Tensor) or keeps.dtype is not torch.bool or keeps.dim():
                found = type(keeps).__name__
                if isinstance(keeps, Tensor):
                    found = f"{keeps.dtype} of shape {tuple(keeps.shape)}"
                raise TypeError(f"a mask_mod must return a bool tensor of shape (), not {found}")
            return keeps

        return create_mask(of_pair, len(b), 1, CELL, CELL, b.device)[:, 0].to(b.device)

    return rule


def _from_rule(rule: Rule, *shape: int, device: Any) -> Mask:
    batch, heads, queries, keys = shape
    sizes = batch, heads, count_cells(queries), count_cells(keys)
    return decide(torch.full(sizes, PARTIAL, dtype=torch.int32, device=device), rule, queries, keys)
