"""Attention by its definition, in float64, and the rule by which results are judged against it.

It stores whole score matrices and shares no code with a backend but the dropout mask.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from flash_attn._core.cells import CELL, WORD_BITS
from flash_attn._core.dropout import KEY_AXIS, QUERY_AXIS
from flash_attn._problem import FP8, Problem, dropout, lse_dtype, result_dtype


class Results(NamedTuple):
    """What a call produced. A field that is None is not compared."""

    out: Tensor | None = None
    lse: Tensor | None = None
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    dbias: Tensor | None = None
    dsink: Tensor | None = None


class Comparison(NamedTuple):
    name: str
    error: float  # the largest; infinite for a NaN, a misplaced infinity or a wrong shape
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
    *,
    rows: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
    fp8_weights: bool = False,
) -> Results:
    """The results in `dtype`, with gradients if `dout` is given.

    `rows` holds distinct indices into q's token dimension, and limits the work to those queries:
    `out`, `lse` and `dq` then have only these rows, and the other gradients are those of a `dout`
    and `dlse` that are zero elsewhere. `fp8_weights` rounds 256 * exp(score - maximum) to e4m3.
    """
    wide = lse_dtype(dtype)
    tokens = torch.arange(q.shape[-3], device=q.device) if rows is None else rows.to(q.device)
    if problem.qv is not None:
        q = torch.cat([q.to(dtype), problem.qv.to(dtype)], -1)
    leaves = {"dq": q.to(dtype)[..., tokens, :, :], "dk": k.to(dtype), "dv": v.to(dtype)}
    if problem.bias is not None and problem.bias.is_floating_point():
        leaves["dbias"] = problem.bias.to(wide if dtype is torch.float64 else problem.bias.dtype)
    if problem.sink is not None:
        leaves["dsink"] = problem.sink.to(wide)
    leaves = {name: x.detach().requires_grad_(dout is not None) for name, x in leaves.items()}
    problem = problem._replace(bias=leaves.get("dbias", problem.bias), sink=leaves.get("dsink"))

    with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
        out, lse = _attention(
            leaves["dq"], leaves["dk"], leaves["dv"], problem, tokens, q.shape[-3], fp8_weights
        )
        if dout is None:
            return Results(out, lse)
        # The empty sums give every leaf a gradient, even if no query sees a key.
        loss = (out * dout[..., tokens, :, :].to(dtype)).sum()
        loss = loss + sum(x.flatten()[:0].sum() for x in leaves.values())
        if dlse is not None:
            loss = loss + (lse * dlse[..., tokens]).masked_fill(lse == -inf, 0.0).sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()))
    return Results(out.detach(), lse.detach(), **dict(zip(leaves, gradients, strict=True)))


def compare(
    actual: Results,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
    *,
    rows: Tensor | None = None,
) -> list[Comparison]:
    """Judges whole results, on the sampled `rows` if given (see `reference` for dk and dv).

    The largest error may be twice that of plain PyTorch in q's dtype (three times for gradients),
    plus one rounding of the result, plus a floor in proportion to the inputs.

    FP8 inputs count at their true values, so the format's own error is no part of this. If q is
    FP8, plain PyTorch runs in bfloat16 and rounds its weights to e4m3, and the root of the mean
    squared error is bounded in the same way as the largest.
    """
    exact = reference(q, k, v, problem, dout, dlse, rows=rows)
    plain, dtype = exact, result_dtype(q.dtype)
    if q.dtype is not torch.float64:
        plain = reference(
            q, k, v, problem, dout, dlse, rows=rows, dtype=dtype, fp8_weights=q.dtype is FP8
        )
    descales = problem.q_descale, problem.k_descale, problem.v_descale
    sizes = (
        _magnitude(x) * (1.0 if descale is None else _magnitude(descale))
        for x, descale in zip((q, k, v), descales, strict=True)
    )
    floor = (1e-12 if q.dtype is torch.float64 else 1e-5) * max(sizes)
    comparisons = []
    for name, found, expected, baseline in zip(Results._fields, actual, exact, plain, strict=True):
        if found is None:
            continue
        if expected is None or baseline is None:
            raise ValueError(f"{name} cannot be judged without dout and the input it belongs to")
        found = found.detach().to(expected.device)
        if rows is not None and name in ("out", "lse", "dq"):
            found = found.index_select(-1 if name == "lse" else -3, rows.to(found.device))
        factor = 2 if name in ("out", "lse") else 3
        # A bias may be coarser than q, and its gradient is rounded to its own dtype.
        dtypes = {"lse": [found.dtype], "dbias": [found.dtype, dtype]}.get(name, [dtype])
        rounding = max(torch.finfo(each).eps for each in dtypes) / 2
        # Where plain PyTorch overflows, it earns the result no allowance.
        plain_error = _magnitude(baseline - expected)
        allowed = factor * plain_error + rounding * _magnitude(expected) + floor
        comparisons.append(Comparison(name, _largest_error(found, expected), allowed))
        if q.dtype is FP8 and name == "out" and comparisons[-1].ok:
            allowed = factor * _rms(baseline - expected) + rounding * _rms(expected) + floor
            comparisons.append(Comparison("out's RMS", _rms(found - expected), allowed))
    return comparisons


def verify(
    actual: Results,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
    *,
    rows: Tensor | None = None,
) -> None:
    """Raises an AssertionError that lists what `compare` finds wrong."""
    comparisons = compare(actual, q, k, v, problem, dout, dlse, rows=rows)
    wrong = [f"{c.name} is off by {c.error:.3g} > {c.allowed:.3g}" for c in comparisons if not c.ok]
    if wrong or not comparisons:
        raise AssertionError("; ".join(wrong) or "there are no results to compare")


def _magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    tensor = tensor.detach().bfloat16() if tensor.dtype is FP8 else tensor.detach()
    return float(tensor.nan_to_num(0.0, 0.0, 0.0).abs().max()) if tensor.numel() else 0.0


def _rms(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()) if tensor.numel() else 0.0


def _largest_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return inf
    errors = torch.where(found == expected, 0.0, (found - expected).abs())
    return float(errors.nan_to_num(inf, inf).max()) if errors.numel() else 0.0


class _Group(NamedTuple):
    """Sequences of one shape."""

    batch: slice
    q_start: int
    q_length: int
    k: Tensor
    v: Tensor


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    tokens: Tensor,
    token_count: int,
    fp8_weights: bool,
) -> tuple[Tensor, Tensor]:
    """`q` holds the queries numbered `tokens`, out of `token_count`."""
    packed = q.dim() == 3
    q = q[None] if packed else q
    out = q.new_zeros(*q.shape[:3], v.shape[-1])
    lse = q.new_full((q.shape[0], q.shape[2], q.shape[1]), -inf, dtype=lse_dtype(q.dtype))
    for group in _groups(k, v, problem, q.shape[0], token_count):
        positions = tokens - group.q_start
        owned = ((positions >= 0) & (positions < group.q_length)).nonzero()[:, 0]
        batch = slice(None) if packed else group.batch
        for rows in [owned] if problem.indices is None else owned[:, None]:
            if problem.indices is not None:
                group = _chosen(group, k, v, problem.indices, tokens[rows[0]])
            results = _attend(q[batch, rows], positions[rows], group, problem, fp8_weights)
            out[batch, rows], lse[batch, :, rows] = results
    return (out[0], lse[0]) if packed else (out, lse)


def _chosen(group: _Group, k: Tensor, v: Tensor, indices: Tensor, token: Tensor) -> _Group:
    """The group with one token's own keys."""
    slots = (indices if indices.dim() == 2 else indices[group.batch.start])[token].long()
    slots = slots[slots != -1]
    keys, values = (x[None, slots // x.shape[1], slots % x.shape[1]] for x in (k, v))
    return group._replace(k=keys, v=values)


def _groups(k: Tensor, v: Tensor, problem: Problem, batch: int, rows: int) -> Iterator[_Group]:
    def listed(indices: Tensor | None) -> list[int]:
        return [] if indices is None else indices.tolist()

    q_starts, k_starts = listed(problem.cu_seqlens_q), listed(problem.cu_seqlens_k)
    q_used, k_used = listed(problem.seqused_q), listed(problem.seqused_k)
    homes, leftpad = listed(problem.cache_batch_idx), listed(problem.leftpad_k)
    table = problem.block_table
    if not (q_starts or q_used or k_used or homes or leftpad) and table is problem.indices is None:
        yield _Group(slice(0, batch), 0, rows, k[:batch], v[:batch])
        return

    def owned(tensor: Tensor, b: int) -> Tensor:
        if problem.indices is not None:
            return tensor[:0]
        if k_starts:
            slots = tensor[k_starts[b] : k_starts[b + 1]]
        elif table is not None:  # entries past the used length may be anything
            slots = tensor[table[b].long().clamp(0, len(tensor) - 1)].flatten(0, 1)
        else:
            slots = tensor[homes[b] if homes else b]
        return slots[None, leftpad[b] if leftpad else 0 : k_used[b] if k_used else None]

    for b in range(len(q_starts) - 1 if q_starts else batch):
        start, end = q_starts[b : b + 2] if q_starts else (0, rows)
        length = q_used[b] if q_used else end - start
        yield _Group(slice(b, b + 1), start, length, owned(k, b), owned(v, b))


def _attend(
    q: Tensor, i: Tensor, group: _Group, problem: Problem, fp8_weights: bool
) -> tuple[Tensor, Tensor]:
    """Attention of the queries at positions `i`."""
    heads, k_length, wide = q.shape[2], group.k.shape[1], lse_dtype(q.dtype)
    q = _true_values(q, problem.q_descale, group)
    k = _true_values(group.k, problem.k_descale, group)
    v = _true_values(group.v, problem.v_descale, group)
    if problem.qv is not None:  # q has it as further channels
        k = torch.cat([k, v], -1)
    k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
    j = torch.arange(k_length, device=q.device)
    distance = j - i[:, None] - (k_length - group.q_length if problem.bottom_right else 0)

    scores = torch.einsum("bihd,bjhd->bhij", q, k) * problem.scale
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    scores = scores.to(wide)
    if (slopes := problem.alibi_slopes) is not None:
        slopes = (slopes[group.batch] if slopes.dim() == 2 else slopes).to(wide)[..., None, None]
        scores = scores - slopes * (distance + problem.col_offset - problem.row_offset).abs()

    visible = torch.ones_like(distance, dtype=torch.bool)
    if problem.lower is not None:
        visible = visible & (distance >= problem.lower)
    if problem.upper is not None:
        visible = visible & (distance <= problem.upper)
    if chunk := problem.attention_chunk:
        visible = visible & (j // chunk == (j - distance) // chunk)
    if problem.mask_cells is not None:
        visible = visible & _mask_keeps(problem, group.batch, i[:, None], j)
    if problem.segment_ids_q is not None and problem.segment_ids_k is not None:
        q_ids, k_ids = problem.segment_ids_q[group.batch, i], problem.segment_ids_k[group.batch, j]
        visible = visible & (q_ids[:, None, :, None] == k_ids[:, None, None, :])
    if (tree := problem.tree_mask) is not None:
        tree = (tree[group.batch] if len(tree) > 1 else tree)[:, None, i]
        prefix = tree.new_ones(*tree.shape[:3], k_length)
        visible = visible & torch.cat([prefix, tree], dim=-1)[..., tree.shape[3] :]
    if (bias := problem.bias) is not None:
        bias = bias[group.batch] if bias.shape[0] > 1 else bias
        bias = (bias[:, :, i] if bias.shape[2] > 1 else bias)[..., :k_length]
        if bias.dtype is torch.bool:
            visible = visible & bias
        else:
            scores = scores + bias.to(wide)
    scores = scores.masked_fill(~visible, -inf)

    sink = scores.new_full((heads,), -inf) if problem.sink is None else problem.sink
    logits = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    keyless = (logits == -inf).all(-1, keepdim=True)
    logits = logits.masked_fill(keyless, 0.0)
    lse = logits.logsumexp(-1).masked_fill(keyless[..., 0], -inf)
    weights = logits.softmax(-1)
    if fp8_weights:
        unit = weights.amax(-1, keepdim=True) / 256
        weights = (weights / unit).to(FP8).to(wide) * unit
    weights = weights.masked_fill(keyless, 0.0)[..., :-1].to(q.dtype)
    if problem.rng_state is not None:
        dropped = dropout_mask(problem, group.batch, heads, i, j)
        weights = weights.masked_fill(dropped, 0.0) / (1 - problem.dropout_p)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def _true_values(x: Tensor, descale: Tensor | None, group: _Group) -> Tensor:
    if descale is None:
        return x
    by_key_head = x.unflatten(2, (descale.shape[1], -1))
    return (by_key_head * descale[group.batch, None, :, None, None]).flatten(2, 3).to(x.dtype)


def _mask_keeps(problem: Problem, batch: slice, i: Tensor, j: Tensor) -> Tensor:
    cells, bitmaps, intervals = problem.mask_cells, problem.mask_bitmaps, problem.mask_intervals
    assert cells is not None
    own = batch if len(cells) > 1 else slice(None)
    if intervals is not None:
        starts, ends = intervals[own, :, None, j].unbind(-1)
        return ((starts <= i[..., None]) & (i[..., None] < ends)).any(-1)
    assert bitmaps is not None
    words = bitmaps[cells[own, :, i // CELL, j // CELL], 0, i % CELL, j % CELL // WORD_BITS]
    return (words >> j % WORD_BITS & 1).bool()


def dropout_mask(problem: Problem, batch: slice, heads: int, i: Tensor, j: Tensor) -> Tensor:
    """True where the weight of query i and key j is dropped, as (batch, heads, i, j)."""
    state = problem.rng_state
    assert state is not None
    b = torch.arange(batch.start, batch.stop, device=i.device)[:, None, None] + problem.batch_offset
    h = torch.arange(heads, device=i.device)[:, None] + problem.head_offset
    row_keys = dropout.axis_keys(QUERY_AXIS, state, b, h, i + problem.row_offset)
    column_keys = dropout.axis_keys(KEY_AXIS, state, b, h, j + problem.col_offset)
    return dropout.dropped(row_keys, column_keys, problem.dropout_p)
