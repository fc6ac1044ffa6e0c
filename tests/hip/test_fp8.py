"""An e4m3 cache with 16-bit queries, which the decode and append kernels take."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch
from conformance import catalog
from conformance.checks import check_case
from inference import test_caches
from inference.test_caches import KV8, SCENARIOS
from serving import calls
from serving.conftest import unchecked  # noqa: F401
from stress import draws, trials

from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn._problem import FP8, descales

test_varlen = test_caches.test_the_varlen_function_reads_an_fp8_cache
test_an_append_saturates = test_caches.test_an_append_saturates
test_bfloat16_queries_keep_their_range = test_caches.test_bfloat16_queries_keep_their_range

CACHES = {name: x for name, x in SCENARIOS.items() if name.startswith("kv8")} | {
    "contiguous": replace(KV8, page_size=None, appended=1, rotary_dim=32),
    "padded": replace(KV8, head_dim=40, value_dim=24, cache_layout="halves"),
    "latent": replace(KV8, head_dim=192, value_dim=128, latent=True, appended=2),
    "options": replace(KV8, queries=5, trees=1, alibi=True, options={"softcap": 5.0}),
    "chunks": replace(KV8, head_dim=256, queries=70, options={"attention_chunk": 50}),
}
GPUS = [
    ("gfx942", torch.bfloat16, 128),
    ("gfx942", torch.float16, 128),
    ("gfx90a", torch.float16, 64),
    ("gfx950", torch.bfloat16, 128),
    ("gfx1100", torch.bfloat16, 128),
    ("gfx1201", torch.float16, 64),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CACHES)
def test_cache(target, name, dtype):
    calls.check(calls.build(CACHES[name], dtype=dtype))


@pytest.mark.parametrize(
    "case", [case for case in catalog.INFERENCE if case.fp8 == "kv"], ids=lambda case: case.name
)
def test_conformance_case(emulated, case):
    check_case(case, "hip", backward=False)


def test_a_bad_page_spoils_its_sequence(target, unchecked):  # noqa: F811
    test_caches.test_a_bad_page_spoils_its_sequence(target, unchecked, "kv8-split")


@pytest.mark.parametrize(("architecture", "dtype", "dim"), GPUS, ids=str)
def test_every_code_is_read_exactly(emulate, emulator, monkeypatch, architecture, dtype, dim):
    emulate(architecture)
    monkeypatch.setattr(emulator, "flushes_subnormals", architecture == "gfx90a")
    # A sequence for each code, beside the largest one.
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1, 1, 1).repeat(1, 1, 1, dim)
    codes[..., ::3] = 0x7E
    q, values = torch.zeros(codes.shape, dtype=dtype), codes.view(FP8)
    out = flash_attn_func(q, torch.zeros_like(values), values, backend="hip")
    calls.assert_same(out, values.to(dtype))


@pytest.mark.parametrize("descale", [1.0, 0.37, 2.0**-9])
def test_an_append_rounds_every_value_as_pytorch_does(target, descale):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 256, 2, 128)
    assert {inf, -inf} <= {*values.flatten().tolist()} and values.isnan().any()
    caches = torch.full((2, *values.shape), nan).to(FP8)
    scale, q = torch.tensor(descale), torch.zeros_like(values[:, :1])
    flash_attn_with_kvcache(
        q, *caches, values, values, cache_seqlens=0, k_descale=scale, v_descale=2 * scale
    )
    for cache, own in zip(caches, (scale, 2 * scale), strict=True):
        calls.assert_same(cache, descales.quantised(values, own))


def fp8_cache(rng, space):
    scenario, layouts, _ = rng.choice((draws.cache, draws.mixed_cache, draws.drafts))(rng, space)
    return draws.Serving(replace(scenario, fp8="kv"), layouts)


def test_random_calls_stay_within_their_buffers(emulated):
    trials.check_random_calls("hip", "cpu", 30, kinds=(fp8_cache,))


def test_fp8_queries_are_left_to_the_next_backend(emulated):
    x = torch.zeros(1, 1, 1, 64).to(FP8)
    with pytest.raises(ValueError, match="not float8_e4m3fn with bfloat16 results"):
        flash_attn_func(x, x, x, backend="hip")
