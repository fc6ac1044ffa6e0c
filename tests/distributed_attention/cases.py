"""Calls to `context_parallel_attention`, judged against the oracle on the whole sequence."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from distributed_attention.workers import carrier, first_ranks, mesh
from flash_attn._core import checks
from flash_attn._problem import Problem
from flash_attn._torch.rng import draw_rng_state
from flash_attn._verify import oracle
from flash_attn.backends import selection
from flash_attn.distributed import context_parallel_attention, gather_sequence, shard_sequence


@dataclass(frozen=True)
class Case:
    name: str
    options: dict = field(default_factory=dict)
    layout: str | None = "zigzag"
    lengths: tuple = (48, 48)
    kv_heads: int = 12
    head_sizes: tuple = (8, 8)
    dtype: torch.dtype = torch.float64
    segments: bool = False
    alibi: bool = False
    sink: bool = False
    bias: str | None = None
    with_lse: bool = True
    states_length: bool = False


CAUSAL = {"causal": True}
ODD = (53, 53)
BATCH, HEADS = 2, 12

CASES = [
    Case("unmasked", layout=None, with_lse=False),
    Case("unmasked-zigzag", lengths=ODD, kv_heads=4),
    Case("causal", CAUSAL, with_lse=False, states_length=True),
    Case("causal-contiguous", CAUSAL, "contiguous", ODD, kv_heads=3),
    Case("causal-odd-one-kv-head", CAUSAL, lengths=ODD, kv_heads=1, states_length=True),
    Case("causal-more-keys", CAUSAL, lengths=(19, 50), head_sizes=(8, 4), states_length=True),
    Case("causal-keyless-rows", CAUSAL, lengths=(50, 19), kv_heads=6),
    Case("empty-shards", CAUSAL, lengths=(1, 1)),
    Case("one-query", CAUSAL, lengths=(1, 30)),
    Case("no-keys", lengths=(9, 0)),
    Case("window", {"window_size": (9, 4)}, lengths=ODD, kv_heads=2),
    Case("short-window", {"causal": True, "window_size": (3, 0)}, "contiguous", ODD),
    Case("own-token-only", {"window_size": (0, 0)}, lengths=ODD),
    Case("documents", CAUSAL, lengths=ODD, segments=True, kv_heads=4),
    Case("padding", layout=None, lengths=(21, 40), segments=True),
    Case("dropout", {"dropout_p": 0.3}, lengths=(30, 41), kv_heads=2),
    Case("alibi", lengths=(23, 37), alibi=True),
    Case("sink", CAUSAL, lengths=(37, 23), sink=True),
    Case("key-bias", lengths=ODD, bias="keys"),
    Case("bias-of-single-keys", lengths=(5, 3), bias="full"),
    Case("row-bias", CAUSAL, lengths=ODD, bias="rows", sink=True),
    Case("row-bias-bf16", lengths=(3, 53), bias="rows", dtype=torch.bfloat16, with_lse=False),
    Case("mask", CAUSAL, "contiguous", ODD, bias="bool"),
    Case(
        "everything",
        {"causal": True, "window_size": (30, 0), "dropout_p": 0.2, "softcap": 2.0},
        lengths=ODD, kv_heads=2, segments=True, alibi=True, sink=True, bias="full",
    ),
    Case("bf16", {"causal": True, "softmax_scale": 0.2}, kv_heads=4, dtype=torch.bfloat16),
    Case("fp32", {"causal": True, "deterministic": True}, kv_heads=4, dtype=torch.float32),
]  # fmt: skip

_LARGE = {"lengths": (1201, 1201), "head_sizes": (128, 128), "dtype": torch.bfloat16, "kv_heads": 4}
GPU_CASES = [
    Case("causal", CAUSAL, with_lse=False, **_LARGE),
    Case("unmasked", layout=None, **_LARGE),
    Case("window", {"window_size": (333, 70)}, "contiguous", **_LARGE),
    Case("documents-dropout", {"causal": True, "dropout_p": 0.2}, segments=True, **_LARGE),
    Case("alibi-sink-bias", CAUSAL, alibi=True, sink=True, bias="keys", **_LARGE),
    Case("keyless-rows", CAUSAL, **{**_LARGE, "lengths": (1201, 700), "dtype": torch.float16}),
]

# Name -> (strategy, ranks).
ARRANGEMENTS = {
    **{f"{strategy}{n}": (strategy, n) for strategy in ("ring", "ulysses") for n in (2, 3, 4)},
    "hybrid2x2": ("hybrid", 4),
}


def check_case(case, strategy, ranks, device="cpu", backend=None):
    """Runs on each rank, and returns the names of the backends that it used."""
    group = mesh(2, ranks // 2) if strategy == "hybrid" else first_ranks(ranks)
    place = {"group": group, "layout": case.layout or "contiguous"}
    q, k, v, dout, dlse, problem = _whole_inputs(case, device)

    leaves = {"dq": q, "dk": k, "dv": v}
    leaves = {name: shard_sequence(x, **place).requires_grad_() for name, x in leaves.items()}
    options = {**case.options, "alibi_slopes": problem.alibi_slopes, "bias": problem.bias}
    if case.bias in ("keys", "rows", "full"):
        options["bias"] = leaves["dbias"] = problem.bias.clone().requires_grad_()
    if case.sink:
        options["learnable_sink"] = leaves["dsink"] = problem.sink.clone().requires_grad_()
    if case.segments:
        ids = problem.segment_ids_q, problem.segment_ids_k
        options["segment_ids"] = tuple(shard_sequence(x, **place) for x in ids)

    torch.manual_seed(1)
    with selection.record() as runs:
        results = context_parallel_attention(
            leaves["dq"], leaves["dk"], leaves["dv"], group=group, strategy=strategy,
            layout=case.layout, length=case.lengths if case.states_length else None,
            return_lse=case.with_lse, backend=backend, **options,
        )  # fmt: skip
        out, lse = results if case.with_lse else (results, None)
        found = {"out": gather_sequence(out, **place)}
        if case.with_lse:
            found["lse"] = gather_sequence(lse, dim=2, **place)
        torch.autograd.backward(list(found.values()), [dout, dlse][: len(found)])

    for name, leaf in leaves.items():
        if name in ("dbias", "dsink"):
            found[name] = leaf.grad.to(carrier())
            dist.all_reduce(found[name], group=first_ranks(ranks))
        else:
            found[name] = gather_sequence(leaf.grad, **place)
    if dist.get_rank() == ranks - 1:
        oracle.verify(oracle.Results(**found), q, k, v, problem, dout, dlse)
    return {run.backend for run in runs}


def _whole_inputs(case, device):
    generator = torch.Generator().manual_seed(0)
    wide = torch.promote_types(case.dtype, torch.float32)
    (queries, keys), (head_size, value_size) = case.lengths, case.head_sizes

    def normal(*shape, dtype=case.dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    fields = {}
    if case.segments:
        # Documents of different lengths in each batch row, and padding queries that match no key.
        documents = torch.tensor([[4], [7]], device=device)
        ids = [torch.arange(n, device=device) * documents // n for n in case.lengths]
        ids[0][:, -5:], ids[1][:, -5:] = -1, -2
        fields["segment_ids_q"], fields["segment_ids_k"] = ids
    if case.alibi:
        fields["alibi_slopes"] = normal(BATCH, HEADS, dtype=torch.float32).abs() / keys
    if case.sink:
        fields["sink"] = normal(HEADS, dtype=wide)
    if case.bias:
        shapes = {"keys": (BATCH, 1, 1, keys), "rows": (BATCH, 1, queries, 1)}
        shape = shapes.get(case.bias, (1, HEADS, queries, keys))
        bias = normal(*shape, dtype=wide)
        fields["bias"] = bias > 0 if case.bias == "bool" else bias
    options = case.options
    if "dropout_p" in options:
        torch.manual_seed(1)
        fields.update(
            dropout_p=options["dropout_p"], rng_state=draw_rng_state(torch.device(device))
        )
    problem = Problem(
        options.get("softmax_scale", head_size**-0.5),
        *checks.diagonal_bounds(options.get("causal"), options.get("window_size", (-1, -1))),
        softcap=options.get("softcap", 0.0),
        **fields,
    )
    return (
        normal(BATCH, queries, HEADS, head_size),
        normal(BATCH, keys, case.kv_heads, head_size),
        normal(BATCH, keys, case.kv_heads, value_size),
        normal(BATCH, queries, HEADS, value_size),
        normal(BATCH, HEADS, queries, dtype=wide) if case.with_lse else None,
        problem,
    )
