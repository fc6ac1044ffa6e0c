"""Reads a problem's indices on the host and names the first one that is out of range."""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._core.environment import index_checks_requested
from flash_attn._problem import Problem, sizes

_FEW_VALUES = 256


def checks_enabled(q: Tensor) -> bool:
    """Always on the CPU. Elsewhere only on request, since the check waits for the device."""
    if q.is_cpu:
        return True
    return index_checks_requested() and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def check(q: Tensor, k: Tensor, problem: Problem) -> None:
    sizes.check(q, k, problem)
    q_room = _room("cu_seqlens_q", problem.cu_seqlens_q, q)
    k_room = _room("cu_seqlens_k", problem.cu_seqlens_k, k)
    if problem.block_table is not None:
        k_room = k_room * problem.block_table.shape[1]
    check_range("seqused_q", problem.seqused_q, q_room, "the queries of its sequence")
    if problem.block_table is None:
        check_range("seqused_k", problem.seqused_k, k_room, "the keys of its sequence")
    else:
        meaning = "what a row of block_table holds; cu_seqlens_k or seqused_k gave it"
        check_range("key length", problem.seqused_k, k_room, meaning)
    k_used = k_room if problem.seqused_k is None else problem.seqused_k
    check_range("leftpad_k", problem.leftpad_k, k_used, "the used length of its sequence")
    check_range("cache_batch_idx", problem.cache_batch_idx, k.shape[0] - 1, "the cache's last row")
    if problem.indices is not None:
        last, meaning = k.shape[0] * k.shape[1] - 1, "the cache's last slot, or -1 for none"
        used = problem.indices != -1
        if (starts := problem.cu_seqlens_q) is not None:
            used[: int(starts[0])] = used[int(starts[-1]) :] = False
        check_range("indices", problem.indices, last, meaning, used)
    elif problem.block_table is not None:
        q_used = q_room if problem.seqused_q is None else problem.seqused_q
        visible = _visible_pages(problem.block_table, k.shape[1], problem, q_used, k_used)
        check_range("block_table", problem.block_table, k.shape[0] - 1, "the last page", visible)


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
    # A decode step finds the CPU's caches cold, and then each small operation takes 10 µs.
    is_short = values.dim() == 1 and 0 < len(values) <= _FEW_VALUES
    if is_short and where is None and isinstance(limit, int):
        listed = values.tolist()
        if min(listed) >= 0 and max(listed) <= limit:
            return
    wrong = (values < 0) | (values > limit)
    if where is not None:
        wrong &= where
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        bound = limit if isinstance(limit, int) else int(limit[index])
        raise checks.index_error(f"{name}{list(index)}", int(values[index]), bound, meaning)


def _room(name: str, starts: Tensor | None, tokens: Tensor) -> Tensor | int:
    """The rows that each sequence has, used or not."""
    if starts is None:
        return tokens.shape[1]
    checks.check_offsets(name, starts.tolist(), tokens.shape[0])
    return starts.diff()


def _visible_pages(
    table: Tensor, page_size: int, problem: Problem, q_used: Tensor | int, k_used: Tensor | int
) -> Tensor:
    """Flags the entries that hold a key which some query sees. The others may be anything."""
    zeros = table.new_zeros(table.shape[0], dtype=torch.int64)
    first = zeros if problem.leftpad_k is None else zeros + problem.leftpad_k
    queries, end = zeros + q_used, zeros + k_used
    diagonal = end - queries if problem.bottom_right else first
    begin = first if problem.lower is None else torch.maximum(first, diagonal + problem.lower)
    if problem.upper is not None:
        end = torch.minimum(end, diagonal + queries + problem.upper)
    if chunk := problem.attention_chunk:
        begin = torch.maximum(begin, first + (diagonal - first) // chunk * chunk)
        end = torch.minimum(end, first + (diagonal - first + queries + chunk - 1) // chunk * chunk)
    end = end.masked_fill(queries == 0, 0)
    page_starts = torch.arange(table.shape[1], device=table.device) * page_size
    page_ends = page_starts + page_size
    return torch.maximum(page_starts, begin[:, None]) < torch.minimum(page_ends, end[:, None])
