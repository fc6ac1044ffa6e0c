"""How AITER, AMD's library of kernels, is called on a workload. Internal.

Each function gives None for a cell that those kernels do not offer.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_attn.bench.attention import Attention
from flash_attn.bench.workload import Workload

# The keys that a workgroup of the decode kernel takes.
_PARTITION = 256
# The prefill kernel reads up to this many entries past the end of its list of pages.
_READ_AHEAD = 256


def native(aiter: ModuleType, work: Workload) -> Attention | None:
    """Its assembly, Composable Kernel and HIP kernels."""
    cell = work.cell
    if cell.decodes and cell.seqlen_q == 1 and work.k.shape[1] % cell.page_size == 0:
        return _decode(aiter, work)
    return _dense_or_packed(aiter, work) if work.block_table is None else _prefill(aiter, work)


def triton(mha: ModuleType, unified: ModuleType | None, work: Workload) -> Attention | None:
    """Its Triton kernels, from `aiter.ops.triton.attention`."""
    cell = work.cell
    if not cell.decodes:
        return _dense_or_packed(mha, work)
    if work.block_table is None:
        options = {"cache_seqlens": _key_lengths(work), **_mask(work)}
        return Attention(partial(mha.flash_attn_with_kvcache, work.q, work.k, work.v, **options))
    # The paged kernel is always causal, which hides nothing from a single query.
    if unified is None or not (cell.causal or cell.seqlen_q == 1):
        return None
    q = work.q.flatten(0, -3)
    out = torch.empty_like(q)
    call = partial(
        unified.unified_attention,
        q,
        work.k,
        work.v,
        out,
        cu_seqlens_q=work.query_starts(),
        max_seqlen_q=cell.seqlen_q,
        seqused_k=work.cache_seqlens,
        max_seqlen_k=cell.seqlen_k,
        softmax_scale=cell.head_dim**-0.5,
        causal=True,
        window_size=(cell.window_left, -1),
        block_table=work.block_table,
        softcap=0.0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
    return Attention(call, as_workload=lambda _: out.view_as(work.q))


def _dense_or_packed(module: ModuleType, work: Workload) -> Attention | None:
    cell = work.cell
    # AITER's bias is one matrix for all heads, and its other score options are not timed.
    if work.score_options() or "fp32" in cell.extras:
        return None
    function = module.flash_attn_func
    if cell.lengths:
        function = partial(module.flash_attn_varlen_func, **work.packing())
    # Its dense default is the slower, deterministic backward.
    options = {"dropout_p": cell.dropout_p, "deterministic": cell.extra == "deterministic"}
    call = partial(function, work.q, work.k, work.v, **options, **_mask(work))
    if work.q.requires_grad:
        # It keeps the LSE for a backward only if it also returns it.
        return Attention(lambda: call(return_lse=True)[0])
    return Attention(call)


def _decode(aiter: ModuleType, work: Workload) -> Attention:
    """One query a sequence. A dense cache is viewed as pages in order, without a copy."""
    cell, q = work.cell, work.q[:, 0]
    k, v = (cache.view(-1, cell.page_size, *cache.shape[-2:]) for cache in (work.k, work.v))
    table = work.block_table
    if table is None:
        table = torch.arange(len(k), dtype=torch.int32, device=q.device).view(cell.batch, -1)
    # Each head and partition leaves a row of `out`, and its maximum and sum in fp32.
    partial_rows = cell.batch * cell.heads * -(-cell.seqlen_k // _PARTITION)
    workspace_bytes = partial_rows * (cell.head_dim * q.element_size() + 8)
    out, one = torch.empty_like(q), q.new_ones(1, dtype=torch.float32)
    call = partial(
        aiter.paged_attention_v1,
        out,
        q.new_empty(workspace_bytes, dtype=torch.uint8),
        q,
        k,
        v,
        scale=cell.head_dim**-0.5,
        block_tables=table,
        cu_query_lens=None,
        context_lens=_key_lengths(work),
        max_context_len=cell.seqlen_k,
        alibi_slopes=None,
        kv_cache_dtype="auto",
        kv_cache_layout="NHD",
        logits_soft_cap=0.0,
        k_scale=one,
        v_scale=one,
        partition_size=_PARTITION,
        # It counts the query's own key, and 0 is no window.
        sliding_window=cell.window_left + 1,
    )
    return Attention(call, as_workload=lambda _: out[:, None])


def _prefill(aiter: ModuleType, work: Workload) -> Attention:
    """Several queries on a paged cache, whose pages it takes as one list."""
    cell, table = work.cell, work.block_table
    assert table is not None
    lengths = _key_lengths(work)
    pages = (lengths - 1) // cell.page_size + 1
    used = torch.arange(table.shape[1], device=table.device) < pages[:, None]
    call = partial(
        aiter.mha_batch_prefill_func,
        work.q.flatten(0, -3),
        work.k,
        work.v,
        cu_seqlens_q=work.query_starts(),
        kv_indptr=pad(pages.cumsum(0, dtype=torch.int32), (1, 0)),
        kv_page_indices=pad(table[used], (0, _READ_AHEAD)),
        kv_last_page_lens=(lengths - 1) % cell.page_size + 1,
        max_seqlen_q=cell.seqlen_q,
        max_seqlen_k=cell.seqlen_k,
        **_mask(work),
    )
    return Attention(call, as_workload=lambda out: out.view_as(work.q))


def _mask(work: Workload) -> dict[str, Any]:
    return {"causal": work.cell.causal, "window_size": (work.cell.window_left, -1)}


def _key_lengths(work: Workload) -> Tensor:
    return work.q.new_tensor([keys for _, keys in work.cell.sequences()], dtype=torch.int32)
