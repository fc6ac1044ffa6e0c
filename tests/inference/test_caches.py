"""Latent, sparse and FP8 caches, against the oracle."""

from dataclasses import replace
from math import nan

import pytest
import torch
from conformance import catalog
from conformance.checks import check_case
from serving.calls import (
    Scenario,
    assert_replays_with_other_lengths,
    assert_same,
    build_on,
    check,
    through_varlen,
)
from stress import draws
from stress.trials import check_random_calls
from triton_backend.conftest import INTERPRETED

from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn._problem import FP8, Problem
from flash_attn._verify import oracle

CAUSAL = {"causal": True}
MLA = Scenario(heads=16, head_dim=576, value_dim=512, page_size=64, latent=True, options=CAUSAL)
SPARSE = replace(MLA, lengths=(90, 3), queries=2, heads=32, chosen=70, options={})
KV8 = Scenario(heads=8, kv_heads=2, head_dim=128, page_size=16, fp8="kv", options=CAUSAL)
MIXED = {"queries": (1, 0, 21), "appended": 1, "spare_rows": (1, 2)}
SCENARIOS = {
    "mla-split": replace(MLA, lengths=(600,), appended=1, sink=True),
    "mla-drafts": replace(MLA, lengths=(130, 0), queries=2, appended=2, heads=48),
    "mla-mixed": replace(MLA, **MIXED, heads=4, page_size=1),
    "mla-qv": replace(MLA, head_dim=64, latent=False, qv=True, appended=1, rotary_dim=64),
    "mla-fp8": replace(MLA, lengths=(70, 3), heads=32, appended=1, fp8="kv"),
    "sparse": replace(SPARSE, appended=2, sink=True),
    "sparse-split": replace(SPARSE, lengths=(90,), queries=1, chosen=600, page_size=None),
    "sparse-mixed": Scenario(
        **MIXED, kv_heads=2, chosen=9, rotary_dim=32, fp8="kv", cache_layout="heads-first"
    ),
    "kv8-split": replace(KV8, lengths=(900,), appended=1, rotary_dim=64, sink=True),
    "kv8-mixed": replace(KV8, **MIXED, rotary_dim=128, rotary_dtype=torch.float32),
    "kv8-odd": replace(KV8, head_dim=19, page_size=None, queries=3, appended=3, trees=1),
    "fp8-prefill": replace(KV8, queries=40, appended=40, fp8="qkv"),
}


# Each of these would compile kernels of its own, so a GPU leaves them to the interpreter.
OWN_KERNELS = (
    ()
    if INTERPRETED
    else ("mla-mixed", "mla-fp8", "sparse-mixed", "sparse-split", "kv8-odd", "fp8-prefill")
)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.variant] * (x in OWN_KERNELS)) for x in SCENARIOS]
)
def test_scenario(target, name):
    check(build_on(target, SCENARIOS[name]))


def test_the_varlen_function_reads_an_fp8_cache(target):
    check(build_on(target, replace(KV8, queries=(1, 0, 21))), through_varlen)


@pytest.mark.needs("latent")
def test_a_bad_index_spoils_its_token_alone(target, unchecked):
    call = build_on(target, SPARSE)
    call["indices"][1, 1] = -1
    good, good_lse = check(call)
    assert not good[1, 1].any() and good_lse[1, :, 1].isneginf().all()
    for bad in (call["k_cache"].shape[:2].numel(), 2**31 - 1, -2, -(2**31)):
        call["indices"][0, 1, 66] = bad
        out = flash_attn_with_kvcache(**call)
        good[0, 1] = nan
        assert_same(out, good)


@pytest.mark.parametrize("name", ["mla-drafts", "kv8-split"])
def test_a_bad_page_spoils_its_sequence(target, unchecked, name):
    call = build_on(target, replace(SCENARIOS[name], lengths=(130, 5)))
    call["block_table"][0, 1] = len(call["k_cache"])
    out = flash_attn_with_kvcache(**call)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.needs("latent")
def test_indices_need_no_lengths_or_table(target):
    call = build_on(target, SPARSE)
    expected = flash_attn_with_kvcache(**call)
    del call["cache_seqlens"], call["block_table"]
    call["k_cache"] = call["k_cache"].flatten(0, 1)[None]
    call["v_cache"] = call["k_cache"][..., :512]
    assert_same(flash_attn_with_kvcache(**call), expected)


@pytest.mark.needs("latent")
def test_an_append_that_does_not_fit_spoils_its_sequence(target, unchecked):
    call = build_on(target, replace(SPARSE, appended=2))
    call["cache_seqlens"][1] = 10**6
    out = flash_attn_with_kvcache(**call)
    assert out[0].isfinite().all() and out[1].isnan().all()


def test_every_code_is_read_exactly(target):
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(2, 1, 1, 128).view(FP8)
    q = torch.zeros(2, 1, 1, 128, dtype=target.dtype, device=target.device)
    codes.view(torch.uint8)[..., 127] = 0  # the two NaNs
    assert_same(flash_attn_func(q, codes, codes), codes.to(q.dtype))
    values = codes.clone()
    values.view(torch.uint8)[..., 127] = 255
    assert flash_attn_func(q, codes, values)[..., 127].isnan().all()


def test_an_append_saturates(target):
    call = build_on(target, replace(KV8, lengths=(0,), appended=1))
    call["v"][..., :2] = torch.tensor([6e4, -6e4])
    out, _ = check(call)
    expected = 448 * call["v_descale"][0, 0].item() * torch.tensor([1.0, -1.0])
    torch.testing.assert_close(out[0, 0, 0, :2].float().cpu(), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bfloat16_queries_keep_their_range(target, size):
    if target.dtype is not torch.bfloat16:
        size = size**0.2
    call = build_on(target, KV8)
    expected = flash_attn_with_kvcache(**call)
    call |= {"q": call["q"] * size, "k_descale": call["k_descale"] / size}
    assert_same(flash_attn_with_kvcache(**call), expected, 0.01)


@pytest.mark.parametrize("hazard", ["mean", "sink", "rising"])
def test_the_fp8_forward_on_long_rows(target, hazard):
    keys = 1 << 17 if target.device == "cuda" else 2048
    q, k, v = (torch.randn(1, n, 1, 128, device=target.device) for n in (64, keys, keys))
    if hazard != "mean":
        q[..., 0] = 8.0
        k[..., 0] = torch.linspace(-40, 40, keys)[:, None] if hazard == "rising" else 0.0
        k[:, 0, :, 0] += 16.0 * (hazard == "sink")
    q, k, v = (x.to(FP8) for x in (q, k, v + 1))
    out, lse = flash_attn_func(q, k, v, return_lse=True)
    oracle.verify(oracle.Results(out, lse), q, k, v, Problem(128**-0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mla-drafts", "sparse", "kv8-split"])
def test_a_graph_replays_with_other_lengths(target, name):
    assert_replays_with_other_lengths(build_on(target, SCENARIOS[name]))


if INTERPRETED:

    @pytest.mark.parametrize("case", catalog.INFERENCE, ids=lambda case: case.name)
    def test_conformance_case(target, case):
        check_case(case.but(dtype=target.dtype), target.backend, backward=False)

    def test_random_calls(target):
        space = draws.Space("triton", (target.dtype,), head_dims=(8, 19, 64), longest=20)
        check_random_calls("triton", "cpu", 4, kinds=(draws.inference,), space=space)
