"""Takes a dense batch apart, so that nothing about one sequence depends on the others. Internal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from flash_attn._problem import Problem

_PER_SEQUENCE = (
    "seqused_q",
    "seqused_k",
    "leftpad_k",
    "block_table",
    "cache_batch_idx",
    "segment_ids_q",
    "segment_ids_k",
)


def one_by_one(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> Iterator[tuple[Tensor, Tensor, Tensor, Problem]]:
    """Each sequence as a call with a batch of one."""
    tensors = {name: x for name in _PER_SEQUENCE if (x := getattr(problem, name)) is not None}
    if problem.alibi_slopes is not None and problem.alibi_slopes.dim() == 2:
        tensors["alibi_slopes"] = problem.alibi_slopes
    if problem.bias is not None and len(problem.bias) > 1:
        tensors["bias"] = problem.bias
    shares_cache = problem.block_table is not None or problem.cache_batch_idx is not None

    for sequence in range(len(q)):
        own = slice(sequence, sequence + 1)
        fields: dict[str, Any] = {name: tensor[own] for name, tensor in tensors.items()}
        alone = problem._replace(batch_offset=problem.batch_offset + sequence, **fields)
        yield (q[own], k, v, alone) if shares_cache else (q[own], k[own], v[own], alone)
