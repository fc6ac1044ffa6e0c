"""Which kernels a call gets, and that every route gives the oracle's results."""

import pytest
import torch
from conformance import checks

from flash_attn._verify import cases, oracle

CASE = cases.Case("route", 150, 170, batch=1, kv_heads=1, causal=True)
REFINE = "refine_lse_bfloat16"
SINGLE_PASS = [REFINE, "begin_backward_bfloat16", "dqkv_bf16_d64_plain", "finish_backward_bfloat16"]


def names(variant, dim=64, forward=None):
    backward = (f"{computes}_bf16_d{dim}_{variant}" for computes in ("dq", "dkv"))
    return [f"forward_bf16_d{dim}_{forward or variant}", REFINE, *backward]


def route(backend, emulator, inputs):
    emulator.take_launched()
    oracle.verify(cases.run_backend(backend, inputs), *inputs)
    return emulator.take_launched()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"sink": True}, ["forward_bf16_d64_plain", *SINGLE_PASS]),
        ({"deterministic": True}, names("plain")),
        ({"scale": -0.1}, names("general")),
        ({"bias": "1hqk"}, names("general")),
        ({"head_dim": 136}, names("general", 192, forward="plain")),
    ],
    ids=str,
)
def test_options_choose_the_kernels(emulated, emulator, changes, expected):
    assert route(emulated, emulator, cases.build(CASE.but(**changes))) == expected


@pytest.mark.parametrize("stride", [0, 8])
def test_overlapping_rows_are_not_streamed_as_a_buffer(emulated, emulator, stride):
    inputs = cases.build(CASE)
    v, dout = (x.as_strided(x.shape, (0, stride, 64, 1)) for x in (inputs.v, inputs.dout))
    assert route(emulated, emulator, inputs._replace(v=v, dout=dout)) == names("general")


@pytest.mark.parametrize(
    ("bias", "deterministic", "turns"),
    [
        ("11qk", False, 1),
        ("11qk", True, 6),
        ("1hqk", True, 3),
        ("b1qk", True, 2),
        ("111k", True, 1),
    ],
)
def test_sharers_of_a_bias_take_turns_if_order_matters(
    emulated, emulator, bias, deterministic, turns
):
    case = cases.Case("turns", 40, batch=3, heads=4, kv_heads=2, deterministic=deterministic)
    launched = route(emulated, emulator, cases.build(case.but(bias=bias)))
    assert launched.count("dkv_bf16_d64_general") == turns


@pytest.mark.parametrize("bias", ["bhq1", "1111"])
def test_gradient_of_a_bias_that_all_keys_share(emulated, bias):
    """PyTorch's front end derives it from delta instead, but JAX's asks the kernels."""
    inputs = cases.build(CASE.but(bias=bias, bias_dtype=torch.float32, lse_gradient=True))
    q, k, v, problem, dout, dlse = inputs
    out, lse = cases.run_forward(emulated, q, k, v, problem)
    gradients = checks.Gradients(*map(torch.empty_like, (q, k, v, problem.bias)))
    emulated.backward(dout, dlse, q, k, v, out, lse, problem, torch.empty_like(lse), gradients)
    exact = oracle.reference(*inputs).dbias
    assert (gradients.dbias - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("heads", "kv_heads"), [(20, 20), (22, 11)])
def test_every_section_of_heads_is_computed(emulated, emulator, monkeypatch, heads, kv_heads):
    monkeypatch.setattr(emulator, "compute_units", 1)
    checks.check_case(cases.Case("sections", 130, 9, 2, heads, kv_heads, 8), "hip")


def test_segments_skip_the_tiles_of_other_documents(emulated, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "counts_conflicts", 1)
    inputs = cases.build(cases.Case("documents", 512, batch=1, heads=1, segments="sorted"))

    def lds_traffic(documents):
        ids = torch.arange(512)[None] * documents // 512
        problem = inputs.problem._replace(segment_ids_q=ids, segment_ids_k=ids)
        before = emulator.lds_phases
        route(emulated, emulator, inputs._replace(problem=problem))
        return emulator.lds_phases - before

    assert lds_traffic(4) < 0.3 * lds_traffic(1)
