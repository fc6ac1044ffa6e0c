"""An e4m3 cache with 16-bit queries, which the decode and append kernels take."""

from dataclasses import replace

import pytest
import torch
from conformance import catalog
from conformance.checks import check_case
from inference import test_caches
from serving import calls, test_fp8_cache
from serving.conftest import unchecked  # noqa: F401
from stress import draws, trials

from flash_attn import flash_attn_func
from flash_attn._problem import FP8

pytestmark = pytest.mark.sampled(4)

test_varlen = test_caches.test_the_varlen_function_reads_an_fp8_cache
test_an_append_saturates = test_caches.test_an_append_saturates
test_bfloat16_queries_keep_their_range = test_caches.test_bfloat16_queries_keep_their_range
test_cache = test_fp8_cache.test_cache
test_a_bad_page_spoils_its_sequence = test_fp8_cache.test_a_bad_page_spoils_its_sequence
test_rounding = test_fp8_cache.test_an_append_rounds_every_value_as_pytorch_does
test_rotated_keys = test_fp8_cache.test_rotated_keys_have_the_bits_of_the_portable_append

GPUS = [
    ("gfx942", torch.bfloat16, 128),
    ("gfx942", torch.float16, 128),
    ("gfx90a", torch.float16, 64),
    ("gfx950", torch.bfloat16, 128),
    ("gfx1100", torch.bfloat16, 128),
    ("gfx1201", torch.float16, 64),
]


@pytest.mark.parametrize(
    "case", [case for case in catalog.INFERENCE if case.fp8 == "kv"], ids=lambda case: case.name
)
def test_conformance_case(emulated, case):
    check_case(case, "hip", backward=False)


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


def fp8_cache(rng, space):
    scenario, layouts, _ = rng.choice((draws.cache, draws.mixed_cache, draws.drafts))(rng, space)
    return draws.Serving(replace(scenario, fp8="kv"), layouts)


def test_random_calls_stay_within_their_buffers(emulated):
    trials.check_random_calls("hip", "cpu", 30, kinds=(fp8_cache,))


def test_fp8_queries_are_left_to_the_next_backend(emulated):
    x = torch.zeros(1, 1, 1, 64).to(FP8)
    with pytest.raises(ValueError, match="not float8_e4m3fn with bfloat16 results"):
        flash_attn_func(x, x, x, backend="hip")
