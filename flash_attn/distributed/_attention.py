"""`context_parallel_attention`: its checks, and Ulysses around a ring (Fang and Zhao, 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from flash_attn._core import checks
from flash_attn._problem import Problem
from flash_attn._torch import arguments, autograd
from flash_attn._torch.calls import dense_fields
from flash_attn._torch.rng import draw_rng_state
from flash_attn.backends import selection
from flash_attn.distributed import _layout, _ulysses
from flash_attn.distributed._agreement import Claim, agree
from flash_attn.distributed._layout import Shard
from flash_attn.distributed._ranks import Ranks
from flash_attn.distributed._ring import Ring, is_positional, ring_attention
from flash_attn.distributed._transport import GroupLink, current_device_of

# How many dimensions of ranks each strategy needs.
_DIMENSIONS = {"ring": 1, "ulysses": 1, "hybrid": 2}


@torch.compiler.disable
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | DeviceMesh,
    strategy: str = "ring",
    layout: str | None = None,
    length: int | tuple[int, int] | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    bias: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on a sequence whose tokens are split across the ranks of `group`.

    Every rank calls it, and later runs its backward. q, k, v, `segment_ids` and the results are
    this rank's shards, which may differ in length. `alibi_slopes`, `bias` and `learnable_sink`
    are whole and equal on all ranks, and their gradients sum over the ranks.

    Args:
        group: A process group or a 1-D mesh; for "hybrid", a 2-D mesh of (ring, Ulysses).
        strategy: "ring" passes keys and values around, "ulysses" trades tokens for heads, and
            "hybrid" does both.
        layout: "contiguous" or "zigzag", as given to `shard_sequence`. Needed whenever position
            matters: with `causal`, a window, dropout, `alibi_slopes` or `bias`.
        length: The whole sequence's length, or a pair for queries and keys, if the shards are as
            long as `shard_sequence` makes them. Without it the ranks tell each other their lengths
            and compare their options on every call, for which the host waits.
        dropout_p: If the ranks' generators are in one state, the mask is that of a single device.

    The other arguments are those of `flash_attn_func`.
    """
    ranks = Ranks.of(group)

    def check() -> tuple[tuple[Tensor, Tensor, Tensor, Problem], Claim]:
        query, key, value = arguments.qkv(q, k, v)
        checks.check_dense_shapes(query.shape, key.shape, value.shape)
        _check_strategy(strategy, ranks, query.shape[2])
        rate = checks.dropout_rate(dropout_p)
        problem = Problem(
            checks.softmax_scale(softmax_scale, query.shape[3]),
            *checks.diagonal_bounds(causal, window_size),
            softcap=checks.softcap(softcap),
            deterministic=checks.flag("deterministic", deterministic),
            dropout_p=rate,
            rng_state=draw_rng_state(query.device) if rate else None,
            **_tensor_options(query, key, alibi_slopes, bias, segment_ids, learnable_sink),
        )
        _check_layout(layout, problem)
        if backend is not None:
            selection.check_name(backend)
        # A forced backend's refusal must come now, while the other ranks can still hear of it.
        selection.select(query, key, value, problem._replace(bias=None), backend)
        terms = {
            "strategy": strategy,
            "layout": layout,
            "return_lse": checks.flag("return_lse", return_lse),
            **_terms(query, key, value, problem),
        }
        return (query, key, value, problem), Claim(terms, {"q": query.shape[1], "k": key.shape[1]})

    with current_device_of(q, k, v):
        checked, sizes = agree("context_parallel_attention", ranks, length, check)
    query, key, value, problem = checked
    problem = _fitted_to_lengths(problem, query, *map(sum, sizes))
    queries, keys = (_layout.deal(side, layout or "contiguous") for side in sizes)

    width = 1 if strategy == "ring" else ranks.groups[-1].size()
    if width > 1:
        first = ranks.rank - ranks.rank % width
        trades = [
            _ulysses.Trade(ranks.groups[-1], x[first : first + width]) for x in (queries, keys)
        ]
        query, key, value, problem = _ulysses.split_heads(query, key, value, problem, *trades)
    if width == ranks.size:
        out, lse = autograd.attention(query, key, value, problem, backend)
    else:
        link = GroupLink(ranks.groups[0])
        ring = Ring(link, _pooled(queries, width), _pooled(keys, width), backend)
        out, lse = ring_attention(query, key, value, problem, ring)
    results: tuple[Tensor, Tensor | None] = out, lse
    if width > 1:
        results = _ulysses.join_heads(out, lse if return_lse else None, trades[0])
    return results if return_lse else results[0]


