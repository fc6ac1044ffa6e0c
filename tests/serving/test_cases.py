"""Every option of a cache call, on every backend, against the oracle."""

import itertools
from math import nan

import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._verify import oracle

from .calls import Scenario, assert_same, build, build_on, check, copy_of, problem_of

pytestmark = pytest.mark.sampled(4)

CAUSAL = {"causal": True}
HALVES = {"rotary_interleaved": False}
COMBINED = {
    "queries": 3,
    "appended": 3,
    "leftpad": (17, 0, 70),
    "rotary_dim": 32,
    "alibi": True,
    "sink": True,
}
COMBINED_OPTIONS = {"window_size": (100, 1), "softcap": 3.0}

SMALL = [
    Scenario("dense"),
    Scenario("empty-sequences", (0, 70, 0), sink=True),
    Scenario("rows", shuffled_rows=True, appended=2, queries=2, options=CAUSAL),
    Scenario("leftpad", leftpad=(131, 3, 1)),
    Scenario("page-1", (70, 3), page_size=1, appended=1),
    Scenario("page-16", (150, 15, 16), page_size=16, appended=2, kv_heads=2),
    Scenario("splits-3", page_size=16, options={"num_splits": 3}),
    Scenario("combined-rows", shuffled_rows=True, options=COMBINED_OPTIONS, **COMBINED),
    Scenario("combined-page-7", page_size=7, options=COMBINED_OPTIONS | HALVES, **COMBINED),
]
STANDARD = [
    *(
        Scenario(f"d{d}-v{dv}", (290, 33), head_dim=d, value_dim=dv, appended=1, page_size=16)
        for d, dv in ((8, 8), (40, 40), (59, 3), (96, 96), (128, 128), (192, 128), (64, 256))
    ),
    *(
        Scenario(
            f"fp16-d{d}", (290, 33), head_dim=d, dtype=torch.float16, **COMBINED | {"leftpad": None}
        )
        for d in (64, 128, 256)
    ),
    # Rows of a tile: 1, 16, 21 and 32 divide the keys among warps; 33 and up do not.
    *(
        Scenario(
            f"q{n}-group{group}-d{d}", (200, 9), n, n, group, 1, d, page_size=32, options=CAUSAL
        )
        for (n, group), d in zip(
            ((1, 1), (2, 8), (3, 7), (4, 8), (11, 3), (1, 64), (1, 71), (3, 7), (5, 8)),
            (64, 128, 128, 64, 128, 64, 64, 256, 256),
            strict=True,
        )
    ),
    Scenario("prefill", (0, 40), 150, 150, heads=2, rotary_dim=64, options=CAUSAL | HALVES),
    Scenario("prefill-paged", (0, 90), 110, 110, heads=3, page_size=16, options=CAUSAL),
    Scenario("prefill-window", (5,), 300, 300, 1, page_size=48, options={"window_size": (20, 0)}),
    Scenario("keyless-rows", (2, 0), 5, page_size=4, options=CAUSAL),
    Scenario("page-256", (600, 256), page_size=256, appended=1),
    Scenario("window-left", (400, 3), options={"window_size": (130, -1)}),
    Scenario("window-right", queries=9, page_size=16, options={"window_size": (-1, 2)}),
    Scenario("softcap-50", options={"softcap": 50.0, "softmax_scale": 1.0}),
    Scenario("scale-zero", queries=2, options={"softmax_scale": 0.0} | CAUSAL),
    Scenario("scale-negative", queries=2, options={"softmax_scale": -0.2} | CAUSAL),
    Scenario("rotary-still-queries", queries=3, appended=2, rotary_dim=64),
    Scenario("rotary-more-queries", queries=4, appended=1, rotary_dim=48, options=CAUSAL | HALVES),
    Scenario("rotary-fp32-tables", appended=1, rotary_dim=16, rotary_dtype=torch.float32),
    Scenario("rotary-6", appended=2, rotary_dim=6, options=HALVES),
    Scenario("append-nothing", appended=0, rotary_dim=16),
    Scenario("append-only", queries=0, appended=3, page_size=4),
    Scenario("no-batch", (), appended=1, page_size=4),
    Scenario("splits-1", appended=1, sink=True, options={"num_splits": 1}),
    Scenario("splits-37", (700, 3), sink=True, options={"num_splits": 37}),
    Scenario("splits-prefill", (70,), 40, 40, options={"num_splits": 2} | CAUSAL),
    Scenario("many-sequences", tuple(i * 37 % 90 for i in range(45)), heads=1, head_dim=8),
]
LARGE = [
    Scenario("large-long", (40000,), 1, 1, 16, 4, 128, rotary_dim=128),
    Scenario("large-mqa", (20000, 7), 2, 2, 32, 1, 128, page_size=16, options=CAUSAL),
    Scenario("large-mixed", (9000, *range(0, 900, 23)), 1, 1, 32, 8, 128, page_size=16),
    Scenario("large-many-heads", (300, 77), 1, 1, 300, 300, 32),
    Scenario("large-d256", (5000, 1234, 1), 4, 4, 16, 2, 256, page_size=64, options=CAUSAL),
    Scenario("large-prefill", (1000, 0), 900, 900, 8, 2, 128, page_size=16, options=CAUSAL),
    Scenario("large-prefill-page-48", (333, 7), 700, 700, 4, 2, 64, page_size=48, options=CAUSAL),
    Scenario("large-prefill-page-256", (1000, 0), 600, 600, 4, 1, 256, page_size=256, alibi=True),
    *(
        Scenario(f"large-prefill-d{d}-v{dv}", (777, 0), 600, 600, 4, 2, d, dv, page_size=page)
        for d, dv, page in ((192, 128, 32), (192, 192, 16), (256, 256, 64))
    ),
    Scenario("large-prefill-rows", (401, 0, 9), 500, 500, 4, 2, 96, shuffled_rows=True, sink=True),
    Scenario("large-dense-prefill", (1000, 0), 900, 900, 8, 2, 128, options=CAUSAL),
]


