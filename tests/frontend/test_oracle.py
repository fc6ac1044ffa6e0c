"""The oracle agrees with PyTorch's attention, and its rule catches small faults."""

import pytest
import torch
from conformance import catalog
from torch.nn.functional import scaled_dot_product_attention

from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import tiled


def test_agrees_with_pytorch():
    case = Case("sdpa", 9, 13, heads=4, kv_heads=2, window=(5, 1), alibi="bh", bias="1hqk")
    q, k, v, problem, dout, _ = inputs = cases.build(case.but(dtype=torch.float64))
    leaves = [x.clone().requires_grad_() for x in (q, k, v, problem.bias)]
    diagonal, j = torch.arange(9)[:, None] + 4, torch.arange(13)
    mask = leaves[3] - problem.alibi_slopes.double()[..., None, None] * (diagonal - j).abs()
    mask = mask.masked_fill((j < diagonal - 5) | (j > diagonal + 1), -torch.inf)
    heads_first = (x.transpose(1, 2) for x in leaves[:3])
    out = scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
    exact = oracle.reference(*inputs)
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out, leaves, dout)], [exact.out, *exact[2:6]]
    )


def test_softcap_and_sink_by_hand():
    q, k, v = (torch.full((1, 1, 1, 1), x, dtype=torch.float64) for x in (2.0, 3.0, 5.0))
    problem = oracle.Problem(0.5, softcap=2.0, sink=torch.tensor([1.0]))
    score = 2 * torch.tensor(1.5, dtype=torch.float64).tanh()
    out, lse = oracle.reference(q, k, v, problem)[:2]
    assert lse.item() == pytest.approx((score.exp() + torch.e).log().item())
    assert out.item() == pytest.approx(5 * (score - 1).sigmoid().item())


@pytest.mark.parametrize("name", ["all-options", "packed-all-options"])
def test_sampled_rows(name):
    case = next(case for case in catalog.SMALL if case.name == name)
    inputs, rows = cases.build(case), torch.tensor([69, 0, 21])
    others = torch.ones(inputs.q.shape[-3], dtype=torch.bool).index_fill_(0, rows, False)
    inputs.dout[..., others, :, :] = 0
    inputs.dlse[..., others] = 0
    results = cases.run_backend(tiled, inputs)
    oracle.verify(results, *inputs, rows=rows)
    results.out[..., 21, 0, 0] += 0.5
    assert [c.name for c in oracle.compare(results, *inputs, rows=rows) if not c.ok] == ["out"]


@pytest.mark.parametrize(
    "fault", [lambda x: x * 1.1, lambda x: x * torch.nan, lambda x: x[:1, None]]
)
def test_each_result_is_judged(fault):
    inputs = cases.build(Case("faults", **catalog.DENSE_OPTIONS))
    results = cases.run_backend(tiled, inputs)
    assert all(comparison.ok for comparison in oracle.compare(results, *inputs))
    comparisons = oracle.compare(oracle.Results(*map(fault, results)), *inputs)
    assert [c.name for c in comparisons if not c.ok] == list(results._fields)


def test_one_key_too_many_is_noticed():
    inputs = cases.build(Case("edge", 333, 401, window=(200, 0)))
    wider = inputs._replace(problem=inputs.problem._replace(lower=-201))
    with pytest.raises(AssertionError, match="out is off by"):
        oracle.verify(cases.run_backend(tiled, wider), *inputs)


def test_case_names_are_unique():
    names = [c.name for c in catalog.SMALL + catalog.STANDARD + catalog.LARGE + catalog.WIDE]
    names += [c.name for c in catalog.PATTERNED]
    assert len(set(names)) == len(names)
