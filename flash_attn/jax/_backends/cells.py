"""Reads a problem's mask, whose format docs/masks.md describes. Internal."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from flash_attn._core.cells import CELL, EMPTY, WORD_BITS
from flash_attn.jax._backends.problem import Problem, nan_unless


def hide(scores: Array, problem: Problem, queries: Array, keys: Array) -> Array:
    """(B, H, queries, keys) scores of these positions, with -inf where the mask hides them."""
    cells, bitmaps, intervals = problem.mask_cells, problem.mask_bitmaps, problem.mask_intervals
    if intervals is not None:
        own, query = intervals[:, :, keys][:, :, None], queries[:, None, None]
        return jnp.where(((own[..., 0] <= query) & (query < own[..., 1])).any(-1), scores, -jnp.inf)
    assert cells is not None and bitmaps is not None
    codes = cells[:, :, (queries // CELL)[:, None], keys // CELL]
    valid = (codes >= 0) & (codes < len(bitmaps))
    words = bitmaps[codes, 0, (queries % CELL)[:, None], keys % CELL // WORD_BITS]
    keeps = (words >> (keys % WORD_BITS)[None, None, None] & 1) != 0
    return nan_unless(valid, jnp.where(keeps, scores, -jnp.inf))


def visited(cells: Array, queries: Array, first_keys: Array, size: int) -> Array:
    """Whether any of these consecutive queries may see a key in each block of `size`."""
    offsets = jnp.arange(0, len(queries) + CELL - 1, CELL, dtype=jnp.int32)
    rows = jnp.minimum(queries[0] + offsets, queries[-1]) // CELL
    before = jnp.cumulative_sum(
        (cells[:, :, rows] != EMPTY).any((0, 1, 2)), dtype=jnp.int32, include_initial=True
    )
    ends = jnp.minimum((first_keys + size - 1) // CELL + 1, cells.shape[3])
    return before[ends] > before[jnp.minimum(first_keys // CELL, ends)]
