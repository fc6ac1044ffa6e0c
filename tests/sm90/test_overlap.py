"""Backward passes that run beside their helpers, or each other. Only a GPU overlaps them."""

import pytest
import torch
from conformance.checks import check_case, load, poison_free_memory
from cuda_emulator import emulated_sm90

from flash_attn._verify import cases
from flash_attn._verify.cases import Case

SINGLE = Case("", 150, 1100, batch=2, heads=2)
CASES = [
    SINGLE.but(name="d128", head_dim=128, lse_gradient=True),
    SINGLE.but(name="d72-gqa", head_dim=72, value_dim=24, heads=4, kv_heads=2, batch=1),
    SINGLE.but(name="d24", head_dim=24, q_length=1300, k_length=1200, batch=1, causal=True),
    SINGLE.but(name="shared-bias", bias="1hqk", q_length=70, heads=4, kv_heads=2),
    SINGLE.but(name="divided", q_length=1100, batch=1, heads=3, kv_heads=1, causal=True),
    SINGLE.but(name="mask", mask="b1", mask_kind="blocks64"),
    SINGLE.but(name="segments", segments="sorted"),
    SINGLE.but(name="two-passes", deterministic=True, k_length=300, sink=True),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_emulated(case):
    with emulated_sm90() as gpu:
        gpu.multiprocessors = 8
        check_case(case, "sm90")


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_result_is_read_early(case):
    crowded = case.but(batch=12, heads=4 * case.heads, kv_heads=4 * (case.kv_heads or case.heads))
    first = check_case(crowded, "sm90", "cuda")
    inputs = cases.build(crowded, "cuda")
    for _ in range(30):
        poison_free_memory("cuda")
        again = cases.run_backend(load("sm90"), inputs)
        assert torch.equal(again.dk, first.dk) and torch.equal(again.dv, first.dv)
        # Only the order of its sums may differ, which moves a result by one rounding.
        torch.testing.assert_close(again.dq, first.dq, rtol=2**-6, atol=1e-4)
