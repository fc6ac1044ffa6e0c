"""FlashAttention-2's `S_dmask`: a debugging aid of quadratic size, built outside the kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn._problem import Problem
from flash_attn._torch import operators, schema
from flash_attn.backends.tiled import signed_weights
from flash_attn.backends.tiled.sequences import problem_of


def signed_probabilities(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    """exp(score - row maximum), negated where dropped, with both lengths padded to 128s.

    Empty without dropout. Packed sequences are padded to the longest, which waits for the device.
    """
    if problem.rng_state is None:
        return q.new_empty(0)
    fields = [x.detach() if isinstance(x, Tensor) else x for x in problem]
    return _operator(q.detach(), k.detach(), *fields)  # type: ignore[no-any-return]


def _padded(length: int) -> int:
    return (length + 127) // 128 * 128


def _kernel(q: Tensor, k: Tensor, *fields: Any) -> Tensor:
    problem = Problem(*fields)
    if problem.cu_seqlens_q is None:
        blocks = list(signed_weights(q, k, problem))
        rows, columns = q.shape[1], k.shape[1]
    else:
        blocks = [signed_weights(*sequence)[0] for sequence in _sequences(q, k, problem)]
        rows, columns = (max((block.shape[i] for block in blocks), default=0) for i in (1, 2))
    result = q.new_zeros(len(blocks), q.shape[-2], _padded(rows), _padded(columns))
    for target, block in zip(result, blocks, strict=True):
        target[:, : block.shape[1], : block.shape[2]] = block
    return result


def _sequences(q: Tensor, k: Tensor, problem: Problem) -> list[tuple[Tensor, Tensor, Problem]]:
    """A packed call as dense calls with a batch of one."""
    assert problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None
    q_starts, k_starts = problem.cu_seqlens_q.tolist(), problem.cu_seqlens_k.tolist()
    return [
        (
            q[None, q_starts[b] : q_starts[b + 1]],
            k[None, k_starts[b] : k_starts[b + 1]],
            problem_of(slice(b, b + 1), problem)._replace(cu_seqlens_q=None, cu_seqlens_k=None),
        )
        for b in range(len(q_starts) - 1)
    ]


def _fake(q: Tensor, k: Tensor, *fields: Any) -> Tensor:
    starts = Problem(*fields).cu_seqlens_q
    if starts is None:
        return q.new_empty(q.shape[0], q.shape[2], _padded(q.shape[1]), _padded(k.shape[1]))
    unknown = torch.library.get_ctx().new_dynamic_size
    return q.new_empty(starts.shape[0] - 1, q.shape[1], unknown(), unknown())


_operator = operators.define(
    f"attention_probabilities(Tensor q, Tensor k, {schema.PROBLEM}) -> Tensor",
    _kernel,
    _fake,
)
