"""Calls that reach every family of NVIDIA kernels, for compute-sanitizer. Run it by its path.

They have no guards, which would hide a stray access from it.
"""

import pytest
import torch
from conformance.checks import load
from conformance.short_cases import PACKED, crowded
from sm90 import test_long_tiles as long_tiles

from flash_attn._verify import cases
from flash_attn._verify.cases import Case

from . import draws
from .trials import check, check_random_calls, judge

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

DRAWN = [(backend, kind) for backend, kinds in draws.EVERY_KIND.items() for kind in kinds]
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
    Case("fp8-transposed-first", 140, 300, batch=1, heads=32, kv_heads=1, head_dim=128, fp8="qkv"),
    Case("fp8-woven", 140, 1100, batch=9, heads=8, head_dim=128, fp8="qkv"),
    Case("beside-helpers", 130, 1100, batch=8, heads=4, head_dim=128),
    Case("bias-gradient-d256", 70, 200, head_dim=256, bias="11qk"),
    Case("last-wave", 1100, 4200, batch=1, heads=15, kv_heads=1, head_dim=128),
    Case("idle-parts", 1100, batch=1, heads=37, kv_heads=1, causal=True),
    Case("segments", 500, segments="sorted"),
]


@pytest.mark.parametrize(("backend", "kind"), DRAWN, ids=lambda x: getattr(x, "__name__", x))
def test_drawn(backend, kind):
    check_random_calls(backend, "cuda", 8, "sanitized", (kind,), guards=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_listed(case):
    check(draws.Training(case, {}), "sm90", "cuda", guards=False)


def test_long_tiles():
    inputs = long_tiles.build(*long_tiles.CALLS[0], "cuda")
    judge(cases.run_backend(load("sm90"), inputs), *inputs)
