"""The backend on a CPU, as calls of the kernel on strips of batches."""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor

from flash_attn._core import features
from flash_attn._problem import Gradients, Problem, batched, lse_dtype, sizes
from flash_attn.backends import tiled
from flash_attn.backends.aten import cpu_kernel
from flash_attn.backends.aten.band import Band
from flash_attn.backends.aten.batches import (
    Batch,
    Index,
    Pages,
    Sequences,
    allocation_budget,
    leaves_gaps,
)
from flash_attn.backends.aten.strips import Strip, strips_of
from flash_attn.backends.tiled.softmax import is_coarse

# From this many queries on, a CPU converts fp16 to fp32 in less time than it loses by not.
_MANY_ROWS = 32
_PLAIN = frozenset({"causal", "window", "top_left", "offsets", "deterministic"})


def attend(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, with_lse: bool
) -> tuple[Tensor, Tensor | None] | None:
    sizes.check(q, k, problem)
    if problem.seqused_k is not None and q.dim() == 4:
        # A cache whose sequences have one length, as a single one has, is a dense call.
        used, *others = {*problem.seqused_k.tolist()} or {0}
        if others or not 0 <= used <= k.shape[1]:
            return None
        if used < k.shape[1]:
            k, v = k[:, :used], v[:, :used]
        problem = problem._replace(seqused_k=None)
    strip = _only_strip(q, k, v, problem)
    if strip is None or _forward_dtype(q, problem) is not q.dtype:
        return None
    out, lse = cpu_kernel.forward(q, k, v, strip, problem.scale)
    return out.contiguous().detach(), lse.mT.contiguous().detach() if with_lse else None


def differentiate(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    problem: Problem,
    delta: Tensor | None,
) -> Gradients | None:
    strip = _only_strip(q, k, v, problem)
    if strip is None or q.dtype is not lse.dtype or is_coarse(lse).any():
        return None
    if delta is not None:
        delta.copy_((dout * out).sum(3).mT)
    found = cpu_kernel.backward(dout, None, q, k, v, out, lse.mT, strip, problem.scale)
    return Gradients(*(gradient.contiguous().detach() for gradient in found))


@torch.no_grad()
def forward(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor | None
) -> None:
    sizes.check(q, k, problem)
    if q.numel() <= allocation_budget() and (whole := attend(q, k, v, problem, lse is not None)):
        out.copy_(whole[0])
        if lse is not None and whole[1] is not None:
            lse.copy_(whole[1])
        return
    dtype = _forward_dtype(q, problem)
    if leaves_gaps(q, k, problem):
        out.zero_()
    statistics = None if lse is None else _by_rows(lse.fill_(-inf))
    if q.numel() == 0:
        return
    q, k, v, out = map(batched, (q, k, v, out))
    sequences = Sequences(q, k, problem, copies_keys=dtype is not k.dtype)
    for batch in sequences.batches():
        found, found_lse = _attend(q, k, v, batch, problem, dtype)
        if problem.sink is not None:
            total = torch.logaddexp(found_lse, problem.sink)
            found *= (found_lse - total).exp_().masked_fill_(total == -inf, 0.0)[..., None]
            found_lse = total
        _store(out, batch.queries, found)
        if statistics is not None:
            statistics[batch.queries] = found_lse
    for rows, _ in sequences.spoiled:
        out[rows] = nan
        if statistics is not None:
            statistics[rows] = nan