def _pooled(shards: tuple[Shard, ...], width: int) -> tuple[Shard, ...]:
    """What each place in the ring holds once its `width` Ulysses ranks have traded."""
    starts = range(0, len(shards), width)
    return tuple(_layout.joined(sum(shards[i : i + width], ())) for i in starts)


def _check_strategy(strategy: str, ranks: Ranks, heads: int) -> None:
    if not isinstance(strategy, str) or strategy not in _DIMENSIONS:
        raise ValueError(f"strategy must be 'ring', 'ulysses' or 'hybrid', not {strategy!r}")
    if len(ranks.groups) != _DIMENSIONS[strategy]:
        raise ValueError(
            f"strategy is {strategy!r} and group is {len(ranks.groups)}-D, but 'hybrid' takes a "
            "2-D DeviceMesh of (ring, ulysses), and the others a process group or a 1-D mesh"
        )
    if strategy != "ring" and heads % (width := ranks.groups[-1].size()):
        raise ValueError(
            f"q has {heads} heads, which {width} Ulysses ranks cannot share equally; use a number "
            "of ranks that divides the heads, and a ring for the rest"
        )


def _check_layout(layout: str | None, problem: Problem) -> None:
    if layout is not None:
        _layout.check_layout(layout)
    elif is_positional(problem) or (problem.lower, problem.upper) != (None, None):
        raise ValueError(
            "layout must be 'contiguous' or 'zigzag' with causal, a window, dropout, alibi_slopes "
            "or bias, since the result then depends on which tokens each rank holds"
        )


def _tensor_options(
    q: Tensor, k: Tensor, slopes: Tensor | None, bias: Tensor | None, ids: Any, sink: Tensor | None
) -> dict[str, Any]:
    """The bias covers the whole sequence, so `_fitted_to_lengths` checks its shape."""
    if bias is not None:
        arguments.check_tensor("bias", bias, q)
    return dense_fields(q, k, slopes, None, ids, sink) | {"bias": bias}


def _terms(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> dict[str, Any]:
    """What the ranks must have in common. One without a backward would leave the rest waiting."""
    optional = {
        "alibi_slopes": problem.alibi_slopes,
        "bias": problem.bias,
        "learnable_sink": problem.sink,
    }
    ids = problem.segment_ids_q
    inputs = {"q": q, "k": k, "v": v, **optional} if torch.is_grad_enabled() else {}
    return {
        "batch size": q.shape[0],
        "(heads, head size) of q": tuple(q.shape[2:]),
        "(heads, head size) of v": tuple(v.shape[2:]),
        "dtype": q.dtype,
        "device type": q.device.type,
        "softmax_scale": problem.scale,
        "the range of diagonals from causal and window_size": (problem.lower, problem.upper),
        "softcap": problem.softcap,
        "dropout_p": problem.dropout_p,
        "deterministic": problem.deterministic,
        "segment_ids": "absent" if ids is None else "given" if ids.itemsize == 8 else "int32",
        **{name: None if x is None else (tuple(x.shape), x.dtype) for name, x in optional.items()},
        "requires_grad": [name for name, x in inputs.items() if x is not None and x.requires_grad],
    }


def _fitted_to_lengths(problem: Problem, q: Tensor, queries: int, keys: int) -> Problem:
    """The checks that need the whole lengths. All ranks reach the same verdict."""
    if problem.alibi_slopes is not None and problem.rng_state is not None and queries != keys:
        raise ValueError(
            f"alibi_slopes with dropout needs as many queries as keys, not {queries} and {keys}"
        )
    if problem.bias is None:
        return problem
    batch, _, heads, _ = q.shape
    whole_q, whole_k = (q.new_empty(()).expand(batch, n, heads, 1) for n in (queries, keys))
    return problem._replace(bias=arguments.bias(problem.bias, whole_q, whole_k))
