"""Calls that reach every family of NVIDIA kernels, for compute-sanitizer. Run it by its path.

They have no guards, which would hide a stray access from it.
"""

import pytest
import torch
from conformance.short_cases import PACKED, crowded

from flash_attn._verify.cases import Case

from . import draws
from .trials import check, check_random_calls

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

COMMON = (draws.dense, draws.used_varlen, draws.masked, draws.chunked, draws.fp8_cache)
COMMON += (draws.paged_varlen, draws.mixed_cache, draws.drafts)
DRAWN = [("sm90", kind) for kind in (*COMMON, draws.all_fp8, draws.wide_cache, draws.wide_heads)]
DRAWN += [("sm80", kind) for kind in COMMON]
# What small random calls seldom reach.
CASES = [
    crowded(Case("short", 13, 30, heads=4, kv_heads=2, causal=True), 140),
    crowded(Case("short-bias", 49, heads=3, head_dim=32, bias="1hqk", deterministic=True), 140),
    crowded(PACKED.but(name="short-packed"), 420),
    crowded(Case("medium", 77, 100, head_dim=128), 70),
    crowded(Case("medium-vit", 197), 130),
    Case("single-pass", 300, 1300, head_dim=128, causal=True),
    Case("single-pass-d64", 200, 1100, batch=4, heads=6, kv_heads=2),
    Case("many-tiles", 400, batch=9, heads=8, head_dim=80, causal=True),
    Case("gathered-bias", 200, 391, bias="1hqk"),
    Case("gathered-fp32-bias", 200, 391, bias="bhqk", bias_dtype=torch.float32),
    Case("staged-bias", 200, 392, bias="1hqk", deterministic=True),
    Case("bool-bias", 200, 391, bias="b1qk", bias_dtype=torch.bool, bias_holes=True),
    Case("key-mask", 200, 391, bias="b11k", bias_dtype=torch.bool),
]


@pytest.mark.parametrize(("backend", "kind"), DRAWN, ids=lambda x: getattr(x, "__name__", x))
def test_drawn(backend, kind):
    check_random_calls(backend, "cuda", 8, "sanitized", (kind,), guards=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_listed(case):
    check(draws.Training(case, {}), "sm90", "cuda", guards=False)
