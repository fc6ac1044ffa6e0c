"""Attention without a cache, on dense or packed tensors. Internal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import FP8
from flash_attn._torch import arguments, autograd, calls, forward_only, in_place


class Lengths(NamedTuple):
    """A side without offsets is dense."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None


class Scores(NamedTuple):
    """The options that every forward has, as the caller gave them."""

    scale: float | None
    causal: bool
    window: Sequence[int] | Tensor
    chunk: int
    softcap: float
    qv: Tensor | None
    descales: tuple[Tensor | None, Tensor | None, Tensor | None]


def fp8_descales(scores: Scores, q: Tensor, k: Tensor) -> tuple[Tensor | None, ...]:
    """Engines pass descales whatever the dtype, and FlashAttention-3 reads them only for FP8."""
    of_q, of_k, of_v = scores.descales
    return of_q if q.dtype is FP8 else None, *((of_k, of_v) if k.dtype is FP8 else (None, None))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    scores: Scores,
    deterministic: bool,
    with_lse: bool,
    out: Tensor | None = None,
    run: Callable[..., tuple[Tensor, Tensor]] = autograd.attention,
) -> Any:
    """`out`, or with `with_lse` (out, lse). It ignores autocast."""
    arguments.qkv(q, k, v, autocast=False, takes_fp8=True)
    with_lse = checks.flag("return_attn_probs", with_lse)
    if lengths.cu_seqlens_q is None and lengths.cu_seqlens_k is not None:
        result, lse = _attend_dense_queries(q, k, v, lengths, scores, deterministic, out)
        return (result, lse) if with_lse else result
    if lengths.cu_seqlens_k is None and lengths.cu_seqlens_q is not None:
        lengths = lengths._replace(cu_seqlens_k=_even_offsets("k", k, lengths.cu_seqlens_q))
        checks.check_shape("v", v.shape[:-1], k.shape[:-1], "of k, before the head size")
        k, v = k.flatten(0, 1), v.flatten(0, 1)

    fields = length_fields(q, k, v, lengths)
    qv, descales = scores.qv, fp8_descales(scores, q, k)
    if qv is not None or k.dtype is FP8:
        batch = (q if lengths.cu_seqlens_q is None else lengths.cu_seqlens_q[1:]).shape[0]
        fields.update(calls.inference_fields(q, k, v, batch, qv, *descales))
        run = forward_only.attention
    if out is not None:
        in_place.check(out, q, v.shape[-1], (k, v, qv, *descales))
        run = partial(in_place.attention, out)
    scale = checks.softmax_scale(scores.scale, q.shape[-1] + (0 if qv is None else v.shape[-1]))
    return calls.attend(
        q, k, v, fields, 0.0, scale, scores.causal, scores.window, scores.chunk, scores.softcap,
        deterministic, False, with_lse, None, run,
    )  # fmt: skip


def length_fields(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> dict[str, Any]:
    """Those of `Problem`, where both sides are dense or both packed. It checks the shapes."""
    q_starts, k_starts, q_used, k_used = lengths
    if q_starts is not None:
        checks.check_packed_shapes(q.shape, k.shape, v.shape)
        return calls.varlen_fields(q, q_starts, k_starts, None, seqused_q=q_used, seqused_k=k_used)
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    return {
        name: arguments.per_sequence(name, used, q, q.shape[0])
        for name, used in (("seqused_q", q_used), ("seqused_k", k_used))
        if used is not None
    }


def _attend_dense_queries(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    scores: Scores,
    deterministic: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """To packed keys, which backends take only with packed queries."""
    lengths = lengths._replace(cu_seqlens_q=_even_offsets("q", q, lengths.cu_seqlens_k))
    if scores.qv is not None:
        scores = scores._replace(qv=arguments.qv(scores.qv, q, v.shape[-1]).flatten(0, 1))
    if out is not None:
        in_place.check(out, q, v.shape[-1], (k, v))
    result, lse = attend(q.flatten(0, 1), k, v, lengths, scores, deterministic, True)
    result, lse = result.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2])
    return result if out is None else out.copy_(result), lse.transpose(0, 1).contiguous()


def _even_offsets(name: str, dense: Tensor, other_offsets: Any) -> Tensor:
    """The offsets of a dense tensor's sequences, beside those of the packed side."""
    other = "cu_seqlens_k" if name == "q" else "cu_seqlens_q"
    if dense.dim() != 4:
        raise ValueError(
            f"without cu_seqlens_{name}, {name} must have shape (batch, length, heads, head size), "
            f"not {tuple(dense.shape)}"
        )
    batch, length = dense.shape[:2]
    arguments.check_tensor(other, other_offsets, dense)
    checks.check_shape(other, other_offsets.shape, (batch + 1,), "(batch + 1,)")
    return torch.arange(batch + 1, dtype=torch.int32, device=dense.device) * length
