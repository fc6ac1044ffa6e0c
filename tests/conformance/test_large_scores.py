"""Rows whose LSE is too large to hold the logarithm of their number of keys."""

import pytest
import torch

from conformance.checks import load
from flash_attn import flash_attn_with_kvcache
from flash_attn._problem import Gradients
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn._verify.oracle import Results

EQUAL_SCORES = [
    (Case("dense", 50, batch=1), 4096),
    (Case("negative", 150, batch=1, heads=1, causal=True), -4096),
    (Case("packed", (70, 9), kv_heads=1, window=(40, 3), dtype=torch.float16), 256),
]


def with_equal_scores(case, factor, device):
    """Small integers make every product exact, so the scores are equal in any order of sums."""
    inputs = cases.build(case, device)
    x = torch.arange(case.head_dim, device=device) % 3 + 1
    inputs.q.copy_(x * factor)
    inputs.k.copy_(x * abs(factor))
    return inputs


def verify_as_if_scores_were_zero(results, inputs):
    oracle.verify(results, inputs.q * 0, inputs.k * 0, *inputs[2:])


@pytest.mark.parametrize(("case", "factor"), EQUAL_SCORES, ids=lambda x: getattr(x, "name", x))
def test_equal_scores_share_the_gradient(backend, device, case, factor):
    results, inputs = cases.run_public(case, with_equal_scores(case, factor, device), backend)
    verify_as_if_scores_were_zero(Results(results.out, dv=results.dv), inputs)


def test_equal_scores_of_inexact_products_share_the_gradient(backend, device):
    """Every pass must then sum a score's products in the same order."""
    case = Case("inexact", 50, batch=1)
    inputs = cases.build(case, device)
    x = inputs.q[0, 0, 0] * 3000
    inputs.q.copy_(x)
    inputs.k.copy_(x)
    results, inputs = cases.run_public(case, inputs, backend)
    verify_as_if_scores_were_zero(Results(results.out, dv=results.dv), inputs)


@pytest.mark.needs("num_splits")
def test_pieces_of_equal_scores_weigh_by_their_keys(backend, device):
    inputs = with_equal_scores(Case("pieces", 1, 530, batch=1, kv_heads=1), 4096, device)
    inputs.v[:, 400:] += 4
    out = flash_attn_with_kvcache(*inputs[:3], num_splits=2, backend=backend)
    verify_as_if_scores_were_zero(Results(out), inputs)


@pytest.mark.parametrize("lowest", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_rows_hidden_by_a_finite_bias_have_eager_gradients(backend, device, lowest):
    """Their scores vanish in the bias in fp32, so that is the reference, and not float64."""
    case = Case("padded", 48, kv_heads=1, bias="b1qk", bias_dtype=torch.float32)
    inputs = cases.build(case, device)
    visible = torch.ones(2, 1, 48, 48, dtype=torch.bool, device=device).tril()
    visible[0, ..., :5] = False
    inputs.problem.bias.masked_fill_(~visible, lowest)
    found, _ = cases.run_public(case, inputs, backend)
    eager, plain = (oracle.reference(*inputs, dtype=x) for x in (torch.float32, inputs.q.dtype))
    for name in ("out", "dq", "dk", "dv", "dbias"):
        ours, exact, rounded = (getattr(x, name).float() for x in (found, eager, plain))
        assert (ours - exact).abs().max() <= 3 * (rounded - exact).abs().max(), name


def test_a_large_lse_of_more_keys_is_trusted(backend, device):
    """As a ring's steps are given it. A bias that all keys share changes no gradient."""
    case = Case("shard", 48, batch=1, bias="11qk", bias_dtype=torch.float32)
    q, k, v, problem, dout, _ = inputs = cases.build(case, device)
    problem.bias.fill_(2000.0)
    out, lse = cases.run_forward(load(backend), q, k, v, problem)
    shard, problem = (q, k[:, :24], v[:, :24]), problem._replace(bias=problem.bias[..., :24])
    gradients = Gradients(*(x.new_empty(x.shape) for x in shard))
    load(backend).backward(dout, None, *shard, out, lse, problem, torch.empty_like(lse), gradients)
    exact = oracle.reference(*inputs)
    for found, expected in ((gradients.dk, exact.dk[:, :24]), (gradients.dv, exact.dv[:, :24])):
        assert (found - expected).norm() <= torch.finfo(q.dtype).eps * expected.norm()
