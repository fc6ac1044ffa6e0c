"""FlashAttention-2's private forward and backward, from which libraries build their own autograd.

Callers read these signatures with `inspect`, so they are plain functions without keyword-only
parameters. They ignore autocast, since a backward runs outside its forward's context.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import Gradients, Problem, indices, lse_dtype
from flash_attn._torch import arguments, autograd, dispatch
from flash_attn._torch.calls import attend, dense_fields, varlen_fields

ForwardResults = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> ForwardResults:
    """(out, lse, S_dmask, rng_state) for the tensors of `flash_attn_func`."""
    arguments.qkv(q, k, v, autocast=False)
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    fields = dense_fields(q, k, alibi_slopes)
    window = (window_size_left, window_size_right)
    return _forward(
        q, k, v, fields, dropout_p, softmax_scale, causal, window, softcap, return_softmax
    )


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> ForwardResults:
    """(out, lse, S_dmask, rng_state) for the tensors of `flash_attn_varlen_func`.

    Sequence b uses its keys from `leftpad_k[b]` up to `seqused_k[b]`. What `zero_tensors` asks
    for always holds: rows that no sequence owns are zero.
    """
    arguments.qkv(q, k, v, autocast=False)
    checks.check_packed_shapes(q.shape, k.shape, v.shape, block_table is not None)
    fields = varlen_fields(
        q, cu_seqlens_q, cu_seqlens_k, alibi_slopes, block_table, seqused_k=seqused_k
    )
    if leftpad_k is not None:
        batch = len(cu_seqlens_q) - 1
        fields["leftpad_k"] = arguments.per_sequence("leftpad_k", leftpad_k, q, batch)
        if block_table is None:
            _start_after_padding(q, k, fields)
    fields["num_splits"] = checks.num_splits(num_splits)
    window = (window_size_left, window_size_right)
    return _forward(
        q, k, v, fields, dropout_p, softmax_scale, causal, window, softcap, return_softmax
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrites dq, dk and dv, and returns sum(dout * out, -1) laid out as the LSE.

    `out` and `softmax_lse` may be merged over more keys than `k` holds.
    """
    arguments.qkv(q, k, v, autocast=False)
    checks.check_dense_shapes(q.shape, k.shape, v.shape)
    fields = dense_fields(q, k, alibi_slopes)
    window = (window_size_left, window_size_right)
    problem = _backward_problem(
        q, fields, dropout_p, softmax_scale, causal, window, softcap, deterministic, rng_state
    )
    return _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), problem)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for sequences that lie end to end."""
    arguments.qkv(q, k, v, autocast=False)
    checks.check_packed_shapes(q.shape, k.shape, v.shape)
    fields = varlen_fields(q, cu_seqlens_q, cu_seqlens_k, alibi_slopes)
    window = (window_size_left, window_size_right)
    problem = _backward_problem(
        q, fields, dropout_p, softmax_scale, causal, window, softcap, deterministic, rng_state
    )
    return _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), problem)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys that share a maximum in `S_dmask`. Ours is scaled by the whole row's."""
    return checks.MAX_ROWS


def _start_after_padding(q: Tensor, k: Tensor, fields: dict[str, Any]) -> None:
    """Folds `leftpad_k` into the starts and lengths, as backends take it for caches only."""
    if not torch.compiler.is_compiling() and indices.checks_enabled(q):
        indices.check(q, k, Problem(1.0, **fields))
    padding, starts = fields.pop("leftpad_k"), fields["cu_seqlens_k"]
    room = starts.diff()
    ends = fields.get("seqused_k", room)
    valid = (padding >= 0) & (padding <= ends) & (ends <= room)
    fields["cu_seqlens_k"] = torch.cat((starts[:-1] + padding * valid, starts[-1:]))
    fields["seqused_k"] = torch.where(valid, ends - padding, -1)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fields: dict[str, Any],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    return_softmax: bool,
) -> ForwardResults:
    scale = checks.softmax_scale(softmax_scale, q.shape[-1])
    out, lse, *signed = attend(
        q, k, v, fields, dropout_p, scale, causal, window, 0, softcap, deterministic=False,
        return_attn_probs=return_softmax, return_lse=not return_softmax, backend=None,
    )  # fmt: skip
    rng_state = fields["rng_state"] if "rng_state" in fields else q.new_zeros(2, dtype=torch.int64)
    return out, lse, signed[0] if signed else q.new_empty(0), rng_state