@torch.no_grad()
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
    # The kernel has no gradient for what it adds, and no way to refine an LSE.
    if gradients.dbias is not None or is_coarse(lse).any():
        tiled.backward(dout, dlse, q, k, v, out, lse, problem, delta, gradients)
        return
    has_gaps = q.numel() == 0 or leaves_gaps(q, k, problem)
    dq, dk, dv = (batched(x.zero_() if has_gaps else x) for x in gradients[:3])
    delta = _by_rows(delta.zero_())
    if q.numel() == 0:
        return
    dout, q, k, v, out = map(batched, (dout, q, k, v, out))
    dlse = None if dlse is None else _by_rows(dlse.masked_fill(lse == -inf, 0.0))
    lse = _by_rows(lse)
    sequences = Sequences(q, k, problem, copies_keys=True)
    for batch in sequences.batches():
        assert not isinstance(batch.keys, Pages)
        # Always in the LSE's type: in 16 bits the kernel would round its running sums.
        own_dout, own_q, own_out = (x[batch.queries].to(lse.dtype) for x in (dout, q, out))
        own_k, own_v = (x[batch.keys].to(lse.dtype) for x in (k, v))
        own_dlse = None if dlse is None else dlse[batch.queries]
        products = (own_dout * own_out).sum(3)
        delta[batch.queries] = products if own_dlse is None else products - own_dlse
        found = _differentiate(
            own_dout, own_dlse, own_q, own_k, own_v, own_out, lse[batch.queries], batch, problem
        )
        indices = batch.queries, batch.keys, batch.keys
        for gradient, index, values in zip((dq, dk, dv), indices, found, strict=True):
            _store(gradient, index, values)
    for rows, keys in sequences.spoiled:
        dq[rows] = dk[keys] = dv[keys] = nan


def _forward_dtype(q: Tensor, problem: Problem) -> torch.dtype:
    # A sink scales the kernel's `out`, which must not have been rounded yet.
    widens = problem.sink is not None or (q.dtype is torch.float16 and q.shape[-3] >= _MANY_ROWS)
    return lse_dtype(q.dtype) if widens else q.dtype


def _only_strip(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Strip | None:
    """The whole call, if the kernel takes that as it is."""
    if not _PLAIN.issuperset(features.features_of(problem)) or not (q.numel() and k.numel()):
        return None
    if q.shape[3] != v.shape[3] or not k.stride(3) == v.stride(3) == 1:
        return None
    band = Band.of(problem, q.shape[1], k.shape[1])
    if not (band.is_full or (band.is_triangle and band.keys <= band.rows)):
        return None
    return Strip(slice(0, band.rows), slice(0, band.keys), not band.is_full, None, False)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, problem: Problem, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    q = q[batch.queries].to(dtype)
    if batch.band.keys == 0:
        return _keyless(q, v)
    k, v = (batch.fetch_keys(x).to(dtype) for x in (k, v))
    results = None
    for strip in strips_of(batch, problem, dtype):
        own = strip.take(q), k[:, strip.keys], v[:, strip.keys]
        out, lse = map(strip.turn, cpu_kernel.forward(*own, strip, problem.scale))
        if strip.rows == slice(0, batch.band.rows):
            return out, lse
        results = results or _keyless(q, v)
        results[0][:, strip.rows], results[1][:, strip.rows] = out, lse
    return results or _keyless(q, v)


def _keyless(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    rows = q.shape[:3]
    return q.new_zeros(*rows, v.shape[3]), q.new_full(rows, -inf, dtype=lse_dtype(q.dtype))


def _differentiate(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    batch: Batch,
    problem: Problem,
) -> tuple[Tensor, ...]:
    sums: tuple[Tensor, ...] = ()
    for strip in strips_of(batch, problem, q.dtype):
        dq, dk, dv = cpu_kernel.backward(
            strip.take(dout),
            None if dlse is None else strip.take(dlse),
            strip.take(q),
            k[:, strip.keys],
            v[:, strip.keys],
            strip.take(out),
            strip.take(lse),
            strip,
            problem.scale,
        )
        if strip.rows == slice(0, batch.band.rows):
            return strip.turn(dq), dk, dv
        sums = sums or tuple(map(torch.zeros_like, (q, k, v)))
        sums[0][:, strip.rows] = strip.turn(dq)
        sums[1][:, strip.keys].add_(dk)
        sums[2][:, strip.keys].add_(dv)
    return sums or tuple(map(torch.zeros_like, (q, k, v)))


def _store(tensor: Tensor, index: Index, values: Tensor) -> None:
    tensor[index] = values if isinstance(index[0], slice) else values.to(tensor.dtype)


def _by_rows(statistic: Tensor) -> Tensor:
    """An LSE as (sequences, rows, heads), which is indexed like q."""
    return (statistic[None] if statistic.dim() == 2 else statistic).transpose(1, 2)
