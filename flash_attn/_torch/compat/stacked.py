"""The `qkvpacked` and `kvpacked` functions, whose inputs are stacked in one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem.mask import Mask
from flash_attn._torch import arguments
from flash_attn._torch.calls import attend, dense_fields, varlen_fields
from flash_attn._torch.compat.stacked_autograd import STACK_DIM, stacked_attention


def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on `qkv` of shape (B, S, 3, H, D)."""
    q, k, v = arguments.qkv(*_unstack("qkv", qkv, ("batch", "length")))
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    fields = dense_fields(q, k, alibi_slopes, bias, segment_ids, learnable_sink, mask)
    return attend(
        q, k, v, fields, dropout_p, checks.softmax_scale(softmax_scale, q.shape[-1]), causal,
        window_size, attention_chunk, softcap, deterministic, return_attn_probs, return_lse,
        backend, partial(stacked_attention, qkv),
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on `kv` of shape (B, Sk, 2, Hk, D)."""
    q, k, v = arguments.qkv(q, *_unstack("kv", kv, ("batch", "length")))
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    fields = dense_fields(q, k, alibi_slopes, bias, segment_ids, learnable_sink, mask)
    return attend(
        q, k, v, fields, dropout_p, checks.softmax_scale(softmax_scale, q.shape[-1]), causal,
        window_size, attention_chunk, softcap, deterministic, return_attn_probs, return_lse,
        backend, partial(stacked_attention, kv),
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape (T, 3, H, D)."""
    q, k, v = arguments.qkv(*_unstack("qkv", qkv, ("tokens",)))
    checks.check_packed_shapes(q.shape, k.shape, v.shape)
    fields = varlen_fields(
        q, cu_seqlens, cu_seqlens, alibi_slopes, None, learnable_sink, seqused_q, seqused_k
    )
    return attend(
        q, k, v, fields, dropout_p, checks.softmax_scale(softmax_scale, q.shape[-1]), causal,
        window_size, attention_chunk, softcap, deterministic, return_attn_probs, return_lse,
        backend, partial(stacked_attention, qkv),
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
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
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape (Tk, 2, Hk, D)."""
    q, k, v = arguments.qkv(q, *_unstack("kv", kv, ("tokens",)))
    checks.check_packed_shapes(q.shape, k.shape, v.shape)
    fields = varlen_fields(
        q, cu_seqlens_q, cu_seqlens_k, alibi_slopes, None, learnable_sink, seqused_q, seqused_k
    )
    return attend(
        q, k, v, fields, dropout_p, checks.softmax_scale(softmax_scale, q.shape[-1]), causal,
        window_size, attention_chunk, softcap, deterministic, return_attn_probs, return_lse,
        backend, partial(stacked_attention, kv),
    )  # fmt: skip


def _unstack(name: str, stacked: Tensor, leading: tuple[str, ...]) -> Any:
    """One part for each letter of `name`."""
    arguments.check_is_tensor(name, stacked)
    if stacked.dim() != len(leading) + 3 or stacked.shape[STACK_DIM] != len(name):
        raise ValueError(
            f"{name} must have shape ({', '.join(leading)}, {len(name)}, heads, head size), "
            f"not {tuple(stacked.shape)}"
        )
    return stacked.unbind(STACK_DIM)
