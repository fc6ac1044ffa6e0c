import pytest
from conformance.checks import PROBLEM_CHECKS, check_case

from .cases import BOTH_FRONT_ENDS, TILE_EDGES


@pytest.mark.parametrize("case", BOTH_FRONT_ENDS + TILE_EDGES, ids=lambda case: case.name)
def test_case(launches, case):
    results = check_case(case, "neuron")
    has_work = results.dq.numel() and results.dk.numel() and case.q_length != ()
    assert [direction for direction, _ in launches] == (["forward", "backward"] if has_work else [])


@pytest.mark.parametrize("check", PROBLEM_CHECKS)
def test_contract(launches, check):
    check("neuron")
    assert launches
