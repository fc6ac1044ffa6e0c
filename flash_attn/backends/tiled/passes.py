"""The tiled forward and backward. Internal.

The backward recomputes each tile's weights from the LSE, as in FlashAttention (Dao et al., 2022).

A ragged tile mixes sequences, and a zero weight times another sequence's NaN would be NaN. So the
operands of a sum over tokens are cleaned, and a NaN travels only through the scores, which are
masked by selection.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from math import inf, nan

import torch
from torch import Tensor

from flash_attn._problem import Gradients, Problem, batched, descales, lse_dtype, sizes
from flash_attn.backends.tiled import alone, chosen
from flash_attn.backends.tiled import layout as geometry
from flash_attn.backends.tiled.sequences import call_of, parts, without_spare_slots
from flash_attn.backends.tiled.softmax import Softmax, exp_, is_coarse
from flash_attn.backends.tiled.tiles import Tiling, part


def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
) -> None:
    sizes.check(q, k, problem)
    if lse is None:
        lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=lse_dtype(q.dtype))
    if _is_empty(q, problem):
        out.zero_()
        lse.fill_(-inf)
        return
    with _plain_arithmetic(q):
        lse = lse if q.dim() == 4 else lse[None]
        q, k, v, out = map(batched, (q, k, v, out))
        q = _folded_queries(q, problem)
        result = out if problem.v_descale is None else torch.empty_like(out, dtype=lse.dtype)
        if problem.indices is not None:
            chosen.forward(_forward, q, k, v, problem, result, lse)
        elif problem.num_splits:
            alone.forward(_forward, q, k, v, problem, result, lse)
        else:
            for own in parts(q, k, problem):
                _forward(*call_of(own, q, k, v, problem), result[own], lse[own])
        if result is not out:
            out.copy_(result.mul_(descales.of_tokens(problem.v_descale, out, problem)))


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    delta: Tensor,
    gradients: Gradients,
) -> None:
    with _plain_arithmetic(q):
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        if _is_empty(q, problem):
            delta.zero_()
            return
        if q.dim() == 3:
            lse, delta, dlse = lse[None], delta[None], None if dlse is None else dlse[None]
        dout, q, k, v, out, dq, dk, dv = map(batched, (dout, q, k, v, out, *gradients[:3]))
        dbias = gradients.dbias
        for own in parts(q, k, problem):
            delta[own] = torch.linalg.vecdot(dout[own].to(lse.dtype), out[own].to(lse.dtype)).mT
            if dlse is not None:
                delta[own] -= dlse[own]
            delta[own].masked_fill_(lse[own] == -inf, 0.0)
            own_dbias = dbias if dbias is None or len(dbias) == 1 else dbias[own]
            buffers = Gradients(dq[own], dk[own], dv[own], own_dbias)
            statistics = lse[own, ..., None], delta[own, ..., None]
            _backward(dout[own], *call_of(own, q, k, v, problem), buffers, *statistics)


def signed_weights(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    """All of a dense call's exp(score - row maximum), negated where dropped."""
    batch, rows, heads, _ = q.shape
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(batch, heads, rows, k.shape[1])
    with _plain_arithmetic(q):
        tiling = Tiling(q, k, problem)
        tile = tiling.tile(slice(0, rows), slice(0, k.shape[1]))
        scaled_q = tiling.queries(q, tile.rows) * problem.scale
        scores, _ = tiling.scores(tile, scaled_q, tiling.keys(k, tile.columns))
        row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        weights, dropped = scores.sub_(row_max).exp_(), tiling.dropped(tile)
        return weights if dropped is None else torch.where(dropped, -weights, weights)