def _backward_problem(
    q: Tensor,
    fields: dict[str, Any],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    deterministic: bool,
    rng_state: Tensor | None,
) -> Problem:
    if rate := checks.dropout_rate(dropout_p):
        if rng_state is None:
            raise ValueError(
                f"dropout_p is {rate} but rng_state is None; the gradients need the forward's "
                "mask, so pass the rng_state that it returned"
            )
        _check_like("rng_state", rng_state, q, (2,), torch.int64, "(seed and offset)")
        fields["dropout_p"], fields["rng_state"] = rate, rng_state.contiguous()
    return Problem(
        checks.softmax_scale(softmax_scale, q.shape[-1]),
        *checks.diagonal_bounds(causal, window),
        softcap=checks.softcap(softcap),
        deterministic=checks.flag("deterministic", deterministic),
        **fields,
    )


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    given: tuple[Tensor | None, ...],
    problem: Problem,
) -> Tensor:
    *batch, rows, heads, _ = q.shape
    out_shape, wide = (*batch, rows, heads, v.shape[-1]), lse_dtype(q.dtype)
    _check_like("dout", dout, q, out_shape, q.dtype, "(the forward's out)")
    _check_like("out", out, q, out_shape, q.dtype, "(the forward's out)")
    _check_like("softmax_lse", lse, q, (*batch, heads, rows), wide, "(the forward's LSE)")
    dq, dk, dv = map(gradient_buffer, "qkv", given, (q, k, v))
    if dq is dk or dq is dv or dk is dv:
        raise ValueError("dq, dk and dv must be three different buffers")
    buffers = Gradients(dq, dk, dv)
    in_place = not _may_share_storage((dq, dk, dv), (dout, q, k, v, out))
    with torch.no_grad():
        gradients, delta = autograd.backward(
            dout, None, (q, k, v, out, lse), problem, None, buffers=buffers if in_place else None
        )
        for buffer, gradient in zip((dq, dk, dv), gradients[:3], strict=True):
            if gradient is not buffer:
                buffer.copy_(gradient)
    return delta


def _may_share_storage(buffers: tuple[Tensor, ...], inputs: tuple[Tensor, ...]) -> bool:
    """If so, a backend might overwrite an input that a later pass still reads."""
    if dispatch.choose(buffers + inputs) != dispatch.DIRECT:  # they may have no addresses
        return True
    read = {x.untyped_storage().data_ptr() for x in inputs}
    return any(x.untyped_storage().data_ptr() in read for x in buffers)


def gradient_buffer(name: str, given: Tensor | None, source: Tensor) -> Tensor:
    if given is None:
        return source.new_empty(source.shape)
    check_buffer(f"d{name}", given, source, source.shape)
    return given


def check_buffer(name: str, buffer: Tensor, like: Tensor, shape: checks.Shape) -> None:
    _check_like(name, buffer, like, shape, like.dtype, "(the result's)")
    if arguments.is_expanded(buffer):
        raise ValueError(f"{name} is expanded, but each of its elements needs memory of its own")


def laid_out_like(q: Tensor, out: Tensor) -> Tensor:
    """Others' operators promise the strides of `empty_like(q)`, and compiled code relies on it."""
    if q.shape != out.shape:
        return out
    strides = torch.empty_like(q, device="meta").stride()
    return out if strides == out.stride() else torch.empty_like(q).copy_(out)


def _check_like(
    name: str, value: Tensor, q: Tensor, shape: checks.Shape, dtype: torch.dtype, meaning: str
) -> None:
    arguments.check_tensor(name, value, q)
    checks.check_shape(name, value.shape, shape, meaning)
    if value.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}, not {value.dtype}")
