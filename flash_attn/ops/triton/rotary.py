"""Rotary embedding at given positions: one kernel on a GPU, and plain PyTorch elsewhere."""

from __future__ import annotations

import operator
from math import nan

import torch
from torch import Tensor

from flash_attn._core import checks
from flash_attn._problem import indices
from flash_attn._problem.rotary import overwrite, rotate
from flash_attn._torch import arguments
from flash_attn.ops.triton import _fused_rotary
from flash_attn.ops.triton._fused_rotary import Rotation, Span

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turns each pair (a, b) of channels into (a cos - b sin, a sin + b cos), in at least fp32.

    Args:
        x: (B, S, H, D), or (T, H, D) with `cu_seqlens`.
        cos: (positions, R / 2). Channels from R on pass through.
        sin: Like `cos`.
        seqlen_offsets: The position of each sequence's first token: an int, or integers (B).
        cu_seqlens: (B + 1) starts. Tokens that no sequence owns pass through.
        max_seqlen: Never read.
        interleaved: Pairs neighbouring channels, instead of t and t + R / 2.
        inplace: Also writes the result into x.
        conjugate: Rotates backwards.
    """
    _check(x, cos, sin, cu_seqlens is not None)
    spans = (Span(x.shape[-2], cos, sin),)
    return _rotate(
        x, _rotation(x, spans, seqlen_offsets, cu_seqlens, interleaved, conjugate), inplace
    )


def _rotate_stacked(
    stacked: Tensor, spans: tuple[Span, ...], offsets: int | Tensor, interleaved: bool
) -> Tensor:
    """Rotates the first heads of (B, S, ..., D) in place, as if its middle were flattened."""
    for span in spans:
        _check(stacked if stacked.dim() == 4 else stacked[:, :, 0], span.cos, span.sin, False)
    first, last = spans[0], spans[-1]
    if first.cos is last.cos and first.sin is last.sin:
        spans = (Span(sum(span.heads for span in spans), first.cos, first.sin),)
    return _rotate(stacked, _rotation(stacked, spans, offsets, None, interleaved, False), True)


def _check(x: Tensor, cos: Tensor, sin: Tensor, varlen: bool) -> None:
    for name, value in (("x", x), ("cos", cos), ("sin", sin)):
        arguments.check_is_tensor(name, value)
        if value.device != x.device:
            raise ValueError(f"{name} is on {value.device}, but must be on x's device, {x.device}")
        arguments.check_float(name, value, x)
    if x.dim() != (3 if varlen else 4):
        raise ValueError(
            "x must have shape (batch, length, heads, head size), or (tokens, heads, head size) "
            f"with cu_seqlens, not {tuple(x.shape)}"
        )
    if cos.dim() != 2 or len(cos) == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos must have shape (positions, pairs), with at least one position and at most "
            f"{x.shape[-1] // 2} pairs for x's head size, not {tuple(cos.shape)}"
        )
    checks.check_shape("sin", sin.shape, cos.shape, "(cos's)")


def _rotation(
    x: Tensor,
    spans: tuple[Span, ...],
    offsets: int | Tensor,
    starts: Tensor | None,
    interleaved: bool,
    conjugate: bool,
) -> Rotation:
    """Checks the positions, as far as the host knows them."""
    interleaved, batch = checks.flag("interleaved", interleaved), x.shape[0]
    if starts is not None:
        starts = arguments.indices("cu_seqlens", starts, x)
        batch = checks.packed_batch(starts.shape, starts.shape)
    if isinstance(offsets, Tensor):
        checks.check_shape("seqlen_offsets", offsets.shape, (batch,), "(batch,)")
        offsets = arguments.indices("seqlen_offsets", offsets, x)
    else:
        offsets = operator.index(offsets)
        for span in spans if starts is None else ():
            if offsets < 0 or offsets + x.shape[1] > len(span.cos):
                raise ValueError(
                    f"{x.shape[1]} tokens from seqlen_offsets = {offsets} lie outside the "
                    f"{len(span.cos)} positions of cos and sin"
                )
    return Rotation(spans, offsets, starts, interleaved, bool(conjugate))


def _rotate(x: Tensor, rotation: Rotation, inplace: bool) -> Tensor:
    has_indices = rotation.starts is not None or isinstance(rotation.offsets, Tensor)
    checked = has_indices and not torch.compiler.is_compiling() and indices.checks_enabled(x)
    if not checked and _fused_rotary.takes(x, rotation, inplace):
        return _fused_rotary.rotate(x, rotation, inplace, _rotate)

    # The tables' gradients need the values that are about to be overwritten.
    trains_tables = any(s.cos.requires_grad or s.sin.requires_grad for s in rotation.spans)
    source = x.clone() if inplace and trains_tables else x
    heads, parts, first = source.flatten(2, 3) if x.dim() == 5 else source, [], 0
    for span in rotation.spans:
        cos, sin = _rows_by_token(x, span.cos, span.sin, rotation, checked)
        own, first = heads[..., first : first + span.heads, :], first + span.heads
        parts.append(rotate(own, cos, -sin if rotation.conjugate else sin, rotation.interleaved))
    rotated = parts[0]
    if len(parts) > 1 or first < heads.shape[-2]:
        rotated = torch.cat((*parts, heads[..., first:, :]), -2).reshape(x.shape)
    return overwrite(x, rotated) if inplace else rotated


def _rows_by_token(
    x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, checked: bool
) -> tuple[Tensor, Tensor]:
    """Each token's row of the tables, or NaN if its position is outside them."""
    offsets, starts = rotation.offsets, rotation.starts
    if starts is not None:
        if checked:
            checks.check_offsets("cu_seqlens", starts.tolist(), len(x))
        first = offsets.long() if isinstance(offsets, Tensor) else offsets
        positions, owned = _varlen_positions(starts.long(), first, len(x))
    elif isinstance(offsets, Tensor):
        positions = offsets.long()[:, None] + torch.arange(x.shape[1], device=x.device)
        owned = torch.ones_like(positions, dtype=torch.bool)
    else:
        return cos[offsets : offsets + x.shape[1]], sin[offsets : offsets + x.shape[1]]
    if checked:
        indices.check_range("position", positions, len(cos) - 1, "the last row of cos", owned)
    rows = positions.clamp(0, len(cos) - 1)
    outside, unowned = (rows != positions)[..., None], ~owned[..., None]
    cos, sin = cos[rows].masked_fill(outside, nan), sin[rows].masked_fill(outside, nan)
    return cos.masked_fill(unowned, 1), sin.masked_fill(unowned, 0)


def _varlen_positions(starts: Tensor, first: int | Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each token's position, and whether a sequence owns it. Invalid starts put all at -1."""
    tokens = torch.arange(count, device=starts.device)
    edge = starts.new_zeros(1)
    shifts = torch.cat((edge, first - starts[:-1], edge))
    positions = tokens + shifts[torch.searchsorted(starts, tokens, right=True)]
    invalid = (torch.cat((edge, starts, edge + count)).diff() < 0).any()
    owned = (tokens >= starts[0]) & (tokens < starts[-1])
    return positions.masked_fill(invalid, -1), owned | invalid
