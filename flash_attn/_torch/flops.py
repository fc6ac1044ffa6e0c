"""What `FlopCounterMode`, and the compiler's estimates with it, count for the operators.

They count as PyTorch does for its own attention: every pair of a sequence's queries and keys,
whatever the mask.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._problem import Problem
from flash_attn._problem.extents import capacity
from flash_attn._torch import schema


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for name in schema.ARGUMENTS.keys() - {"attention_probabilities"}:
        operator = getattr(torch.ops.flash_attn, name)
        register_flop_formula(operator, get_raw=True)(functools.partial(_count, operator.default))


def _count(operator: Any, *arguments: Any, out_val: Any = None, **keywords: Any) -> int:
    given = schema.by_name(operator, arguments, keywords)
    problem = Problem(**{name: given[name] for name in Problem._fields if name in given})
    q, k, v = given["q"], given.get("k_cache", given["k"]), given.get("v_cache", given["v"])
    new_keys = given["k"] if "k_cache" in given else None
    # The backward repeats q.k, and has two products for each of the forward's.
    with_keys, with_values = (3, 2) if "dout" in given else (1, 1)
    channels = with_keys * q.shape[-1] + with_values * v.shape[-1]
    if problem.qv is not None:
        channels += v.shape[-1]
    if problem.indices is not None:
        return 2 * problem.indices.numel() * q.shape[-2] * channels
    return 2 * _pairs(q, k, problem, new_keys) * q.shape[-2] * channels


def _pairs(q: Tensor, k: Tensor, problem: Problem, new_keys: Tensor | None) -> int:
    """An upper bound, if the lengths cannot be read."""
    q_starts, k_starts = problem.cu_seqlens_q, problem.cu_seqlens_k
    room = k.shape[0] if k.dim() == 3 else capacity(k, problem.block_table)
    lengths = (q_starts, k_starts, problem.seqused_q, problem.seqused_k, problem.leftpad_k)
    known = [x for x in lengths if x is not None]
    if not known or any(type(x) is not Tensor or x.is_meta for x in known):
        return (q.shape[0] * q.shape[1] if q_starts is None else q.shape[0]) * room
    batch = q.shape[0] if q_starts is None else q_starts.shape[0] - 1
    queries = _lengths(problem.seqused_q, q_starts, [q.shape[1]] * batch)
    ends = _lengths(problem.seqused_k, k_starts, [room] * batch)
    pads = _lengths(problem.leftpad_k, None, [0] * batch)
    added = (
        [0] * batch if new_keys is None else _lengths(None, q_starts, [new_keys.shape[1]] * batch)
    )
    sequences = zip(queries, ends, added, pads, strict=True)
    return sum(rows * max(end + new - pad, 0) for rows, end, new, pad in sequences)


def _lengths(used: Tensor | None, starts: Tensor | None, default: Sequence[int]) -> Sequence[int]:
    if used is not None:
        return used.tolist()
    return default if starts is None else starts.diff().tolist()
