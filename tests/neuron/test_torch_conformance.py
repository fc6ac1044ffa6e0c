import pytest
import torch
from conformance.checks import PROBLEM_CHECKS, check_case
from stress.trials import judge

from flash_attn._verify import cases, oracle

from .cases import BOTH_FRONT_ENDS, PACKED_ACROSS_TILES, TILE_EDGES

pytestmark = pytest.mark.sampled(6)


@pytest.mark.parametrize("case", BOTH_FRONT_ENDS + TILE_EDGES, ids=lambda case: case.name)
def test_case(launches, case):
    results = check_case(case, "neuron")
    expected = ["forward", "backward"] if results.dk.numel() else ["forward"] * case.sink
    has_queries = results.dq.numel() and case.q_length != ()
    assert [name for name, _ in launches] == (expected if has_queries else [])


def test_packed_across_tiles(launches):
    """One head's sink gradient is one number, so the rule for tiny results applies to it.

    Its error is that of the rounded `out`, from which it must follow almost exactly.
    """
    inputs = cases.build(PACKED_ACROSS_TILES)
    torch.manual_seed(0)
    results, inputs = cases.run_public(PACKED_ACROSS_TILES, inputs, "neuron")
    oracle.verify(results._replace(dsink=None), *inputs)
    judge(oracle.Results(out=results.out, dsink=results.dsink), *inputs)
    delta = (inputs.dout.double() * results.out).sum(-1).mT - inputs.dlse
    shares = (inputs.problem.sink - oracle.reference(*inputs[:4]).lse).exp()
    assert results.dsink.item() == pytest.approx(-(shares * delta).sum().item(), abs=1e-4)


@pytest.mark.parametrize("check", PROBLEM_CHECKS)
def test_contract(launches, check):
    check("neuron")
    assert launches