def scenarios(listed):
    return pytest.mark.parametrize("scenario", listed, ids=lambda scenario: scenario.name)


@scenarios(SMALL)
def test_small_case(target, scenario):
    check(build_on(target, scenario))


@scenarios(STANDARD)
def test_standard_case(target, scenario):
    check(build_on(target, scenario))


@pytest.mark.gpu
@scenarios(LARGE)
def test_large_case(target, scenario):
    check(build_on(target, scenario))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_types(dtype):
    check(build(Scenario(dtype=dtype, page_size=7, options=COMBINED_OPTIONS, **COMBINED)))


@pytest.mark.parametrize("multiprocessors", [1, 2, 5, 132])
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("one-long", (4500,), heads=1, sink=True),
        Scenario("uneven", (0, 900, 1, 130, 0, 0, 700, 64), kv_heads=2, page_size=16),
        Scenario("several-tiles", (300, 0, 130), 70, 70, heads=2, page_size=64, options=CAUSAL),
    ],
    ids=lambda scenario: scenario.name,
)
def test_every_division_of_the_work(emulated, scenario, multiprocessors):
    emulated.multiprocessors = multiprocessors
    check(build(scenario) | {"backend": "sm80"})


def test_search_over_a_thousand_sequences(emulated):
    lengths = tuple(200 if i % 300 == 7 else i % 50 == 0 for i in range(1100))
    check(build(Scenario("", lengths, heads=1, head_dim=8, page_size=8)) | {"backend": "sm80"})


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("length", [None, 19])
def test_one_length_for_all(target, page_size, length):
    q = torch.randn(2, 1, 4, 64).to(target.device, target.dtype)
    k, v = torch.randn(2, *((40, 16) if page_size else (2, 320)), 2, 64).to(q)
    call = {"q": q, "k_cache": k, "v_cache": v}
    if page_size:
        call["block_table"] = torch.randperm(40, device=q.device).view(2, 20)
    out = flash_attn_with_kvcache(**call, cache_seqlens=length)
    problem = problem_of(call | {"cache_seqlens": torch.full((2,), length or 320)})
    oracle.verify(oracle.Results(out), q, k, v, problem)


@pytest.mark.parametrize("layout", ["heads-first", "fused", "misaligned", "strided-channels"])
def test_views(target, layout):
    call = build_on(target, Scenario(appended=2, queries=2, kv_heads=2, rotary_dim=32))
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        x = call[name]
        call[name] = {
            "heads-first": x.transpose(1, 2).contiguous().transpose(1, 2),
            "fused": torch.stack([x, x], dim=2)[:, :, 1],
            "misaligned": torch.cat([x[..., :1], x], dim=-1)[..., 1:],
            "strided-channels": torch.stack([x, x], dim=-1)[..., 0],
        }[layout]
    check(call)


