"""Takes a batch apart, so that its tiles suit a CPU. Internal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from flash_attn._problem import Problem, extents
from flash_attn.backends.tiled import layout, tiles

_PER_SEQUENCE = (
    "seqused_q",
    "seqused_k",
    "leftpad_k",
    "block_table",
    "cache_batch_idx",
    "segment_ids_q",
    "segment_ids_k",
)
_USUAL_TILE_HEIGHT = 256


def parts(q: Tensor, k: Tensor, problem: Problem) -> Iterator[slice]:
    """Runs of the matrices of a q of rank 4. A packed call has only one."""
    if len(q) == 1 or not layout.is_readable(q):
        yield slice(0, len(q))
    else:
        yield from _within_one_tile(q, k, problem)


def _within_one_tile(q: Tensor, k: Tensor, problem: Problem) -> Iterator[slice]:
    """Sequences go together while one tile spans their keys, so a long one delays no short one."""
    _, rows, heads, head_dim = q.shape
    height = max(min(rows, _USUAL_TILE_HEIGHT), head_dim // 4)
    room = tiles.CPU_TILE_SCORES // (heads * height)
    lengths = [extents.capacity(k, problem.block_table)] * len(q)
    first = longest = 0
    for index, length in enumerate(
        lengths if problem.seqused_k is None else problem.seqused_k.tolist()
    ):
        if index > first and (index + 1 - first) * max(longest, length) > room:
            yield slice(first, index)
            first, longest = index, 0
        longest = max(longest, length)
    yield slice(first, len(q))


def call_of(
    own: slice, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> tuple[Tensor, Tensor, Tensor, Problem]:
    """One of `parts` as a call of its own."""
    if own.stop - own.start == len(q):
        return q, k, v, problem
    return q[own], *cache_rows(own, k, v, problem), problem_of(own, problem)


def problem_of(own: slice, problem: Problem) -> Problem:
    """That of some sequences, but for their offsets."""
    tensors = {name: x for name in _PER_SEQUENCE if (x := getattr(problem, name)) is not None}
    if problem.alibi_slopes is not None and problem.alibi_slopes.dim() == 2:
        tensors["alibi_slopes"] = problem.alibi_slopes
    for name in ("bias", "tree_mask", "mask_cells", "mask_intervals"):
        if (mask := getattr(problem, name)) is not None and len(mask) > 1:
            tensors[name] = mask
    fields: dict[str, Any] = {name: tensor[own] for name, tensor in tensors.items()}
    return problem._replace(batch_offset=problem.batch_offset + own.start, **fields)


def cache_rows(own: slice, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    """What some sequences need of keys and values that are not packed."""
    shares_cache = problem.block_table is not None or problem.cache_batch_idx is not None
    return (k, v) if shares_cache else (k[own], v[own])


def without_spare_slots(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> tuple[Tensor, Tensor, Tensor, Problem]:
    """The same forward, on a cache or block table that ends with its longest sequence."""
    used, table = problem.seqused_k, problem.block_table
    if used is None or problem.cu_seqlens_k is not None or not layout.is_readable(used):
        return q, k, v, problem
    longest = max(int(used.max()), 1)
    if table is None:
        return q, k[:, :longest], v[:, :longest], problem
    return q, k, v, problem._replace(block_table=table[:, : -(-longest // k.shape[1])])
