"""Rows whose LSE cannot hold the logarithm of their number of keys, on the model."""

import pytest
import torch
from frontend import test_coarse_lse as shared

from flash_attn._problem import Gradients, Problem
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import neuron


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 4096), (torch.float32, -256)])
def test_large_equal_scores_share_the_gradient(launches, dtype, factor):
    shared.test_large_equal_scores_share_the_gradient("neuron", "cpu", dtype, factor)


@pytest.mark.parametrize(
    ("lowest", "learned"), [(-1e9, True), (-1e30, False), (torch.finfo(torch.float32).min, True)]
)
def test_rows_hidden_by_a_finite_bias_have_eager_gradients(launches, lowest, learned):
    shared.test_rows_hidden_by_a_finite_bias_have_eager_gradients("neuron", "cpu", lowest, learned)


def test_one_coarse_row_over_several_steps_with_a_sink_and_dropout(launches):
    case = Case("", 20, 2700, batch=1, heads=1, head_dim=8, causal=True, dropout_p=0.2)
    inputs, low = cases.build(case), -(2.0**30)
    # With a query of zeros, fp32 and the oracle agree on the row's scores.
    inputs.q[:, -1], bias = 0, torch.zeros(1, 1, 20, 2700)
    bias[:, :, -1] = low
    problem = inputs.problem._replace(bias=bias, sink=torch.tensor([low]))
    inputs = inputs._replace(problem=problem)
    oracle.verify(cases.run_backend(neuron, inputs)._replace(dsink=None), *inputs)


def test_a_coarse_lse_of_more_keys_is_still_trusted(launches):
    q, k, v, dout = torch.randn(4, 1, 20, 1, 8)
    shard, found = (q, k[:, :9], v[:, :9]), []
    for problem in (Problem(0.3, bias=torch.full((1, 1, 1, 1), 2000.0)), Problem(0.3)):
        out, lse = cases.run_forward(neuron, q, k, v, problem)
        found.append(Gradients(*map(torch.empty_like, shard)))
        neuron.backward(dout, None, *shard, out, lse, problem, torch.empty_like(lse), found[-1])
    torch.testing.assert_close(found[0][:3], found[1][:3], atol=2e-3, rtol=0)