def _folded_queries(q: Tensor, problem: Problem) -> Tensor:
    """q with `qv` as further channels, and with every descale that a score has."""
    if problem.qv is problem.q_descale is problem.k_descale is None:
        return q
    own = descales.of_tokens(problem.q_descale, q, problem)
    wide = lse_dtype(q.dtype)
    panels = [q.to(wide) * own * descales.of_tokens(problem.k_descale, q, problem)]
    if problem.qv is not None:
        qv = batched(problem.qv).to(wide)
        panels.append(qv * own * descales.of_tokens(problem.v_descale, q, problem))
    return torch.cat(panels, -1)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    tile_shape: tuple[int, int] | None = None,
) -> None:
    q, k, v, problem = without_spare_slots(q, k, v, problem)
    tiling = Tiling(q, k, problem, tile_shape)
    layout = tiling.layout
    for rows in tiling.row_blocks():
        scaled_q = tiling.queries(q, rows) * problem.scale
        softmax = Softmax(scaled_q, problem.sink)
        total = scaled_q.new_zeros(*scaled_q.shape[:3], v.shape[3])

        for tile in tiling.tiles(rows):
            k_tile, v_tile = tiling.keys(k, tile.columns), tiling.keys(v, tile.columns)
            if q.shape[3] > k.shape[3]:
                k_tile = torch.cat([k_tile, v_tile], -1)
            if layout.ragged:
                k_tile, v_tile = k_tile + (v_tile * 0).sum(-1, keepdim=True), _cleaned(v_tile)
            weights, correction = softmax.add(tiling.scores(tile, scaled_q, k_tile)[0])
            if (dropped := tiling.dropped(tile)) is not None:
                weights.masked_fill_(dropped, 0.0)
            total = tiling.product(weights, v_tile).addcmul_(total, correction)

        total /= softmax.row_sum.masked_fill(softmax.row_sum == 0, 1.0) * (1 - problem.dropout_p)
        out[:, rows] = total.transpose(1, 2)
        lse[:, :, rows] = softmax.lse()[..., 0]

    if layout.ragged:
        out.masked_fill_(layout.rows.invalid[..., None, None], nan)
        lse.masked_fill_(layout.unused_rows[:, None], -inf)
        lse.masked_fill_(layout.rows.invalid[:, None], nan)


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    gradients: Gradients,
    lse: Tensor,
    delta: Tensor,
) -> None:
    tiling = Tiling(q, k, problem)
    layout = tiling.layout
    dk, dv = (lse.new_zeros(x.transpose(1, 2).shape) for x in (k, v))
    lse = lse.masked_fill(lse == -inf, inf)
    clean = _cleaned if layout.ragged else lambda tensor: tensor
    if layout.ragged:
        lse = lse + delta * 0

    for rows in tiling.row_blocks():
        scaled_q = tiling.queries(q, rows) * problem.scale
        q_stack = tiling.grouped(clean(scaled_q))
        dout_tile = clean(tiling.queries(dout, rows)) / (1 - problem.dropout_p)
        dq = torch.zeros_like(scaled_q)
        lse_terms = _lse_terms(tiling, rows, scaled_q, k, lse[:, :, rows])

        for tile in tiling.tiles(rows):
            k_tile, v_tile = tiling.keys(k, tile.columns), clean(tiling.keys(v, tile.columns))
            scores, tanh = tiling.scores(tile, scaled_q, k_tile)
            weights = exp_(functools.reduce(Tensor.sub_, lse_terms, scores))
            dweights = tiling.product(dout_tile, v_tile.mT)
            if (dropped := tiling.dropped(tile)) is not None:
                dweights.masked_fill_(dropped, 0.0)
            dscores = dweights.sub_(delta[:, :, rows]).mul_(weights)
            if dropped is not None:
                weights.masked_fill_(dropped, 0.0)
            if layout.ragged and tile.hidden is not None:
                weights.masked_fill_(tile.hidden, 0.0)
                dscores.masked_fill_(tile.hidden, 0.0)
            if gradients.dbias is not None:
                dbias = part(gradients.dbias, rows, tile.columns)
                dbias += dscores.sum_to_size(dbias.shape)
            if tanh is not None:
                dscores.mul_(clean(tanh).square_().neg_().add_(1))
            dq += tiling.product(dscores, clean(k_tile))
            dk[:, :, tile.columns].add_(tiling.grouped(dscores).mT @ q_stack)
            dv[:, :, tile.columns].add_(tiling.grouped(weights).mT @ tiling.grouped(dout_tile))

        gradients.dq[:, rows] = dq.mul_(problem.scale).transpose(1, 2)

    gradients.dk.copy_(dk.transpose(1, 2))
    gradients.dv.copy_(dv.transpose(1, 2))
    if layout.ragged:
        axes = (layout.rows, layout.columns, layout.columns)
        for gradient, axis in zip(gradients[:3], axes, strict=True):
            gradient.masked_fill_(axis.invalid[..., None, None], nan)


def _lse_terms(
    tiling: Tiling, rows: slice, scaled_q: Tensor, k: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """What to subtract from these rows' scores, in turn. A coarse LSE takes a pass of its own."""
    if geometry.is_readable(lse) and not is_coarse(lse).any():
        return (lse,)
    return tiling.softmax(rows, scaled_q, k, tiling.problem.sink).refine(lse)


def _is_empty(q: Tensor, problem: Problem) -> bool:
    starts = problem.cu_seqlens_q
    return q.numel() == 0 or (starts is not None and starts.shape[0] == 1)


def _cleaned(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


@contextlib.contextmanager
def _plain_arithmetic(q: Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(q.device.type):
            stack.enter_context(torch.autocast(q.device.type, enabled=False))
        yield
