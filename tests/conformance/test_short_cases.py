"""So many short sequences that NVIDIA's backends give them kernels of their own."""

import pytest
import torch

from conformance import short_cases
from conformance.checks import check_case, load
from flash_attn._verify import cases
from flash_attn._verify.cases import Case

pytestmark = [pytest.mark.gpu, pytest.mark.fused, pytest.mark.variant]


@pytest.mark.parametrize("case", short_cases.CASES + short_cases.MEDIUM, ids=lambda case: case.name)
def test_short_case(backend, device, case):
    check_case(short_cases.crowded(case), backend, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head_dim", [32, 64, 128])
@pytest.mark.parametrize(
    ("length", "alibi"), [(63, "h"), *((x, None) for x in (15, 31, 63, 90, 127, 150, 200, 256))]
)
def test_every_tile(backend, device, length, alibi, head_dim, dtype):
    case = Case("tile", length, head_dim=head_dim, dtype=dtype, alibi=alibi)
    check_case(short_cases.crowded(case), backend, device)


def test_a_bias_of_many_windows_has_the_same_gradient_every_time(backend, device):
    case = Case("windows", 49, batch=512, heads=3, head_dim=32, bias="1hqk", deterministic=True)
    inputs = cases.build(case, device)
    first, *others = (cases.run_backend(load(backend), inputs).dbias for _ in range(5))
    assert all(torch.equal(first, other) for other in others)
