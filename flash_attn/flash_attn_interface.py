"""The public PyTorch functions. docs/api.md and docs/migrating.md are their reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from flash_attn._core import checks
from flash_attn._torch import arguments, in_place, tools
from flash_attn._torch.autograd import attention
from flash_attn._torch.calls import attend, dense_fields, varlen_fields
from flash_attn._torch.compat import extension as flash_attn_gpu
from flash_attn._torch.compat.passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _get_block_size_n,
)
from flash_attn._torch.compat.stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn._torch.kvcache.interface import flash_attn_with_kvcache

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "flash_attn_func",
    "flash_attn_gpu",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# FlashAttention-2's names for the forms that a compiler can trace, which ours already are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

tools.register()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact softmax attention, without storing the score matrix.

    Query i lies on the diagonal at key p = i + Sk - Sq. A query that sees no key gives zeros.

    Args:
        q: (B, Sq, H, D), in float16, bfloat16, float32 or float64.
        k: (B, Sk, Hk, D). H is a multiple of Hk; query head h reads key head h // (H / Hk).
        v: (B, Sk, Hk, Dv).
        dropout_p: The share of weights to drop. Pass 0 for evaluation.
        softmax_scale: Multiplies q.k. Defaults to D ** -0.5.
        causal: Hides the keys after p.
        window_size: (left, right) shows only keys p - left to p + right. Negative is unbounded.
        softcap: If positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: (H) or (B, H). Subtracts slope * |p - j| from key j's score. No gradient.
        deterministic: Makes the backward bitwise repeatable.
        return_attn_probs: Returns (out, lse, S_dmask), for debugging.
        bias: Broadcasts to (B, H, Sq, Sk). A float one is added and gets a gradient; in a bool
            one, True keeps.
        segment_ids: Integers (B, S), or a pair for queries and keys. Only equal IDs attend.
        learnable_sink: (H) extra logits in the softmax denominator, with a gradient.
        return_lse: Returns (out, lse), with the differentiable log-sum-exp of shape (B, H, Sq).
        backend: Forces "sm90", "sm80", "hip", "triton", "neuron", "aten" or "tiled".

    Returns:
        `out` of shape (B, Sq, H, Dv), alone or in a tuple as described above.
    """
    q, k, v = arguments.qkv(q, k, v)
    shape = q.shape
    checks.check_dense_shapes(shape, k.shape, v.shape)
    if alibi_slopes is None and bias is None and segment_ids is None and learnable_sink is None:
        fields = {}  # the usual call saves a function call's host time
    else:
        fields = dense_fields(q, k, alibi_slopes, bias, segment_ids, learnable_sink)
    scale = checks.softmax_scale(softmax_scale, shape[3])
    return attend(
        q, k, v, fields, dropout_p, scale, causal, window_size, softcap, deterministic,
        return_attn_probs, return_lse, backend,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int = 0,
    out: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on sequences of different lengths, packed end to end.

    Args:
        q: (Tq, H, D).
        k: (Tk, Hk, D), or (pages, page size, Hk, D) with `block_table`.
        v: Like k, with head size Dv.
        cu_seqlens_q: int32 or int64 (B + 1). Sequence b owns the queries from entry b up to entry
            b + 1. Tokens that no sequence owns give zeros and get zero gradients.
        cu_seqlens_k: The same for keys. With `block_table` only its differences matter, and
            with `seqused_k` too it may be None.
        max_seqlen_q: Never read: the work is planned from the offsets, on the device.
        max_seqlen_k: Never read.
        block_table: (B, pages per sequence). Key t of sequence b lies in slot t % page size of
            page block_table[b, t // page size]. Forward only.
        seqused_q: (B): how many of its queries each sequence uses, from its first on. They set the
            diagonal. The others give zeros and get zero gradients.
        seqused_k: The same for keys.
        num_splits: As in `flash_attn_with_kvcache`.
        out: Is overwritten with the result and returned. Not with gradients.

    The other arguments are those of `flash_attn_func`.

    Returns:
        `out` of shape (Tq, H, Dv), alone or in a tuple whose LSE has shape (H, Tq).
    """
    q, k, v = arguments.qkv(q, k, v)
    shape = q.shape
    checks.check_packed_shapes(shape, k.shape, v.shape, block_table is not None)
    fields = varlen_fields(
        q,
        cu_seqlens_q,
        cu_seqlens_k,
        alibi_slopes,
        block_table,
        learnable_sink,
        seqused_q,
        seqused_k,
    )
    if type(num_splits) is not int or num_splits != 0:
        fields["num_splits"] = checks.num_splits(num_splits)
    if out is not None:
        in_place.check(out, q, v.shape[-1], (k, v, learnable_sink))
    scale = checks.softmax_scale(softmax_scale, shape[2])
    return attend(
        q, k, v, fields, dropout_p, scale, causal, window_size, softcap, deterministic,
        return_attn_probs, return_lse, backend,
        attention if out is None else partial(in_place.attention, out),
    )  # fmt: skip
