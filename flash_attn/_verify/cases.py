"""Seeded inputs for a described call, and ways to run them for the oracle to judge."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn import masks
from flash_attn._problem import FP8, Problem, lse_dtype
from flash_attn._torch import passes
from flash_attn._torch.buffers import empty_gradients, empty_results
from flash_attn._torch.rng import draw_rng_state
from flash_attn._verify import oracle
from flash_attn._verify.oracle import Results
from flash_attn.backends import selection
from flash_attn.backends.contract import Backend
from flash_attn.flash_attn_interface import flash_attn_func, flash_attn_varlen_func


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # A number for a dense call, or each sequence's length for a packed one.
    q_length: int | tuple[int, ...] = 70
    k_length: int | tuple[int, ...] | None = None  # None: as the queries
    batch: int = 2  # of a dense call
    heads: int = 2
    kv_heads: int | None = None
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    spare_tokens: int = 0  # after the last packed sequence, holding NaN

    scale: float | None = None
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi: str | None = None  # its dimensions: "h" or "bh"
    bias: str | None = None  # its dimensions: "bhqk", with 1 for each that broadcasts
    bias_dtype: torch.dtype | None = None  # None: as q
    bias_holes: bool = False  # -inf or False in scattered places, whole rows and whole tiles
    segments: str | None = None  # "sorted" or "interleaved"
    mask: str | None = None  # its dimensions: "bh", with 1 for each that broadcasts
    mask_kind: str = "dense"  # or "intervals", or "blocks" and their size, as in "blocks48"
    chunk: int = 0
    sink: bool = False
    dropout_p: float = 0.0
    deterministic: bool = False
    lse_gradient: bool = False
    num_splits: int = 0  # of a packed call
    # These have no backward.
    qv: bool = False
    latent: bool = False  # V is a view of K
    fp8: str = ""  # the tensors in e4m3, each with a descale: "kv" or "qkv"
    tree: bool = False  # a `tree_mask` for each sequence, which only the cache function takes

    # What only a `Problem` can say, but for the used lengths of a packed call in PyTorch.
    bounds: tuple[int | None, int | None] | None = None
    bottom_right: bool = True
    q_used: tuple[int, ...] | None = None  # the rows beyond hold NaN
    k_used: tuple[int, ...] | None = None
    offsets: tuple[int, int, int, int] = (0, 0, 0, 0)  # batch, head, row, column

    @property
    def packed(self) -> bool:
        return isinstance(self.q_length, tuple)

    @property
    def public(self) -> bool:
        """Whether the public functions of both frameworks can express it."""
        only_torch = self.q_used or self.k_used or self.num_splits or self.qv or self.fp8
        return self.public_in_torch and not only_torch

    @property
    def public_in_torch(self) -> bool:
        if not self.packed and (self.q_used or self.k_used or self.num_splits):
            return False
        return self.bottom_right and not (self.bounds or any(self.offsets) or self.tree)

    def but(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)


class Inputs(NamedTuple):
    """In the order that the oracle takes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    problem: Problem
    dout: Tensor
    dlse: Tensor | None


