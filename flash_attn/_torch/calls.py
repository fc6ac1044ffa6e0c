"""What the PyTorch fronts share: turning FlashAttention-2's arguments into a problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import FP8, Problem, plain
from flash_attn._problem.mask import Mask
from flash_attn._torch import arguments
from flash_attn._torch.autograd import attention
from flash_attn._torch.probabilities import signed_probabilities
from flash_attn._torch.rng import draw_rng_state
from flash_attn.backends import selection


def dense_fields(
    q: Tensor,
    k: Tensor,
    alibi_slopes: Tensor | None,
    bias: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    sink: Tensor | None = None,
    mask: Mask | None = None,
) -> dict[str, Any]:
    """The tensor fields of a dense problem whose q and k are checked."""
    fields: dict[str, Any] = {}
    if alibi_slopes is not None:
        fields["alibi_slopes"] = arguments.alibi_slopes(alibi_slopes, q, q.shape[0], stacklevel=4)
    if bias is not None:
        fields["bias"] = arguments.bias(bias, q, k)
    if segment_ids is not None:
        fields["segment_ids_q"], fields["segment_ids_k"] = arguments.segment_ids(segment_ids, q, k)
    if sink is not None:
        fields["sink"] = arguments.sink(sink, q)
    if mask is not None:
        fields.update(arguments.mask(mask, q, k))
    return fields


def varlen_fields(
    q: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    alibi_slopes: Tensor | None,
    block_table: Tensor | None = None,
    sink: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> dict[str, Any]:
    """The tensor fields of a problem whose sequences lie end to end."""
    q_starts = k_starts = arguments.indices("cu_seqlens_q", cu_seqlens_q, q)
    if cu_seqlens_k is None:
        if block_table is None or seqused_k is None:
            raise TypeError("cu_seqlens_k may be None only with both block_table and seqused_k")
    elif cu_seqlens_k is not cu_seqlens_q:
        k_starts = arguments.indices("cu_seqlens_k", cu_seqlens_k, q)
        arguments.match_sizes(q_starts, k_starts, 1)
    shape = q_starts.shape
    batch = checks.packed_batch(shape, shape if k_starts is q_starts else k_starts.shape)
    fields: dict[str, Any] = {"cu_seqlens_q": q_starts}
    if block_table is None:
        fields["cu_seqlens_k"] = k_starts
    else:
        fields["block_table"] = arguments.indices("block_table", block_table, q)
        checks.check_block_table_shape(block_table.shape, batch)
        if seqused_k is None and cu_seqlens_k is not None:
            fields["seqused_k"] = arguments.indices("cu_seqlens_k", cu_seqlens_k.long().diff(), q)
    if seqused_q is not None:
        fields["seqused_q"] = arguments.per_sequence("seqused_q", seqused_q, q, batch)
    if seqused_k is not None:
        fields["seqused_k"] = arguments.per_sequence("seqused_k", seqused_k, q, batch)
    if alibi_slopes is not None:
        fields["alibi_slopes"] = arguments.alibi_slopes(alibi_slopes, q, batch, stacklevel=4)
    if sink is not None:
        fields["sink"] = arguments.sink(sink, q)
    return fields


def inference_fields(
    q: Tensor, k: Tensor, v: Tensor, batch: int, qv: Tensor | None, *descales: Tensor | None
) -> dict[str, Tensor]:
    fields = arguments.descales(descales, q, k, batch)
    if qv is not None:
        fields["qv"] = arguments.qv(qv, q, v.shape[-1])
    return fields


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fields: dict[str, Any],
    dropout_p: float,
    scale: float,
    causal: bool,
    window_size: Sequence[int] | Tensor,
    attention_chunk: int,
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
    return_lse: bool,
    backend: str | None,
    run: Callable[..., tuple[Tensor, Tensor]] = attention,
) -> Any:
    """Checks the options that every function has, adds them to `fields` and runs the problem."""
    lower, upper = checks.diagonal_bounds(causal, window_size)
    with_lse = False
    if return_lse is not False or return_attn_probs is not False:
        with_lse = _asks_for_lse(return_lse, return_attn_probs)
    if backend is not None:
        selection.check_name(backend)
    if type(softcap) is not float or softcap != 0.0:
        fields["softcap"] = checks.softcap(softcap)
    if type(attention_chunk) is not int or attention_chunk:
        fields["attention_chunk"] = checks.attention_chunk(attention_chunk)
    if deterministic is not False:
        fields["deterministic"] = checks.flag("deterministic", deterministic)
    is_default = type(dropout_p) is float and dropout_p == 0.0
    if not is_default and (rate := checks.dropout_rate(dropout_p)) > 0.0:
        if return_attn_probs and "block_table" in fields:
            raise ValueError("return_attn_probs with dropout is not available with block_table")
        if return_attn_probs and ("qv" in fields or k.dtype is FP8):
            raise ValueError("return_attn_probs with dropout is not available with qv or FP8")
        fields["dropout_p"], fields["rng_state"] = rate, draw_rng_state(q.device)
    if not fields:
        problem = plain(scale, lower, upper)
    elif len(fields) == 2 and "cu_seqlens_k" in fields:
        problem = plain(scale, lower, upper, fields["cu_seqlens_q"], fields["cu_seqlens_k"])
    else:
        problem = Problem(scale, lower, upper, **fields)
    out, lse = run(q, k, v, problem, backend, with_lse, fields.values())
    if return_attn_probs:
        return out, lse, signed_probabilities(q, k, problem)
    return (out, lse) if return_lse else out


def _asks_for_lse(return_lse: Any, return_attn_probs: Any) -> bool:
    with_lse = checks.flag("return_lse", return_lse)
    with_probabilities = checks.flag("return_attn_probs", return_attn_probs)
    if with_lse and with_probabilities:
        raise ValueError("return_lse and return_attn_probs exclude each other; both give the LSE")
    return with_lse or with_probabilities
