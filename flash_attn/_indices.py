"""Reads a problem's indices on the host and names the first one that is out of range."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._environment import index_checks_requested
from flash_attn._problem import Problem


def checks_enabled(q: Tensor) -> bool:
    """Always on the CPU. Elsewhere only on request, since the check waits for the device."""
    if q.is_cpu:
        return True
    return index_checks_requested() and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def check(q: Tensor, k: Tensor, problem: Problem) -> None:
    q_room = _room("cu_seqlens_q", problem.cu_seqlens_q, q)
    k_room = _room("cu_seqlens_k", problem.cu_seqlens_k, k)
    if problem.block_table is not None:
        k_room = k_room * problem.block_table.shape[1]
    check_range("seqused_q", problem.seqused_q, q_room, "the queries of its sequence")
    if problem.block_table is None:
        check_range("seqused_k", problem.seqused_k, k_room, "the keys of its sequence")
    else:
        check_range("key length", problem.seqused_k, k_room, "what a row of block_table holds")
    k_used = k_room if problem.seqused_k is None else problem.seqused_k
    check_range("leftpad_k", problem.leftpad_k, k_used, "the used length of its sequence")
    check_range("cache_batch_idx", problem.cache_batch_idx, k.shape[0] - 1, "the cache's last row")
    if problem.block_table is not None:
        used_pages = _used_pages(problem.block_table, k.shape[1], problem.leftpad_k, k_used)
        check_range("block_table", problem.block_table, k.shape[0] - 1, "the last page", used_pages)


def check_range(
    name: str,
    values: Tensor | None,
    limit: Tensor | int,
    meaning: str,
    where: Tensor | None = None,
) -> None:
    """Raises unless 0 <= values <= limit, in the entries that `where` selects."""
    if values is None:
        return
    wrong = (values < 0) | (values > limit)
    if where is not None:
        wrong &= where
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        bound = limit if isinstance(limit, int) else int(limit[index])
        value = int(values[index])
        saturated = " or beyond" if abs(value) == 2**31 - 1 else ""
        raise ValueError(
            f"{name}{list(index)} is {value}{saturated}, but must be from 0 to {bound}, {meaning}"
        )


def _room(name: str, starts: Tensor | None, tokens: Tensor) -> Tensor | int:
    """The rows that each sequence has, used or not."""
    if starts is None:
        return tokens.shape[1]
    check_range(name, starts, tokens.shape[0], "the number of tokens")
    lengths = starts.diff()
    if (lengths < 0).any():
        i = int((lengths < 0).nonzero()[0])
        raise ValueError(
            f"{name}[{i + 1}] is {int(starts[i + 1])}, less than {name}[{i}] = {int(starts[i])}; "
            "offsets must not decrease"
        )
    return lengths


def _used_pages(table: Tensor, page_size: int, first: Tensor | None, end: Tensor | int) -> Tensor:
    page_starts = torch.arange(table.shape[1], device=table.device) * page_size
    begin = page_starts if first is None else torch.maximum(page_starts, first[:, None])
    return (begin < page_starts + page_size) & (
        begin < (end if isinstance(end, int) else end[:, None])
    )
