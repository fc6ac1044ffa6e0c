"""The Triton kernels that complete PyTorch's backward, on a GPU or in the interpreter."""

import pytest
import torch
from conformance.checks import load
from conformance.test_large_scores import verify_as_if_scores_were_zero, with_equal_scores

from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results

FP16 = Case("equal", 50, batch=1, kv_heads=1, dtype=torch.float16)


@pytest.mark.parametrize(
    ("case", "factor"),
    [
        (FP16, 256),
        (FP16.but(causal=True, q_length=70, k_length=50), -256),
        (FP16.but(causal=True, k_length=70, dtype=torch.float32, head_dim=20, scale=0.25), 1024),
    ],
)
def test_equal_scores_share_the_gradient(place_with_triton, kernel, case, factor):
    inputs = with_equal_scores(case, factor, place_with_triton)
    results, inputs = cases.run_public(case, inputs, "aten")
    verify_as_if_scores_were_zero(Results(results.out, dv=results.dv), inputs)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("score", [-200, 200])
def test_rows_whose_scores_are_all_far_from_zero(place_with_triton, kernel, score, causal):
    """A kernel that gives keys beyond the last a score of 0 would overflow."""
    case = FP16.but(causal=causal)
    inputs = cases.build(case, place_with_triton)
    inputs.q[..., 0], inputs.k[..., 0] = score / 2, 16
    oracle.verify(cases.run_public(case, inputs, "aten")[0], *inputs)


def test_an_ordinary_call_keeps_pytorchs_gradients_and_gets_delta(place_with_triton, monkeypatch):
    from flash_attn.backends.aten import efficient_kernel

    def marked(dout, q, k, v, *_):
        return [torch.full_like(x, 7.0) for x in (q, k, v)]

    monkeypatch.setattr(efficient_kernel, "backward", marked)
    case = Case("kept", 37, 50, heads=3, value_dim=40, causal=True, dtype=torch.float16)
    q, k, v, problem, dout, _ = cases.build(case, place_with_triton)
    out, lse = cases.run_forward(load("aten"), q, k, v, problem)
    delta = torch.full_like(lse, torch.nan)
    gradients = load("aten").differentiate(dout, q, k, v, out, lse, problem, delta)
    assert all(x.eq(7).all() for x in gradients[:3])
    torch.testing.assert_close(delta, (dout.float() * out).sum(3).mT)