def build(case: Case, device: torch.device | str = "cpu") -> Inputs:
    """The same values on every device, seeded by the case's name."""
    generator = torch.Generator().manual_seed(zlib.crc32(case.name.encode()))

    def normal(*shape: int, dtype: torch.dtype = case.dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    k_length = case.q_length if case.k_length is None else case.k_length
    q_side = _Side.of(case, case.q_length, case.q_used)
    k_side = _Side.of(case, k_length, case.k_used)
    batch = len(case.q_length) if isinstance(case.q_length, tuple) else case.batch
    heads, kv_heads = case.heads, case.kv_heads or case.heads
    value_dim, wide = case.value_dim or case.head_dim, lse_dtype(case.dtype)

    def tokens(side: _Side, heads: int, channels: int) -> Tensor:
        values = normal(*side.unused.shape, heads, channels)
        values[side.unused] = nan
        return values.to(device)

    q, dout = tokens(q_side, heads, case.head_dim), tokens(q_side, heads, value_dim)
    k, v = tokens(k_side, kv_heads, case.head_dim), tokens(k_side, kv_heads, value_dim)
    dlse = None
    if case.lse_gradient:
        dlse = normal(*q.shape[:-3], heads, q.shape[-3], dtype=wide).to(device)

    tensors = {
        "cu_seqlens_q": q_side.starts,
        "cu_seqlens_k": k_side.starts,
        "seqused_q": q_side.used,
        "seqused_k": k_side.used,
    }
    sizes = {"b": batch, "h": heads, "q": q.shape[-3], "k": k.shape[-3], "1": 1}
    if case.alibi:
        slopes = torch.rand([sizes[letter] for letter in case.alibi], generator=generator)
        tensors["alibi_slopes"] = slopes * 0.3
    if case.bias:
        tensors["bias"] = _bias(case, [sizes[letter] for letter in case.bias], generator)
    if case.segments:
        ids = [_segment_ids(case, sizes[letter], generator) for letter in "qk"]
        tensors["segment_ids_q"] = ids[0]
        tensors["segment_ids_k"] = ids[0 if case.k_length is None else 1]
    if case.sink:
        tensors["sink"] = normal(heads, dtype=wide) + 2
    if case.dropout_p:
        tensors["rng_state"] = torch.randint(-(2**62), 2**62, (2,), generator=generator)
    if case.mask:
        mask = _mask(case, [sizes[letter] for letter in case.mask + "qk"], generator)
        tensors.update(
            mask_cells=mask.cells, mask_bitmaps=mask.bitmaps, mask_intervals=mask.intervals
        )
    if case.tree:
        tensors["tree_mask"] = _trees(batch, sizes["q"], generator)

    if case.qv:
        qv = tokens(q_side, heads, value_dim)
        tensors["qv"] = (4 * qv).to(FP8) if "q" in case.fp8 else qv
    if case.fp8:
        q, k, v = (
            (4 * x).to(FP8) if letter in case.fp8 else x
            for letter, x in zip("qkv", (q, k, v), strict=True)
        )
        for letter in case.fp8:
            tensors[f"{letter}_descale"] = 0.1 + 0.3 * torch.rand(
                batch, kv_heads, generator=generator
            )
    if case.latent:
        v = k[..., :value_dim]

    left, right = case.window[0], 0 if case.causal else case.window[1]
    lower, upper = case.bounds or (None if left < 0 else -left, None if right < 0 else right)
    fields: dict[str, Any] = {name: x.to(device) for name, x in tensors.items() if x is not None}
    offset_names = ("batch_offset", "head_offset", "row_offset", "col_offset")
    fields.update(zip(offset_names, case.offsets, strict=True))
    problem = Problem(
        (case.head_dim + case.qv * value_dim) ** -0.5 if case.scale is None else case.scale,
        lower,
        upper,
        case.bottom_right,
        softcap=case.softcap,
        dropout_p=case.dropout_p,
        deterministic=case.deterministic,
        num_splits=case.num_splits,
        attention_chunk=case.chunk,
        **fields,
    )
    return Inputs(q, k, v, problem, dout, dlse)


def keywords(case: Case, problem: Problem) -> dict[str, Any]:
    """The case's options as the public functions take them, asking for the LSE."""
    if not case.public_in_torch:
        raise ValueError(f"the public functions cannot express {case.name}")
    options: dict[str, Any] = {
        "dropout_p": case.dropout_p,
        "softmax_scale": case.scale,
        "causal": case.causal,
        "window_size": case.window,
        "softcap": case.softcap,
        "alibi_slopes": problem.alibi_slopes,
        "deterministic": case.deterministic,
        "learnable_sink": problem.sink,
        "return_lse": True,
    }
    for name in ("bias", "seqused_q", "seqused_k", "qv", "q_descale", "k_descale", "v_descale"):
        if (tensor := getattr(problem, name)) is not None:
            options[name] = tensor
    if case.num_splits:
        options["num_splits"] = case.num_splits
    if case.chunk:
        options["attention_chunk"] = case.chunk
    if problem.mask_cells is not None:
        lengths: Any = case.q_length, case.q_length if case.k_length is None else case.k_length
        stored = problem.mask_cells, problem.mask_bitmaps, problem.mask_intervals
        options["mask"] = masks.Mask(*stored, *lengths)
    if case.segments:
        options["segment_ids"] = (problem.segment_ids_q, problem.segment_ids_k)
    return options


def call(case: Case, inputs: Inputs, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """`out` and the LSE from the public function that fits the case."""
    q, k, v, problem = inputs[:4]
    options: dict[str, Any] = keywords(case, problem) | {"backend": backend}
    if problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None:
        starts = (problem.cu_seqlens_q, problem.cu_seqlens_k)
        out, lse = flash_attn_varlen_func(q, k, v, *starts, len(q), len(k), **options)
    else:
        out, lse = flash_attn_func(q, k, v, **options)
    return out, lse


def run_public(
    case: Case,
    inputs: Inputs,
    backend: str | None = None,
    backward: bool = True,
    call: Callable[[Case, Inputs, str | None], tuple[Tensor, Tensor]] = call,
) -> tuple[Results, Inputs]:
    """The public function's results, and the inputs with the `rng_state` that it drew."""
    problem = inputs.problem
    leaves = {"dq": inputs.q, "dk": inputs.k, "dv": inputs.v}
    if problem.bias is not None and problem.bias.is_floating_point():
        leaves["dbias"] = problem.bias
    if problem.sink is not None:
        leaves["dsink"] = problem.sink
    leaves = {name: x.detach().requires_grad_(backward) for name, x in leaves.items()}
    tracked = problem._replace(bias=leaves.get("dbias", problem.bias), sink=leaves.get("dsink"))
    if case.dropout_p:
        inputs = inputs._replace(
            problem=problem._replace(rng_state=next_rng_state(inputs.q.device))
        )
    out, lse = call(
        case, Inputs(leaves["dq"], leaves["dk"], leaves["dv"], tracked, *inputs[4:]), backend
    )
    if not backward:
        return Results(out, lse), inputs
    outputs, seeds = ([out], [inputs.dout]) if inputs.dlse is None else ([out, lse], inputs[4:])
    gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds)  # type: ignore[arg-type]
    return Results(out.detach(), lse.detach(), **dict(zip(leaves, gradients, strict=True))), inputs


def run_forward(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> tuple[Tensor, Tensor]:
    """`out` and the LSE of a backend, called directly, in buffers that held NaN."""
    out, lse = (x.fill_(nan) for x in empty_results(q, v.shape[-1]))
    backend.forward(q, k, v, problem, out, lse)
    return out, lse


def run_backend(backend: Backend, inputs: Inputs, backward: bool = True) -> Results:
    """A backend's results, called directly, in buffers that held NaN."""
    q, k, v, problem, dout, dlse = inputs
    if reason := selection.refusal(backend, q, k, v, problem):
        raise ValueError(f"the backend refuses the call: {reason}")
    out, lse = run_forward(backend, q, k, v, problem)
    if not backward:
        return Results(out, lse)
    bias = problem.bias if problem.bias is not None and problem.bias.is_floating_point() else None
    gradients = empty_gradients(q, k, v, lse, bias)
    for gradient in gradients:
        if gradient is not None:
            gradient.fill_(nan)
    delta = torch.full_like(lse, nan)
    backend.backward(dout, dlse, q, k, v, out, lse, problem, delta, gradients)
    dsink = None if problem.sink is None else passes.sink_gradient(problem.sink, lse, delta)
    return Results(out, lse, *gradients, dsink)


def compare(
    case: Case, device: torch.device | str, backend: str | None = None
) -> list[oracle.Comparison]:
    """Runs a case through the public functions, forward and backward, and judges the results."""
    results, inputs = run_public(case, build(case, device), backend)
    return oracle.compare(results, *inputs)


def next_rng_state(device: torch.device) -> Tensor:
    """The `rng_state` that the next eager call with dropout will draw."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        return draw_rng_state(device)


class _Side(NamedTuple):
    starts: Tensor | None
    used: Tensor | None
    unused: Tensor  # a flag for each token

    @staticmethod
    def of(case: Case, length: int | tuple[int, ...], used: tuple[int, ...] | None) -> _Side:
        counts = None if used is None else torch.tensor(used, dtype=torch.int32)
        if isinstance(length, int):
            limits = torch.full((case.batch,), length) if counts is None else counts
            return _Side(None, counts, torch.arange(length) >= limits[:, None])
        starts = [0, *itertools.accumulate(length)]
        unused = torch.ones(starts[-1] + case.spare_tokens, dtype=torch.bool)
        for start, count in zip(starts, used or length, strict=False):
            unused[start : start + count] = False
        return _Side(torch.tensor(starts, dtype=torch.int32), counts, unused)


def _bias(case: Case, shape: list[int], generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator)
    keeps = torch.rand(shape, generator=generator) > 0.25
    if case.bias_holes:
        keeps[:, :, 3::17] = False
        keeps[:, :, shape[2] // 2 :, : shape[3] // 2] = False
    if case.bias_dtype is torch.bool:
        return keeps
    values = values.masked_fill(~keeps, -inf) if case.bias_holes else values
    return values.to(case.bias_dtype or case.dtype)


def _mask(case: Case, shape: list[int], generator: torch.Generator) -> masks.Mask:
    """With empty, full and partial cells, and queries and keys that take no part."""
    batch, heads, queries, keys = shape

    def draw(low: int, high: int, *sizes: int) -> Tensor:
        return torch.randint(low, high, (batch, heads, *sizes), generator=generator)

    def runs(values: Tensor, dim: int, size: int, length: int) -> Tensor:
        return values.index_select(dim, torch.arange(length) // size)

    if case.mask_kind == "intervals":
        starts = draw(-queries // 3, queries + 1, keys // 80 + 1, 2)
        ends = starts + draw(0, queries * 2 // 3 + 1, keys // 80 + 1, 2)
        starts, ends = (runs(x, 2, 80, keys) + draw(0, 5, keys, 2) for x in (starts, ends))
        return masks.from_intervals(starts, ends, queries)
    if case.mask_kind.startswith("blocks"):
        size = int(case.mask_kind.removeprefix("blocks"))
        rows, columns = -(-queries // size), -(-keys // size)
        return masks.from_block_indices(draw(-1, columns, rows, columns // 2 + 1), size, *shape[2:])
    odds = runs(runs(draw(0, 3, queries // 64 + 1, keys // 64 + 1), 2, 64, queries), 3, 64, keys)
    scattered = draw(0, 2, queries, keys).bool()
    scattered[:, :, 3::17] = scattered[..., 5::23] = False
    return masks.from_dense((odds == 2) | (odds == 1) & scattered)


def _trees(batch: int, drafts: int, generator: torch.Generator) -> Tensor:
    """Each draft sees itself, and what a random earlier one sees."""
    keeps = torch.eye(drafts, dtype=torch.bool).repeat(batch, 1, 1)
    for draft in range(1, drafts):
        parents = torch.randint(draft, (batch,), generator=generator)
        keeps[:, draft] |= keeps[torch.arange(batch), parents]
    return keeps


def _segment_ids(case: Case, length: int, generator: torch.Generator) -> Tensor:
    # Two of these differ only above bit 32.
    labels = torch.tensor([-7, 0, 3, 2**32 + 3, 2**40])
    choices = torch.randint(len(labels), (case.batch, length), generator=generator)
    return labels[choices.sort().values if case.segments == "sorted" else choices]
