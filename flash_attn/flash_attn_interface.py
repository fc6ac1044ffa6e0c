"""The public PyTorch functions. docs/api.md is their reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flash_attn import _arguments, _checks
from flash_attn._autograd import attention
from flash_attn._dropout import draw_rng_state
from flash_attn._kvcache.interface import flash_attn_with_kvcache
from flash_attn._probabilities import signed_probabilities
from flash_attn._problem import Problem
from flash_attn.backends import selection

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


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
        backend: Forces "sm90", "sm80", "hip", "triton", "neuron" or "tiled".

    Returns:
        `out` of shape (B, Sq, H, Dv), alone or in a tuple as described above.
    """
    q, k, v = _arguments.qkv(q, k, v)
    shape = q.shape
    _checks.check_dense_shapes(shape, k.shape, v.shape)
    tensors: dict[str, Any] = {}
    if alibi_slopes is not None:
        tensors["alibi_slopes"] = _arguments.alibi_slopes(alibi_slopes, q, shape[0])
    if bias is not None:
        tensors["bias"] = _arguments.bias(bias, q, k)
    if segment_ids is not None:
        ids = _arguments.segment_ids(segment_ids, q, k)
        tensors["segment_ids_q"], tensors["segment_ids_k"] = ids
    if learnable_sink is not None:
        tensors["sink"] = _arguments.sink(learnable_sink, q)
    scale = _checks.softmax_scale(softmax_scale, shape[3])
    return _attend(
        q, k, v, tensors, dropout_p, scale, causal, window_size, softcap, deterministic,
        return_attn_probs, return_lse, backend,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
    *,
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
        cu_seqlens_k: The same for keys. With `block_table` only its differences matter.
        max_seqlen_q: Never read: the work is planned from the offsets, on the device.
        max_seqlen_k: Never read.
        block_table: (B, pages per sequence). Key t of sequence b lies in slot t % page size of
            page block_table[b, t // page size]. Forward only.

    The other arguments are those of `flash_attn_func`.

    Returns:
        `out` of shape (Tq, H, Dv), alone or in a tuple whose LSE has shape (H, Tq).
    """
    q, k, v = _arguments.qkv(q, k, v)
    shape = q.shape
    _checks.check_packed_shapes(shape, k.shape, v.shape, block_table is not None)
    q_starts = k_starts = _arguments.indices("cu_seqlens_q", cu_seqlens_q, q)
    if cu_seqlens_k is not cu_seqlens_q:
        k_starts = _arguments.indices("cu_seqlens_k", cu_seqlens_k, q)
    batch = _checks.packed_batch(q_starts.shape, k_starts.shape)
    tensors: dict[str, Any] = {"cu_seqlens_q": q_starts}
    if block_table is None:
        tensors["cu_seqlens_k"] = k_starts
    else:
        tensors["block_table"] = _arguments.indices("block_table", block_table, q)
        _checks.check_block_table_shape(block_table.shape, batch)
        tensors["seqused_k"] = _arguments.indices("cu_seqlens_k", cu_seqlens_k.long().diff(), q)
        if return_attn_probs and _checks.dropout_rate(dropout_p):
            raise ValueError("return_attn_probs with dropout is not available with block_table")
    if alibi_slopes is not None:
        tensors["alibi_slopes"] = _arguments.alibi_slopes(alibi_slopes, q, batch)
    if learnable_sink is not None:
        tensors["sink"] = _arguments.sink(learnable_sink, q)
    scale = _checks.softmax_scale(softmax_scale, shape[2])
    return _attend(
        q, k, v, tensors, dropout_p, scale, causal, window_size, softcap, deterministic,
        return_attn_probs, return_lse, backend,
    )  # fmt: skip


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fields: dict[str, Any],
    dropout_p: float,
    scale: float,
    causal: bool,
    window_size: Sequence[int] | Tensor,
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
    return_lse: bool,
    backend: str | None,
) -> Any:
    """Checks the options that every function has, adds them to `fields` and runs the problem."""
    lower, upper = _checks.diagonal_bounds(causal, window_size)
    if return_lse and return_attn_probs:
        raise ValueError("return_lse and return_attn_probs exclude each other; both give the LSE")
    if backend is not None:
        selection.check_name(backend)
    only_qkv = not fields
    if type(softcap) is not float or softcap != 0.0:
        fields["softcap"] = _checks.softcap(softcap)
    if deterministic is not False:
        fields["deterministic"] = _checks.flag("deterministic", deterministic)
    is_default = type(dropout_p) is float and dropout_p == 0.0
    if not is_default and (rate := _checks.dropout_rate(dropout_p)) > 0.0:
        fields["dropout_p"], fields["rng_state"] = rate, draw_rng_state(q.device)
    problem = Problem(scale, lower, upper, **fields)
    out, lse = attention(q, k, v, problem, backend, only_qkv)
    if return_attn_probs:
        return out, lse, signed_probabilities(q, k, problem)
    return (out, lse) if return_lse else out
