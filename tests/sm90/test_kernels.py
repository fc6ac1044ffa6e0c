"""What is particular to the sm90 kernels: their choice of passes, orders and routes."""

import re

import pytest
import torch
from conformance.checks import check_case, check_usual_errors

from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends.native import binding, nvidia

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

_LONG = Case("", (2500, 0, 1, 3333, 1290), heads=4, kv_heads=2, head_dim=128, spare_tokens=3)
# Without score options, the single-pass backward starts above 8 keys a query for each channel.
SINGLE_PASS = [
    _LONG.but(name="packed", causal=True),
    _LONG.but(name="packed-used", q_used=(2400, 0, 0, 3333, 7), k_used=(129, 0, 1, 3000, 1290)),
    _LONG.but(name="packed-window-fp16", window=(1100, 40), head_dim=80, dtype=torch.float16),
    _LONG.but(name="packed-d64", causal=True, head_dim=64),
    _LONG.but(name="packed-window-d40", window=(600, 3), head_dim=40, dtype=torch.float16),
    Case("summed-on-chip", 200, 1300, batch=5, heads=16, kv_heads=8, head_dim=128),
    Case("window", 3000, batch=1, heads=8, kv_heads=2, head_dim=128, window=(1200, 0)),
    Case("one-step-tiles", 37, 3000, batch=4, heads=6, head_dim=128),
    Case("one-step-tiles-d64", 128, 3000, batch=4, heads=6, dtype=torch.float16),
    Case("two-step-tiles", 65, 3000, batch=4, heads=6, head_dim=128, lse_gradient=True),
    Case("keyless-rows", 2700, 2300, batch=1, head_dim=128, causal=True),
    Case("keyless-rows-d64", 1500, 1300, batch=1, causal=True),
    Case("tiny-scale", 200, 1100, scale=1e-15),
]


def launched_kernels(case):
    inputs = cases.build(case, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        cases.run_backend(nvidia.sm90, inputs)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "flash::" in event.name]


@pytest.mark.parametrize("case", SINGLE_PASS, ids=lambda case: case.name)
def test_single_pass(case):
    check_case(case, "sm90", "cuda")
    assert any("round_query_sums" in name for name in launched_kernels(case))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shift", [900, -900, 3000])
def test_shifting_all_logits_leaves_dv_alone(head_dim, deterministic, shift):
    """The products subtract the LSE, which 16 bits would miss by 1% at these sizes."""
    case = Case("shift", 300, 1200, head_dim=head_dim, scale=0.125, deterministic=deterministic)
    inputs = cases.build(case, "cuda")
    inputs.k[..., 0] = 8

    def dv(first_channel):
        inputs.q[..., 0] = first_channel
        return cases.run_backend(nvidia.sm90, inputs).dv.float()

    plain = dv(0)
    assert (dv(shift) - plain).norm() < 4e-3 * plain.norm()


def test_short_sequences_need_no_sums_and_no_schedule():
    """As long as their tiles fill one wave, and are too many to gain by division."""
    names = launched_kernels(Case("short", 512, batch=4, heads=8, head_dim=128, causal=True))
    kernels = [re.search(r"(\w+)_kernel", name)[1] for name in names]
    assert sorted(kernels) == ["backward", "backward", "forward", "residue"]


def test_streams_that_outgrow_l2():
    case = Case("chunks", 5000, batch=3, heads=32, kv_heads=4, head_dim=128, causal=True)
    inputs = cases.build(case, "cuda")
    rows = torch.arange(7, 5000, 97, device="cuda")
    dout = torch.zeros_like(inputs.dout)
    dout[:, rows] = inputs.dout[:, rows]
    inputs = inputs._replace(dout=dout)
    oracle.verify(cases.run_backend(nvidia.sm90, inputs), *inputs, rows=rows)


@pytest.mark.parametrize("deterministic", [False, True])
def test_error_is_within_five_percent_of_other_libraries(deterministic):
    case = Case("l2", 4096, batch=1, heads=8, head_dim=128, causal=True)
    inputs = cases.build(case.but(deterministic=deterministic), "cuda")
    check_usual_errors(cases.run_backend(nvidia.sm90, inputs), inputs)


@pytest.mark.parametrize("options", [{}, {"bias": "1hqk", "dropout_p": 0.1, "segments": "sorted"}])
def test_torch_without_the_exchange_api(monkeypatch, options):
    monkeypatch.setattr(nvidia.sm90, "functions", binding.ThroughCapsules(nvidia.sm90.module))
    case = Case("capsules", 300, causal=True, **options)
    with torch.cuda.stream(torch.cuda.Stream()):
        check_case(case, "sm90", "cuda")
