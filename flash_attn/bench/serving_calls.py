"""How the peers are called on an engine's batch. Internal.

They read the same tokens from a dense cache, which is easier than pages and which all of them take.
Each function gives the forms of the call that are worth trying.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from math import inf
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from flash_attn.bench.attention import Attention
from flash_attn.bench.workload import Workload


def sdpa(work: Workload, kernel: SDPBackend | None = None) -> list[Attention]:
    """Its `is_causal` aligns top-left, so several queries need a mask, as uneven keys do."""
    cell = work.cell
    if cell.query_lengths:
        return []
    masked = cell.cache_lengths or cell.window_left >= 0 or (cell.causal and cell.seqlen_q > 1)
    k, v = work.dense_cache if masked else _even_cache(work)
    call = partial(
        scaled_dot_product_attention,
        work.q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=_mask(work) if masked else None,
        enable_gqa=cell.heads != cell.kv_heads,
    )
    context: Any = nullcontext if kernel is None else partial(sdpa_kernel, kernel)
    return [Attention(call, context, lambda out: out.transpose(1, 2), form="dense")]


def cudnn(work: Workload) -> list[Attention]:
    cell = work.cell
    forms = sdpa(work, SDPBackend.CUDNN_ATTENTION)
    if cell.cache_lengths and cell.seqlen_q == 1 and cell.window_left < 0:
        forms.append(_cudnn_packed(work))
    return forms


def _cudnn_packed(work: Workload) -> Attention:
    """Skips the padding that a mask still reads. A group's heads pose as a sequence's queries."""
    cell = work.cell
    group = cell.heads // cell.kv_heads
    q = work.q.view(cell.batch, cell.kv_heads, group, -1).transpose(1, 2).flatten(0, 1)
    q = q.clone(memory_format=torch.contiguous_format)  # cuDNN reads a lone head's stride too
    starts = (work.query_starts() * group, work.key_starts())
    operator = torch.ops.aten._cudnn_attention_forward.default

    def unfolded(out: Tensor) -> Tensor:
        return out.view(cell.batch, group, cell.kv_heads, -1).transpose(1, 2).flatten(1, 2)[:, None]

    call = partial(operator, q, *work.packed_cache, None, *starts, group, cell.seqlen_k, True)
    return Attention(call, as_workload=unfolded, form="packed")


def fa2(work: Workload) -> list[Attention]:
    """The operator under scaled_dot_product_attention, whose causal mask aligns bottom-right."""
    cell = work.cell
    if cell.window_left >= 0:
        return []
    inputs: tuple[Tensor | None, ...]
    if cell.cache_lengths or cell.query_lengths:
        inputs = (work.q.flatten(0, -3), *work.packed_cache, work.query_starts(), work.key_starts())
    else:
        inputs = (work.q, *_even_cache(work), None, None)
    operator = torch.ops.aten._flash_attention_forward.default
    call = partial(operator, *inputs, cell.seqlen_q, cell.seqlen_k, 0.0, cell.causal, False)
    return [Attention(call, as_workload=lambda out: out.reshape_as(work.q))]


def fa3(module: ModuleType, work: Workload) -> list[Attention]:
    """Its queries must have the cache's type. Neither that cast nor the schedule is timed."""
    cell, (k, v) = work.cell, work.dense_cache
    options: dict[str, Any] = {"causal": cell.causal, "window_size": (cell.window_left, -1)}
    options |= {"num_splits": 0, "cu_seqlens_q": work.cu_seqlens}
    q, qv = work.q.to(k.dtype), None
    if cell.latent:  # whose keys it takes in two parts: the values, and the rest
        parts = (cell.value_dim, cell.head_dim - cell.value_dim)
        (qv, q), k = q.split(parts, -1), k.split(parts, -1)[1]
    # An engine makes this once for all its layers.
    sizes = (cell.batch, cell.seqlen_q, k.shape[1], cell.heads, cell.kv_heads, q.shape[-1])
    schedule = module.get_scheduler_metadata(
        *sizes, work.cache_seqlens, k.dtype, headdim_v=cell.value_dim, **options
    )
    if cell.query_lengths:
        options["max_seqlen_q"] = cell.seqlen_q
    attend = partial(module.flash_attn_with_kvcache, q, qv=qv, **options)
    by_lengths = partial(attend, k, v, cache_seqlens=work.cache_seqlens)
    even = partial(attend, k[:, : cell.seqlen_k], v[:, : cell.seqlen_k])
    form = partial(Attention, rounds_queries=q.dtype != work.q.dtype)
    return [
        form(partial(by_lengths, scheduler_metadata=schedule), form="scheduled"),
        form(by_lengths if cell.cache_lengths or cell.query_lengths else even, form="plain"),
    ]


def fa4(module: ModuleType, work: Workload) -> list[Attention]:
    cell = work.cell
    window = (cell.window_left if cell.window_left >= 0 else None, None)
    if cell.cache_lengths or cell.query_lengths:
        attend = partial(
            module.flash_attn_varlen_func,
            work.q,
            *work.dense_cache,
            cu_seqlens_q=work.cu_seqlens,
            max_seqlen_q=cell.seqlen_q,
            max_seqlen_k=cell.seqlen_k,
            seqused_k=work.cache_seqlens,
        )
    else:
        attend = partial(module.flash_attn_func, work.q, *_even_cache(work))
    attend = partial(attend, causal=cell.causal, window_size=window)
    return [Attention(attend, form="whole"), Attention(partial(attend, num_splits=0), form="split")]


def _even_cache(work: Workload) -> tuple[Tensor, Tensor]:
    """Without the last page's spare slots, for sequences of one length."""
    k, v = work.dense_cache
    return k[:, : work.cell.seqlen_k], v[:, : work.cell.seqlen_k]


def _mask(work: Workload) -> Tensor:
    """Additive, since SDPA would convert a bool mask in every call: (B, 1, Sq, slots)."""
    cell, lengths = work.cell, work.cache_seqlens
    assert lengths is not None
    ends = lengths[:, None, None, None]
    diagonals = ends + torch.arange(-cell.seqlen_q, 0, device=ends.device)[:, None]
    slots = torch.arange(work.dense_cache[0].shape[1], device=ends.device)
    hidden = slots > (diagonals if cell.causal else (ends - 1).expand_as(diagonals))
    if cell.window_left >= 0:
        hidden |= slots < diagonals - cell.window_left
    return work.q.new_zeros(hidden.shape).masked_fill_(hidden, -inf)
