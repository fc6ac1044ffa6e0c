"""Builds cache calls, and judges their results and what they leave in the cache."""

import dataclasses
import itertools
from math import nan

import pytest
import torch
from conformance.lacking import fitted_options
from torch.utils._pytree import tree_map

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._problem import FP8, Problem, is_latent, result_dtype
from flash_attn._verify import oracle


@dataclasses.dataclass(frozen=True)
class Scenario:
    name: str = ""
    lengths: tuple[int, ...] = (150, 3, 70)  # before the append
    queries: int | tuple[int, ...] = 1  # each sequence's, if they are packed
    appended: int | None = None  # with packed queries, any number stands for as many as they
    heads: int = 4
    kv_heads: int = 1
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype | None = None  # None: the target's
    page_size: int | None = None
    shuffled_rows: bool = False
    leftpad: tuple[int, ...] | None = None
    rotary_dim: int = 0
    rotary_dtype: torch.dtype | None = None
    alibi: bool = False
    sink: bool = False
    options: dict = dataclasses.field(default_factory=dict)  # passed on as they are
    spare_rows: tuple[int, int] = (0, 0)  # before and after the packed sequences, holding NaN
    positions: bool = False  # random ones, in tables that are shorter than most sequences
    trees: int = 0  # 1, or one for each sequence
    cache_layout: str = "apart"  # one of CACHE_LAYOUTS
    latent: bool = False  # V is a view of K, and only K is appended
    qv: bool = False
    chosen: int | None = None  # each token's keys, with repeats and holes
    fp8: str = ""  # "kv" or "qkv"


CACHE_LAYOUTS = ("apart", "heads-first", "halves", "heads-first-halves", "stacked")
POSITIONS = 37


