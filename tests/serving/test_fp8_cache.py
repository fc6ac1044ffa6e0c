"""An e4m3 cache with 16-bit queries. tests/inference has Triton's turn."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch
from inference import test_caches
from inference.test_append import appended
from inference.test_caches import KV8, SCENARIOS

from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn._problem import FP8, Problem, descales
from flash_attn._verify import oracle
from flash_attn.backends import portable_append

from .calls import assert_same, build, build_on, check, copy_of

pytestmark = [pytest.mark.needs("fp8_cache"), pytest.mark.variant]

test_varlen = test_caches.test_the_varlen_function_reads_an_fp8_cache
test_an_append_saturates = test_caches.test_an_append_saturates
test_bfloat16_queries_keep_their_range = test_caches.test_bfloat16_queries_keep_their_range

CACHES = {name: x for name, x in SCENARIOS.items() if name.startswith("kv8")} | {
    "contiguous": replace(KV8, page_size=None, appended=1, rotary_dim=32),
    "small-heads": replace(KV8, lengths=(1700, 3), head_dim=64, heads=2, page_size=5),
    "padded": replace(KV8, head_dim=40, value_dim=24, cache_layout="halves"),
    "latent": replace(KV8, head_dim=192, value_dim=128, latent=True, appended=2),
    "options": replace(KV8, queries=5, trees=1, alibi=True, options={"softcap": 5.0}),
    "chunks": replace(KV8, head_dim=256, queries=70, options={"attention_chunk": 50}),
    "prompt": replace(KV8, lengths=(40, 3), heads=32, queries=(130, 1), appended=1, page_size=7),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CACHES)
def test_cache(target, name, dtype):
    check(build(CACHES[name], target.device, dtype))


def test_a_bad_page_spoils_its_sequence(target, unchecked):
    test_caches.test_a_bad_page_spoils_its_sequence(target, unchecked, "kv8-split")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_every_code_is_read_exactly(target, queries, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(1, 1, 2, 128).view(FP8)
    values = codes.to(dtype).expand(-1, queries, -1, -1)
    assert_same(flash_attn_func(torch.zeros_like(values), torch.zeros_like(codes), codes), values)
    # Each head asks for one channel of the key, which is then its LSE. NaN spoils all of them.
    q = torch.eye(128, dtype=dtype, device=target.device).repeat(1, queries // 35 + 1, 2, 1)
    assert flash_attn_func(q, codes, codes).isnan().all()
    codes.view(torch.uint8)[..., 127] = 0
    _, lse = flash_attn_func(q, codes, codes, softmax_scale=1.0, return_lse=True)
    assert_same(lse[0, :, -1], codes.float().flatten(), 1e-6)


def test_each_row_of_bfloat16_queries_has_its_own_range(target):
    call = build(KV8, target.device, torch.bfloat16)
    expected = flash_attn_with_kvcache(**call)
    call["q"][:, :, 0] *= 2.0**60
    call["q"][:, :, 1] = nan
    out = flash_attn_with_kvcache(**call)
    assert out[:, :, 0].isfinite().all() and out[:, :, 1].isnan().all()
    assert_same(out[:, :, 2:], expected[:, :, 2:])


def test_weights_far_below_the_largest_still_count(target):
    """The first key of each eight has no value, and outweighs the others by 2^29."""
    q, k, v = (torch.randn(1, n, 2, 64, device=target.device) for n in (2, 600, 600))
    q[..., 0], k[..., 0], k[:, ::8], v[:, ::8] = 8.0, 0.0, 0.0, -1.0
    k[:, ::8, :, 0] = 20.0
    q, k, v = q.bfloat16(), k.to(FP8), (v + 1).to(FP8)
    oracle.verify(oracle.Results(flash_attn_func(q, k, v)), q, k, v, Problem(64**-0.5))


@pytest.mark.parametrize("shape", [(), (2,), (3, 1)])
def test_descales_broadcast(target, shape):
    call = build_on(target, replace(KV8, appended=1))
    given = {f"{x}_descale": 0.1 + torch.rand(shape, device=target.device) for x in "kv"}
    other = copy_of(call) | {name: x.expand(3, 2).contiguous() for name, x in given.items()}
    assert_same(flash_attn_with_kvcache(**call | given), check(other)[0])
    assert_same((call["k_cache"], call["v_cache"]), (other["k_cache"], other["v_cache"]))


@pytest.mark.parametrize("descale", [1.0, 0.37, 2.0**-9])
def test_an_append_rounds_every_value_as_pytorch_does(target, descale):
    values = torch.arange(-(2**15), 2**15, device=target.device).short().view(torch.float16)
    values = values.view(1, 256, 2, 128)
    assert {inf, -inf} <= {*values.flatten().tolist()} and values.isnan().any()
    caches = torch.full((2, *values.shape), nan, device=target.device).to(FP8)
    scale, q = torch.tensor(descale, device=target.device), torch.zeros_like(values[:, :1])
    flash_attn_with_kvcache(
        q, *caches, values, values, cache_seqlens=0, k_descale=scale, v_descale=2 * scale
    )
    for cache, own in zip(caches, (scale, 2 * scale), strict=True):
        assert_same(cache, descales.quantised(values, own))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tables", [None, torch.float32])
def test_rotated_keys_have_the_bits_of_the_portable_append(target, tables, interleaved):
    scenario = replace(KV8, queries=(1, 0, 90), appended=1, rotary_dim=96, rotary_dtype=tables)
    call = build_on(target, scenario) | {"rotary_interleaved": interleaved}
    other = copy_of(call)
    flash_attn_with_kvcache(**call)
    appended(portable_append, other)
    assert_same(call, other)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("queries", [1, 70])
def test_the_legs_of_a_long_row_add_up(target, queries):
    keys = 2**15 + 300 if target.device == "cpu" else 2**18
    scenario = replace(KV8, lengths=(keys,), queries=queries, heads=1, kv_heads=1, head_dim=16)
    call = build(replace(scenario, page_size=None), target.device, torch.float16)
    call["v_cache"].view(torch.uint8).bitwise_and_(0x7F)  # so that truncation adds up
    check(call | {"num_splits": 1 if queries == 1 else 0})


def test_fixed_splits_give_the_same_bits_alone(target):
    call = build_on(target, replace(KV8, lengths=(700, 300, 5))) | {"num_splits": 3}
    alone = {name: call[name][1:2] for name in ("q", "cache_seqlens", "block_table")}
    alone |= {name: call[name][1:2] for name in ("k_descale", "v_descale")}
    assert_same(flash_attn_with_kvcache(**call | alone), check(call)[0][1:2])


@pytest.mark.gpu
@pytest.mark.fused
def test_a_graph_replays_with_other_lengths_and_descales(target):
    call = build_on(target, SCENARIOS["kv8-split"])
    flash_attn_with_kvcache(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(**call)
    call["cache_seqlens"] //= 2
    call["k_descale"] *= 0.7
    call["v_descale"] *= 1.3
    eager = copy_of(call)
    graph.replay()
    assert_same(out, check(eager)[0])
    assert_same(call["k_cache"], eager["k_cache"])


def test_a_bool_bias_of_many_rows(target):
    """In 16 bits it would become a mask, which the decode kernel does not take."""
    rows, heads = (70, 6) if target.device == "cpu" else (600, 16)
    q, k, v = (torch.randn(1, n, heads, 64, device=target.device) for n in (rows, 300, 300))
    q, k, v = q.to(target.dtype), k.to(FP8), v.to(FP8)
    bias = torch.rand(1, 1, rows, 300, device=target.device) < 0.5
    out = flash_attn_func(q, k, v, bias=bias)
    oracle.verify(oracle.Results(out), q, k, v, Problem(64**-0.5, bias=bias))
