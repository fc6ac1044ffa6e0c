"""The conformance suite on the emulator, through the real binding and the public functions."""

import pytest
from conformance import checks
from conformance.for_emulators import CASES, FIELD_CASES, PATTERNED_CALLS

pytestmark = pytest.mark.sampled(4)


@pytest.mark.sampled(24)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(emulated, case):
    checks.check_case(case, "hip")


@pytest.mark.parametrize("check", checks.PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(emulated, check):
    check("hip")


@pytest.mark.parametrize("call", FIELD_CASES + PATTERNED_CALLS, ids=lambda call: call[0].__name__)
def test_field_case(emulated, emulator, monkeypatch, call):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "hip")
    test, *arguments = call
    before = emulator.launches
    test("hip", "cpu", *arguments)
    assert emulator.launches > before