def build(scenario, device="cpu", dtype=torch.bfloat16):
    """Keyword arguments. Unused slots hold NaN, and unused table entries are out of range."""
    s, dtype, batch = scenario, scenario.dtype or dtype, len(scenario.lengths)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    def integers(values):
        return torch.as_tensor(values, dtype=torch.int32)

    def tokens(count, heads, channels):
        if not packed:
            return normal(batch, count, heads, channels)
        before, after = s.spare_rows
        padding = (0, 0, 0, 0, before, after)
        return torch.nn.functional.pad(normal(sum(s.queries), heads, channels), padding, value=nan)

    packed = isinstance(s.queries, tuple)
    added = s.queries if packed and s.appended is not None else [s.appended or 0] * batch
    ends = [length + count for length, count in zip(s.lengths, added, strict=True)]
    slots = max(ends, default=s.appended or 0) + 5
    call = {"q": tokens(s.queries, s.heads, s.head_dim), "cache_seqlens": integers(s.lengths)}
    if packed:
        call["cu_seqlens_q"] = integers([*itertools.accumulate(s.queries, initial=s.spare_rows[0])])
    if s.page_size:
        counts = [-(-end // s.page_size) for end in ends]
        shape = (sum(counts) + 2, s.page_size)
        call["block_table"] = torch.full(
            (batch, -(-slots // s.page_size)), 2**30, dtype=torch.int32
        )
        pages = torch.randperm(shape[0], generator=generator)[: sum(counts)]
        for row, owned in zip(call["block_table"], pages.split(counts), strict=True):
            row[: len(owned)] = owned
    else:
        shape = (batch + 2, slots)
        if s.shuffled_rows:
            call["cache_batch_idx"] = integers(
                torch.randperm(batch + 2, generator=generator)[:batch]
            )
    if s.leftpad:
        call["cache_leftpad"] = integers(s.leftpad)
    for name, dim in (("k", s.head_dim), ("v", s.value_dim or s.head_dim)):
        cache = call[f"{name}_cache"] = torch.full((*shape, s.kv_heads, dim), nan, dtype=dtype)
        for b, length in enumerate(s.lengths):
            first = s.leftpad[b] if s.leftpad else 0
            cache[address(call, b, first, length)] = normal(length - first, s.kv_heads, dim)
        if s.appended is not None:
            call[name] = tokens(s.appended, s.kv_heads, dim)
    if s.rotary_dim:
        positions = POSITIONS if s.positions else slots + (0 if packed else s.queries)
        angles = 6.3 * torch.rand(positions, s.rotary_dim // 2, generator=generator)
        call["rotary_cos"] = angles.cos().to(s.rotary_dtype or dtype)
        call["rotary_sin"] = angles.sin().to(s.rotary_dtype or dtype)
    if s.alibi:
        call["alibi_slopes"] = 0.1 * torch.rand(batch, s.heads, generator=generator)
    if s.sink:
        call["learnable_sink"] = normal(s.heads).float() + 3
    if s.positions:
        positions = torch.randint(POSITIONS, call["q"].shape[:-2], generator=generator)
        call["rotary_positions"] = integers(positions.masked_fill(call["q"][..., 0, 0].isnan(), -9))
    if s.trees:
        trees = torch.rand(s.trees, s.queries, s.queries, generator=generator) < 0.5
        call["tree_mask"] = trees.squeeze(0)
    if s.qv:
        call["qv"] = tokens(s.queries, s.heads, s.value_dim or s.head_dim)
    if s.chosen is not None:
        call["indices"] = _chosen(call, ends, s.chosen, generator)
    if s.fp8:
        names = ("k_cache", "v_cache", *(("q", "qv", "k", "v") if s.fp8 == "qkv" else ()))
        call |= {name: (call[name] * 4).to(FP8) for name in names if name in call}
        for letter in s.fp8:
            call[f"{letter}_descale"] = (
                0.1 + 0.3 * torch.rand(s.kv_heads, batch, generator=generator).T
            )
    call = {name: x.to(device) for name, x in call.items()}
    call["k_cache"], call["v_cache"] = laid_out(call["k_cache"], call["v_cache"], s.cache_layout)
    if s.latent:
        call["v_cache"] = call["k_cache"][..., : s.value_dim]
        call.pop("v", None)
        if s.fp8 and "k" in call:
            call["v_descale"] = call["k_descale"].clone()
    return call | s.options


def _chosen(call, ends, count, generator):
    """Rows that no sequence owns hold indices that are out of range."""
    indices = torch.full((*call["q"].shape[:-2], count), 2**30, dtype=torch.int32)
    for b, end in enumerate(ends):
        pages, slots = address(call, b, 0, end)
        choices = torch.cat(
            [pages * call["k_cache"].shape[1] + slots, torch.full((end // 4 + 1,), -1)]
        )
        own = indices[rows_of(call, b)]
        own.copy_(choices[torch.randint(len(choices), own.shape, generator=generator)])
    return indices


def laid_out(k, v, layout):
    """The same values, as engines store them."""
    if layout.startswith("heads-first"):
        rest = layout.removeprefix("heads-first").strip("-")
        parts = laid_out(k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous(), rest)
        return [x.transpose(1, 2) for x in parts]
    if layout == "halves":
        return torch.cat([k, v], -1).split([k.shape[-1], v.shape[-1]], -1)
    if layout == "stacked" and k.shape == v.shape:
        return torch.stack([k, v], 1).unbind(1)
    return k, v


def build_on(target, scenario):
    scenario = dataclasses.replace(
        scenario, options=fitted_options(scenario.options, target.backend)
    )
    return build(scenario, target.device, target.dtype)


def address(call, sequence, first, end):
    """Indexes a cache at a sequence's slots from `first` up to `end`."""
    slots, page_size = torch.arange(first, end), call["k_cache"].shape[1]
    if "block_table" in call:
        return call["block_table"][sequence].cpu()[slots // page_size].long(), slots % page_size
    return int(call["cache_batch_idx"][sequence]) if "cache_batch_idx" in call else sequence, slots


def rows_of(call, sequence):
    """Indexes q, the new tokens or `out` at a sequence's tokens."""
    if "cu_seqlens_q" not in call:
        return sequence
    return slice(*call["cu_seqlens_q"][sequence : sequence + 2].tolist())


def new_tokens(call):
    """Of each sequence."""
    if "k" not in call:
        return 0
    return call["cu_seqlens_q"].diff() if "cu_seqlens_q" in call else call["k"].shape[1]


def copy_of(call):
    copy = {name: x.clone() if torch.is_tensor(x) else x for name, x in call.items()}
    caches = call.get("k_cache"), call.get("v_cache")
    if all(type(x) is torch.Tensor and x.dim() == 4 for x in caches) and is_latent(*caches):
        copy["v_cache"] = copy["k_cache"][..., : call["v_cache"].shape[-1]]
    return copy


def rotated(call, tokens, positions):
    """Rotary embedding as a complex product."""
    if "rotary_cos" not in call:
        return tokens
    cos, sin = (call[name][positions, None].double() for name in ("rotary_cos", "rotary_sin"))
    pairs = torch.arange(cos.shape[-1])
    real, imaginary = pairs, pairs + len(pairs)
    if call.get("rotary_interleaved", True):
        real, imaginary = 2 * pairs, 2 * pairs + 1
    result = tokens.to(torch.float64, copy=True)
    product = torch.complex(result[..., real], result[..., imaginary]) * torch.complex(cos, sin)
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result.to(tokens.dtype)


def problem_of(call):
    left, right = call.get("window_size", (-1, -1))
    tree = call.get("tree_mask")
    channels = sum(call[name].shape[-1] for name in ("q", "qv") if name in call)
    problem = Problem(
        call.get("softmax_scale", channels**-0.5),
        None if left < 0 else -left,
        0 if call.get("causal") else None if right < 0 else right,
        cu_seqlens_q=call.get("cu_seqlens_q"),
        seqused_q=call.get("seqused_q"),
        seqused_k=call["cache_seqlens"] + new_tokens(call),
        softcap=call.get("softcap", 0.0),
        alibi_slopes=call.get("alibi_slopes"),
        sink=call.get("learnable_sink"),
        block_table=call.get("block_table"),
        cache_batch_idx=call.get("cache_batch_idx"),
        leftpad_k=call.get("cache_leftpad"),
        tree_mask=tree[None] if tree is not None and tree.dim() == 2 else tree,
        attention_chunk=call.get("attention_chunk", 0),
        **{
            name: call.get(name)
            for name in ("qv", "indices", "q_descale", "k_descale", "v_descale")
        },
    )
    if "indices" in call:
        return problem._replace(seqused_k=None, block_table=None, cache_batch_idx=None)
    return problem


def stored(call, letter, sequence, tokens):
    """New tokens as the cache holds them."""
    if call["k_cache"].dtype is not FP8 or tokens.dtype is FP8:
        return tokens
    descale = call[f"{letter}_descale"][sequence, :, None]
    return (tokens.float() / descale).clamp(-448, 448).to(FP8)


def after_append(call):
    """A copy of the call with q rotated and the caches as they should become."""
    expected, problem = copy_of(call), problem_of(call)
    advances = problem.lower is not None or problem.upper is not None or problem.attention_chunk > 0
    advances |= "indices" in call
    for b, length in enumerate(call["cache_seqlens"].tolist() if "k" in call else ()):
        rows = rows_of(call, b)
        q, k = call["q"][rows], call["k"][rows]
        if length < 0:  # it only pads the batch
            continue
        q_positions = length + torch.arange(len(q)) * advances
        k_positions = length + torch.arange(len(k))
        if "rotary_positions" in call:
            q_positions = k_positions = call["rotary_positions"][rows].long()
        slots = address(call, b, length, length + len(k))
        expected["k_cache"][slots] = stored(call, "k", b, rotated(call, k, k_positions))
        if "v" in call:
            expected["v_cache"][slots] = stored(call, "v", b, call["v"][rows])
        expected["q"][rows] = rotated(call, q, q_positions)
    return expected


def through_varlen(
    q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, return_softmax_lse=False, **options
):
    """A packed, paged call that appends nothing, as vLLM makes it."""
    return flash_attn_varlen_func(
        q, k_cache, v_cache, cu_seqlens_q, None, None, None,
        seqused_k=cache_seqlens, return_lse=return_softmax_lse, **options,
    )  # fmt: skip


def assert_same(actual, expected, tolerance=0):
    actual, expected = tree_map(_comparable, (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _comparable(value):
    return value.half() if torch.is_tensor(value) and value.dtype is FP8 else value


def assert_replays_with_other_lengths(call):
    flash_attn_with_kvcache(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(**call)
    call["cache_seqlens"] //= 2
    eager = copy_of(call)
    graph.replay()
    assert_same(out, flash_attn_with_kvcache(**eager))
    assert_same(call["k_cache"], eager["k_cache"])


def assert_refused_before_any_write(call, message):
    before = copy_of(call)
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**call)
    assert_same(call, before)


def check(call, function=flash_attn_with_kvcache):
    """Makes the call, and judges `out`, the LSE and every slot of the caches."""
    before, expected = copy_of(call), after_append(call)
    out, lse = function(**call, return_softmax_lse=True)
    assert out.dtype == result_dtype(call["q"].dtype) and out.is_contiguous()
    for name in ("q", "k", "v", "cache_seqlens"):
        assert_same(call.get(name), before.get(name))
    assert_same(call["v_cache"], expected["v_cache"])
    one_rounding = torch.finfo(call["k_cache"].dtype).eps * ("rotary_cos" in call)
    assert_same(call["k_cache"], expected["k_cache"], one_rounding)
    tensors = expected["q"], call["k_cache"], call["v_cache"]
    oracle.verify(oracle.Results(out, lse), *tensors, problem_of(call))
    return out, lse
