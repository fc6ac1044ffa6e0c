"""The shared conformance cases in Triton's interpreter. test_interpreter.py runs this file."""

import pytest
import torch

from conformance import catalog
from conformance.checks import check_case

# What SMALL leaves to hardware, but takes a path of its own in these kernels.
FROM_STANDARD = {
    "bias-11qk",
    "bias-1hq1-fp32-deterministic-causal",
    "bias-1111",
    "bias-holes-bool-on-bf16",
    "bounds-7-3",
    "gqa-7-1",
    "gqa-few-queries",
    "packed-all-empty",
    "packed-no-keys",
    "packed-no-sequences",
    "segments-sorted-causal",
    "segments-unmatched",
    "sink-no-keys",
    "window-more-queries",
}
BY_NAME = {case.name: case for case in catalog.STANDARD}
SMALL_BY_NAME = {case.name: case for case in catalog.SMALL}
CASES = [
    *catalog.SMALL,
    *(BY_NAME[name] for name in sorted(FROM_STANDARD)),
    SMALL_BY_NAME["all-options"].but(name="all-options-fp32", batch=1, dtype=torch.float32),
    SMALL_BY_NAME["softcap"].but(name="softcap-huge-fp32", softcap=1e4, dtype=torch.float32),
    SMALL_BY_NAME["bias"].but(name="bias-aligned", k_length=72),
    SMALL_BY_NAME["used"].but(name="used-bias", bias="1hqk"),
    SMALL_BY_NAME["plain"].but(name="d200", heads=1, head_dim=200, value_dim=24),
    SMALL_BY_NAME["plain"].but(name="d512", heads=1, head_dim=512, causal=True),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    # The interpreter computes bf16 wrongly.
    check_case(case.but(dtype=torch.float16) if case.dtype == torch.bfloat16 else case, "triton")
