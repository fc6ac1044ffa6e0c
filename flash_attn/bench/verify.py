"""Compares a sample of a result with the float64 oracle before it is timed. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flash_attn._problem import FP8, Problem, result_dtype
from flash_attn._verify import oracle
from flash_attn.bench.cell import Cell
from flash_attn.bench.workload import Workload

SAMPLED_ROWS = 128
SCORES_AT_ONCE = 1 << 25
# Rounding the weights to e4m3 moves a result by 2.6% of its size, and so does rounding the queries.
FP8_ROUNDING = 0.04


@dataclass(frozen=True)
class Sample:
    """What the oracle gives for some rows of one sequence, in the heads of one key head."""

    sequence: int
    kv_head: int
    rows: Tensor
    expected: dict[str, Tensor]


def take_samples(work: Workload, rng_state: Tensor | None) -> list[Sample]:
    """Without `rng_state`, the samples are those of a call that drops nothing."""
    cell = work.cell
    sizes = cell.sequences()
    longest, last = (sizes.index(max(sizes)), 0), (len(sizes) - 1, cell.kv_heads - 1)
    # dk and dv depend on every row, so a backward is sampled whole, and only once.
    places = [last] if cell.backward else [longest, last]
    if cell.decodes:
        # The most keys take the most splits, and among the fewest a misplaced mask shows best.
        keys = [length for _, length in sizes]
        places += [(keys.index(max(keys)), 0), (keys.index(min(keys)), 0)]
    return [_sample(work, *place, rng_state) for place in dict.fromkeys(places)]


def verify(
    work: Workload,
    samples: list[Sample],
    results: Sequence[Tensor],
    own_mask: bool = False,
    rounds_queries: bool = False,
) -> None:
    """`results` is `out`, or the leaves' gradients. `own_mask`: the dropout mask is unknown."""
    cell = work.cell
    # A right result is off by about a quarter of eps, and dropout by sqrt(p / (1 - p)).
    allowed = max(2 * torch.finfo(result_dtype(work.q.dtype)).eps, 1e-4)
    allowed += FP8_ROUNDING * (2 if rounds_queries else work.q.dtype is FP8)
    if own_mask:
        allowed += 1.5 * (cell.dropout_p / (1 - cell.dropout_p)) ** 0.5
    for name, result in zip(samples[0].expected, results, strict=True):
        if not result.isfinite().all():
            raise AssertionError(f"{name} holds NaN or infinity")
        for sample in samples:
            if name == "dbias":
                found = result[:, _heads(cell, sample.kv_head)]
            else:
                found = _part(work, result.detach(), sample.sequence, sample.kv_head)
            expected = sample.expected[name]
            found = found.to(expected.device)[:, sample.rows if name == "out" else slice(None)]
            error = _relative_error(found, expected, typical=own_mask)
            if error > allowed:
                raise AssertionError(
                    f"{name} is off by {error:.2g} of its size, where {allowed:.2g} is allowed "
                    f"(sequence {sample.sequence}, key head {sample.kv_head})"
                )


