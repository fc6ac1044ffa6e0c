"""FlashAttention-3's private forward and backward, from which libraries build their own autograd.

Callers pass most of their arguments by position.
"""

from __future__ import annotations

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._torch import arguments
from flash_attn._torch.compat import extension, passes
from flash_attn_3 import _attention, _cache
from flash_attn_3._attention import Lengths, Scores

ForwardResults = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> ForwardResults:
    """`out`, the LSE and two empty tensors. The default scale leaves `qv` out of account."""
    arguments.qkv(q, k, v, autocast=False, takes_fp8=True)
    if softmax_scale is None and qv is not None:
        softmax_scale = checks.softmax_scale(None, q.shape[-1])
    window, descales = (window_size_left, window_size_right), (q_descale, k_descale, v_descale)
    scores = Scores(softmax_scale, causal, window, attention_chunk, softcap, qv, descales)
    of_a_cache = {
        "k_new": k_new,
        "v_new": v_new,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "page_table": page_table,
        "kv_batch_idx": kv_batch_idx,
        "leftpad_k": leftpad_k,
    }
    given = [name for name, value in of_a_cache.items() if value is not None]
    if not given:
        lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        return with_accumulators(*_attention.attend(q, k, v, lengths, scores, False, True, out_))

    if seqused_q is not None:
        raise ValueError(f"seqused_q is not available with {given[0]}; pack q with cu_seqlens_q")
    if cu_seqlens_k is None:
        cache = _cache.Cache(k, v, seqused_k, kv_batch_idx, leftpad_k, page_table)
    elif given == ["leftpad_k"]:
        cache = _as_one_row(q, k, v, cu_seqlens_k, leftpad_k, seqused_k)
    else:
        raise ValueError(f"cu_seqlens_k and {given[0]} exclude each other; a cache is not packed")
    new = _cache.NewTokens(
        k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, seqlens_rotary, rotary_interleaved
    )
    return with_accumulators(*_cache.attend(q, cu_seqlens_q, cache, new, scores, num_splits, out_))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # FlashAttention-3's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Overwrites dq, dk and dv, and returns sum(dout * out, -1) laid out as the LSE.

    `out` and `softmax_lse` may be merged over more keys than `k` holds.
    """
    arguments.qkv(q, k, v, autocast=False)
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise ValueError(
            "the private backward needs both cu_seqlens_q and cu_seqlens_k, or neither"
        )
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    fields = _attention.length_fields(q, k, v, lengths)
    arguments.check_tensor("softmax_lse", softmax_lse, q)
    if cu_seqlens_q is not None and softmax_lse.dim() == 3:
        softmax_lse = softmax_lse.squeeze(0)  # xformers gives a packed one a batch dimension
    window = window_size_left, window_size_right
    problem = passes._backward_problem(
        q, fields, 0.0, softmax_scale, is_causal, window, softcap, deterministic, None
    )
    return passes._backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), problem)


def with_accumulators(out: Tensor, lse: Tensor) -> ForwardResults:
    """The partial results of split keys are never handed out, so their places are empty."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _as_one_row(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, leftpad: Tensor | None, used: Tensor | None
) -> _cache.Cache:
    """Packed keys as a cache that all sequences share, in which they may lie in any order."""
    starts = arguments.indices("cu_seqlens_k", starts, q)
    checks.check_shape("k", k.shape, k.shape[-3:], "(tokens, heads, head size)")
    first, ends = extension._slot_ranges(
        q, starts, leftpad, starts.diff() if used is None else used
    )
    return _cache.Cache(k[None], v[None], ends, torch.zeros_like(ends), first, None)
