"""FlashAttention-3's public functions. docs/flash-attention-3.md is their reference.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and `max_seqlen_*` are hints, and so is `num_splits`
without a cache. None is read.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_attn_3._C  # noqa: F401  (PyTorch expects this module to bring the operators)
from flash_attn import merge_attention
from flash_attn._core import checks
from flash_attn._torch import arguments, autograd
from flash_attn._torch.compat.passes import check_buffer
from flash_attn._torch.compat.stacked_autograd import STACK_DIM, stacked_attention
from flash_attn_3 import _attention, _cache
from flash_attn_3._attention import Lengths, Scores
from flash_attn_3._passes import _flash_attn_backward, _flash_attn_forward, with_accumulators

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn.flash_attn_func`, but `return_attn_probs` gives (out, lse)."""
    descales = q_descale, k_descale, v_descale
    scores = Scores(softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales)
    return _attention.attend(q, k, v, Lengths(), scores, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on (B, S, 3, H, D), or on (B, S, H + 2 Hk, D) with `num_heads_q` = H."""
    q, k, v = _unstack(qkv, num_heads_q)
    descales = q_descale, k_descale, v_descale
    scores = Scores(softmax_scale, causal, window_size, attention_chunk, softcap, None, descales)
    run = partial(stacked_attention, qkv) if qkv.dim() == 5 else autograd.attention
    return _attention.attend(q, k, v, Lengths(), scores, deterministic, return_attn_probs, run=run)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn.flash_attn_varlen_func`. A side whose `cu_seqlens` is None is dense."""
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    descales = q_descale, k_descale, v_descale
    scores = Scores(softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales)
    return _attention.attend(q, k, v, lengths, scores, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As `flash_attn.flash_attn_with_kvcache`, with these differences.

    Args:
        page_table: Its `block_table`. With `cache_batch_idx`, that chooses the table's rows.
        cu_seqlens_k_new: (B + 1). `k` and `v` are packed by these offsets, however q is laid out.
        rotary_seqlens: (B): each sequence's first rotary position, in place of `cache_seqlens`.
        return_softmax_lse: Returns `out`, the LSE and two empty tensors.
    """
    with_lse = checks.flag("return_softmax_lse", return_softmax_lse)
    cache = _cache.Cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    )
    new = _cache.NewTokens(
        k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved
    )
    descales = q_descale, k_descale, v_descale
    scores = Scores(softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales)
    out, lse = _cache.attend(q, cu_seqlens_q, cache, new, scores, num_splits)
    return with_accumulators(out, lse) if with_lse else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`flash_attn.merge_attention` of (n, B, S, H, D) and (n, B, S, H). Its LSE is (B, S, H)."""
    arguments.check_is_tensor("out_partial", out_partial)
    arguments.check_tensor("lse_partial", lse_partial, out_partial)
    if out_partial.dim() != 5:
        raise ValueError(
            "out_partial must have shape (parts, batch, length, heads, head size), "
            f"not {tuple(out_partial.shape)}"
        )
    meaning = "(parts, batch, length, heads)"
    checks.check_shape("lse_partial", lse_partial.shape, out_partial.shape[:-1], meaning)
    if out_dtype is not None and out_dtype not in arguments.FLOAT_DTYPES:
        raise TypeError(f"out_dtype must be float16, bfloat16, float32 or float64, not {out_dtype}")
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    merged = merged if out_dtype is None else merged.to(out_dtype)
    if out is not None:
        check_buffer("out", out, merged, merged.shape)
        merged = out.copy_(merged)
    return merged, lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor: each call plans its own work, so nothing is prepared ahead."""
    arguments.check_is_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _unstack(qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    arguments.check_is_tensor("qkv", qkv)
    heads = None if num_heads_q is None else checks.integer("num_heads_q", num_heads_q)
    if qkv.dim() == 5 and qkv.shape[STACK_DIM] == 3 and (heads is None or heads == qkv.shape[3]):
        return qkv.unbind(STACK_DIM)
    if qkv.dim() == 4 and heads is not None:
        others = qkv.shape[2] - heads
        if heads > 0 and others > 0 and others % 2 == 0:
            return qkv.split([heads, others // 2, others // 2], 2)
    raise ValueError(
        "qkv must have shape (batch, length, 3, heads, head size), or (batch, length, num_heads_q "
        f"+ 2 * KV heads, head size), not {tuple(qkv.shape)} with num_heads_q = {heads}"
    )
