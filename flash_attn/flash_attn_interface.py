"""The public PyTorch functions. docs/api.md and docs/migrating.md are their reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem.mask import Mask
from flash_attn._torch import arguments, forward_only, in_place, tools
from flash_attn._torch.autograd import attention
from flash_attn._torch.calls import attend, dense_fields, inference_fields, varlen_fields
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
    mask: Mask | None = None,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact softmax attention, without storing the score matrix.

    Query i lies on the diagonal at key p = i + Sk - Sq. A query that sees no key gives zeros.

    Args:
        q: (B, Sq, H, D), in float16, bfloat16, float32 or float64.
        k: (B, Sk, Hk, D). H is a multiple of Hk; query head h reads key head h // (H / Hk).
        v: (B, Sk, Hk, Dv). k and v, or all three, may instead be float8_e4m3fn, without a
            backward. The result has q's dtype, or bfloat16 if q is FP8.
        dropout_p: The share of weights to drop. Pass 0 for evaluation.
        softmax_scale: Multiplies q.k. Defaults to D ** -0.5, or with `qv` to (D + Dv) ** -0.5.
        causal: Hides the keys after p.
        window_size: (left, right) shows only keys p - left to p + right. Negative is unbounded.
        softcap: If positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: (H) or (B, H). Subtracts slope * |p - j| from key j's score. No gradient.
        deterministic: Makes the backward bitwise repeatable.
        return_attn_probs: Returns (out, lse, S_dmask), for debugging.
        bias: Broadcasts to (B, H, Sq, Sk). A float one is added and gets a gradient; in a bool
            one, True keeps.
        segment_ids: Integers (B, S), or a pair for queries and keys. Only equal IDs attend.
        mask: A `flash_attn.masks.Mask`. A key must pass it and every other mask.
        attention_chunk: If C > 0, shows only the keys j with j // C == p // C.
        learnable_sink: (H) extra logits in the softmax denominator, with a gradient.
        qv: (B, Sq, H, Dv). Adds qv.v to q.k. It has no backward.
        q_descale: float32, broadcasting to (B, Hk). The true value of an FP8 q, and of `qv`, is the
            stored one times this.
        k_descale: The same for k.
        v_descale: The same for v.
        return_lse: Returns (out, lse), with the differentiable log-sum-exp of shape (B, H, Sq).
        backend: Forces "sm90", "sm80", "hip", "triton", "neuron", "aten" or "tiled".

    Returns:
        `out` of shape (B, Sq, H, Dv), alone or in a tuple as described above.
    """
    q, k, v = arguments.qkv(q, k, v, True, True)
    shape = q.shape
    checks.check_dense_shapes(shape, k.shape, v.shape)
    if alibi_slopes is bias is segment_ids is learnable_sink is mask is None:
        fields = {}  # the usual call saves a function call's host time
    else:
        fields = dense_fields(q, k, alibi_slopes, bias, segment_ids, learnable_sink, mask)
    channels = shape[3]
    run: Callable[..., tuple[Tensor, Tensor]] = attention
    if not (qv is q_descale is k_descale is v_descale is None):
        fields.update(inference_fields(q, k, v, shape[0], qv, q_descale, k_descale, v_descale))
        channels += 0 if qv is None else v.shape[3]
        run = forward_only.attention
    scale = checks.softmax_scale(softmax_scale, channels)
    return attend(
        q, k, v, fields, dropout_p, scale, causal, window_size, attention_chunk, softcap,
        deterministic, return_attn_probs, return_lse, backend, run,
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
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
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
    q, k, v = arguments.qkv(q, k, v, True, True)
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
    channels = shape[2]
    run: Callable[..., tuple[Tensor, Tensor]] = attention
    if not (qv is q_descale is k_descale is v_descale is None):
        batch = cu_seqlens_q.shape[0] - 1
        fields.update(inference_fields(q, k, v, batch, qv, q_descale, k_descale, v_descale))
        channels += 0 if qv is None else v.shape[-1]
        run = forward_only.attention
    if out is not None:
        inputs = k, v, learnable_sink, qv, q_descale, k_descale, v_descale
        in_place.check(out, q, v.shape[-1], inputs)
        run = partial(in_place.attention, out)
    scale = checks.softmax_scale(softmax_scale, channels)
    return attend(
        q, k, v, fields, dropout_p, scale, causal, window_size, attention_chunk, softcap,
        deterministic, return_attn_probs, return_lse, backend, run,
    )  # fmt: skip
