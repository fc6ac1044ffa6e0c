"""Where each sequence's queries and keys lie, computed on their device. Internal."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._problem import Problem


class Extents(NamedTuple):
    """Each field has one entry per sequence."""

    start: Tensor
    length: Tensor
    invalid: Tensor  # depends on an index that is out of range


def extents_of(q: Tensor, k: Tensor, problem: Problem) -> tuple[Extents, Extents]:
    """Those of the queries and of the keys, for tensors of rank 4. Both are invalid if one is."""
    q_starts = problem.cu_seqlens_q
    sequences = torch.arange(len(q) if q_starts is None else len(q_starts) - 1, device=q.device)
    room = capacity(k, problem.block_table)
    queries = _extents(sequences, q.shape[1], q_starts, problem.seqused_q, None)
    keys = _extents(sequences, room, problem.cu_seqlens_k, problem.seqused_k, problem.leftpad_k)
    invalid = queries.invalid | keys.invalid
    if problem.cache_batch_idx is not None:
        invalid = invalid | outside(problem.cache_batch_idx, len(k) - 1)
    return queries._replace(invalid=invalid), keys._replace(invalid=invalid)


def capacity(k_cache: Tensor, table: Tensor | None) -> int:
    """The slots that one sequence can have."""
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


def outside(values: Tensor, limit: Tensor | int) -> Tensor:
    return (values < 0) | (values > limit)


def has_bad_offset(starts: Tensor, tokens: int) -> Tensor:
    """One wrong offset puts every token's owner in doubt."""
    return outside(starts, tokens).any() | (starts[1:] < starts[:-1]).any()


def owners(starts: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, or else the nearest, and whether it lies in one."""
    nearest = torch.searchsorted(starts[1:].long(), tokens, right=True)
    return nearest.clamp_(max=len(starts) - 2), (tokens >= starts[0]) & (tokens < starts[-1])


def _extents(
    sequences: Tensor, rows: int, starts: Tensor | None, used: Tensor | None, leftpad: Tensor | None
) -> Extents:
    if starts is None:
        start, length = torch.zeros_like(sequences), torch.full_like(sequences, rows)
        invalid = torch.zeros_like(sequences, dtype=torch.bool)
    else:
        start, length = starts[:-1].long(), starts.long().diff()
        invalid = has_bad_offset(starts, rows).expand(sequences.shape)
    if used is not None:
        invalid, length = invalid | outside(used, length), used.long()
    if leftpad is not None:
        invalid = invalid | outside(leftpad, length)
        start, length = start + leftpad, length - leftpad
    return Extents(start, length, invalid)
