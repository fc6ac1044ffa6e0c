"""The PyTorch functions' counterparts. Internal: import them from `flash_attn.jax`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import Array

from flash_attn._core import checks
from flash_attn.jax._api import arguments, masks
from flash_attn.jax._api.probabilities import signed_probabilities
from flash_attn.jax._backends.problem import Problem
from flash_attn.jax._transforms.autodiff import attend


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    mask: Any = None,
    attention_chunk: int = 0,
    learnable_sink: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    dropout_rng: Array | None = None,
) -> Any:
    """`flash_attn.flash_attn_func` for q (B, Sq, H, D), k (B, Sk, Hk, D) and v (B, Sk, Hk, Dv).

    Options that are not arrays must be static under `jit`.

    Args:
        mask: A `flash_attn.masks.Mask`, closed over or passed to `jit` as a pytree.
        backend: Forces "fused" (this platform's kernels), "sm90", "sm80", "cudnn", "hip",
            "neuron" or "unfused".
        dropout_rng: The random key that a `dropout_p` above 0 needs.
    """
    q, k, v = arguments.qkv(q, k, v)
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    options = arguments.scalar_options(
        q, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, dropout_rng,
        attention_chunk,
    )  # fmt: skip
    q_ids, k_ids = arguments.segment_ids(segment_ids, q, k)
    problem = replace(
        options,
        alibi_slopes=arguments.alibi_slopes(alibi_slopes, q, q.shape[0]),
        bias=arguments.bias(bias, q, k),
        segment_ids_q=q_ids,
        segment_ids_k=k_ids,
        sink=arguments.sink(learnable_sink, q),
        **masks.fields(mask, q, k),
    )
    return _results(q, k, v, problem, backend, return_lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int | Array | None,
    max_seqlen_k: int | Array | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
    *,
    attention_chunk: int = 0,
    learnable_sink: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    dropout_rng: Array | None = None,
) -> Any:
    """`flash_attn.flash_attn_varlen_func`: `flash_attn_func` on packed (T, H, D) sequences.

    The offsets may be traced. `max_seqlen_*` are never read: work is planned from the offsets.
    """
    if block_table is not None:
        raise ValueError("block_table is not supported in JAX; gather the pages into k and v")
    q, k, v = arguments.qkv(q, k, v)
    checks.check_packed_shapes(q.shape, k.shape, v.shape)
    q_starts = arguments.offsets("cu_seqlens_q", cu_seqlens_q, q)
    k_starts = arguments.offsets("cu_seqlens_k", cu_seqlens_k, k)
    batch = checks.packed_batch(q_starts.shape, k_starts.shape)
    options = arguments.scalar_options(
        q, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, dropout_rng,
        attention_chunk,
    )  # fmt: skip
    problem = replace(
        options,
        cu_seqlens_q=q_starts,
        cu_seqlens_k=k_starts,
        alibi_slopes=arguments.alibi_slopes(alibi_slopes, q, batch),
        sink=arguments.sink(learnable_sink, q),
    )
    return _results(q, k, v, problem, backend, return_lse, return_attn_probs)


def _results(
    q: Array,
    k: Array,
    v: Array,
    problem: Problem,
    backend: str | None,
    return_lse: bool,
    return_attn_probs: bool,
) -> Any:
    if return_lse and return_attn_probs:
        raise ValueError("return_lse and return_attn_probs exclude each other; both give the LSE")
    out, lse = attend(q, k, v, problem, backend)
    if return_attn_probs:
        return out, lse, signed_probabilities(q, k, problem)
    return (out, lse) if return_lse else out