def _sample(work: Workload, sequence: int, kv_head: int, rng_state: Tensor | None) -> Sample:
    cell = work.cell
    queries, keys = cell.sequences()[sequence]
    group = cell.heads // cell.kv_heads
    # Other accelerators may lack float64.
    device = work.q.device if work.q.is_cuda else torch.device("cpu")

    def part(tensor: Tensor, paged: bool = False) -> Tensor:
        if tensor.dtype is FP8:  # which few of PyTorch's kernels take
            return part(tensor.view(torch.uint8), paged).view(FP8).half()
        return _part(work, tensor.detach(), sequence, kv_head, paged).to(device)

    paged = work.block_table is not None
    q, k, v = part(work.q), part(work.k, paged), part(work.v, paged)
    if cell.decodes:
        k, v = k[:, :keys], v[:, :keys]
    problem = _problem(work, sequence, kv_head, rng_state, device)
    if work.dout is None:
        rows = torch.linspace(0, queries - 1, SAMPLED_ROWS).round().long().unique().to(device)
        out = oracle.reference(q, k, v, problem, rows=rows).out
        assert out is not None
        return Sample(sequence, kv_head, rows, {"out": out})

    rows, dout = torch.arange(queries, device=device), part(work.dout)
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (q, k, v))
    for chunk in rows.split(max(SCORES_AT_ONCE // (group * keys), 1)):
        share = oracle.reference(q, k, v, problem, dout, rows=chunk)
        assert share.dq is not None and share.dk is not None and share.dv is not None
        dq[:, chunk] = share.dq
        dk += share.dk
        dv += share.dv
    expected = {"dq": dq, "dk": dk, "dv": dv}
    if work.bias is not None and work.bias.requires_grad:
        expected["dbias"] = _bias_gradient(work, kv_head, problem, device)
    return Sample(sequence, kv_head, rows, expected)


def _problem(
    work: Workload, sequence: int, kv_head: int, rng_state: Tensor | None, device: torch.device
) -> Problem:
    cell, heads = work.cell, _heads(work.cell, kv_head)
    bias = work.bias
    if bias is not None:
        bias = bias.detach().expand(cell.batch, cell.heads, -1, -1)[None, sequence, heads]
    if rule := cell.mask_rule:  # written out, so that a builder's fault shows too
        i, j = (torch.arange(n, dtype=torch.int32, device=device) for n in cell.sequences()[0])
        bias = rule.keeps(i[:, None], j)[None, None]
    return Problem(
        scale=cell.head_dim**-0.5,
        lower=-cell.window_left if cell.window_left >= 0 else None,
        upper=0 if cell.causal else None,
        softcap=cell.softcap,
        alibi_slopes=None if work.slopes is None else work.slopes[heads].to(device),
        bias=None if bias is None else bias.to(device),
        sink=None if work.sink is None else work.sink[heads].to(device),
        dropout_p=0.0 if rng_state is None else cell.dropout_p,
        rng_state=None if rng_state is None else rng_state.to(device),
        batch_offset=sequence,
        head_offset=heads.start,
        indices=work.chosen_keys[None, sequence].to(device) if cell.chosen else None,
    )


def _bias_gradient(work: Workload, kv_head: int, problem: Problem, device: torch.device) -> Tensor:
    """Of one key head's share of the heads. Every sequence adds to it."""
    cell = work.cell
    assert work.dout is not None and problem.bias is not None
    at_once = max(SCORES_AT_ONCE // problem.bias.numel(), 1)
    batches = (
        tensor.detach().chunk(cell.kv_heads, dim=-2)[kv_head].to(device).split(at_once)
        for tensor in (work.q, work.k, work.v, work.dout)
    )
    total = torch.zeros_like(problem.bias, dtype=torch.float64)
    for q, k, v, dout in zip(*batches, strict=True):
        share = oracle.reference(q, k, v, problem, dout).dbias
        assert share is not None
        total += share
    return total


def _heads(cell: Cell, kv_head: int) -> slice:
    group = cell.heads // cell.kv_heads
    return slice(kv_head * group, (kv_head + 1) * group)


def _part(
    work: Workload, tensor: Tensor, sequence: int, kv_head: int, paged: bool = False
) -> Tensor:
    """One sequence and one key head's share of the heads, as (1, S, heads, D)."""
    cell = work.cell
    tensor = tensor.chunk(cell.kv_heads, dim=-2)[kv_head]
    if paged:
        assert work.block_table is not None
        return tensor[work.block_table[sequence].long()].flatten(0, 1)[None]
    lengths = cell.lengths or cell.query_lengths
    return (tensor.split(list(lengths)) if lengths else tensor)[sequence][None]


def _relative_error(found: Tensor, expected: Tensor, typical: bool) -> float:
    """The median row's error if `typical`, else the worse of the whole's and nearly every row's.

    The whole's alone would show little but a causal mask's first rows, which are the largest.
    """
    errors, sizes = (found - expected).norm(dim=-1).flatten(), expected.norm(dim=-1).flatten()
    sizes = sizes.clamp_min(max(float(sizes.median()), 1e-2))
    if typical:
        return float((errors / sizes).median())
    return max(float(errors.norm() / sizes.norm()), float((errors / sizes).quantile(0.95)))