def packed_call(target, query_lengths, key_lengths, page_size, before=0, after=0):
    call = build_on(target, Scenario("", key_lengths, kv_heads=2, page_size=page_size, alibi=True))
    q = torch.randn(before + sum(query_lengths) + after, 4, 64).to(call["q"])
    q[:before], q[len(q) - after :] = nan, nan
    starts = [
        torch.tensor([*itertools.accumulate(lengths, initial=first)]).to(call["cache_seqlens"])
        for lengths, first in ((query_lengths, before), (key_lengths, 0))
    ]
    return call | {"q": q, "cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}


def attend_packed(call):
    tensors = [call[name] for name in ("q", "k_cache", "v_cache", "cu_seqlens_q", "cu_seqlens_k")]
    options = {name: call[name] for name in ("block_table", "alibi_slopes")}
    return flash_attn_varlen_func(*tensors, 1, 1, causal=True, return_lse=True, **options)


@pytest.mark.parametrize(("page_size", "before", "after"), [(16, 0, 0), (1, 2, 3)])
def test_small_mixed_prefill_and_decode(target, page_size, before, after):
    call = packed_call(target, (1, 70, 0, 1, 3), (150, 90, 20, 0, 17), page_size, before, after)
    problem = problem_of(call)._replace(upper=0, cu_seqlens_q=call["cu_seqlens_q"])
    results = oracle.Results(*attend_packed(call))
    oracle.verify(results, call["q"], call["k_cache"], call["v_cache"], problem)


@pytest.mark.gpu
def test_large_mixed_prefill_and_decode(target):
    call = packed_call(target, (1, 900, 0, 1, 333), (1500, 1100, 20, 0, 333), 16, 2, 3)
    problem = problem_of(call)._replace(upper=0, cu_seqlens_q=call["cu_seqlens_q"])
    results = oracle.Results(*attend_packed(call))
    oracle.verify(results, call["q"], call["k_cache"], call["v_cache"], problem)


@pytest.mark.parametrize("offsets", [(0, 9, 4, 12), (0, 4, 9, 2**31 - 1), (-5, 4, 9, 12)])
def test_bad_query_offsets_give_nan(target, unchecked, offsets):
    call = packed_call(target, (4, 5, 3), (20, 30, 40), 16)
    call["cu_seqlens_q"].copy_(torch.tensor(offsets))
    out, lse = attend_packed(call)
    assert out.isnan().all() and lse.isnan().all()


@pytest.mark.needs("num_splits")
@pytest.mark.parametrize("num_splits", [1, 4])
def test_fixed_splits_make_a_sequence_independent_of_its_batch(target, num_splits):
    options = {"num_splits": num_splits, "causal": True}
    call = build_on(target, Scenario("", (1500, 700, 3), 2, page_size=16, options=options))
    together = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    alone = copy_of(call) | {x: call[x][1:2] for x in ("q", "cache_seqlens", "block_table")}
    results = flash_attn_with_kvcache(**alone, return_softmax_lse=True)
    assert_same(results, tuple(x[1:2] for x in together))


def test_huge_equal_logits_average_the_values(target):
    call = build_on(target, Scenario("", (300, 19), page_size=16))
    call["q"].fill_(30000.0)
    call["k_cache"].fill_(30000.0)
    out = flash_attn_with_kvcache(**call)
    uniform = problem_of(call)._replace(scale=0.0)
    oracle.verify(oracle.Results(out), call["q"] * 0, call["k_cache"] * 0, call["v_cache"], uniform)


@pytest.mark.parametrize(
    ("scenario", "launches"),
    [
        (Scenario("short", (100,)), 1),
        (Scenario("short-append", (100,), appended=1), 2),
        (Scenario("long", (1000,)), 2),
        (Scenario("few-tiles", (100,), queries=100, heads=1), 1),
        (Scenario("many-tiles", (100,) * 9, queries=100), 2),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_small_call_is_neither_split_nor_sorted(emulated, scenario, launches):
    emulated.multiprocessors = 8
    check(build(scenario) | {"backend": "sm80"})
    assert emulated.launches == launches
