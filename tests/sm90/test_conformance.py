"""The conformance suite on the emulator, through the real binding and the public functions."""

import pytest
from conformance import checks
from conformance.for_emulators import CASES, FIELD_CASES, LARGE_SCORES, PATTERNED_CALLS
from masking import test_calls as masking
from stress import corruption, draws, trials

pytestmark = pytest.mark.sampled(4)


@pytest.mark.sampled(24)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(emulated, case):
    checks.check_case(case, "sm90")


@pytest.mark.parametrize("check", checks.PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(emulated, check):
    check("sm90")


@pytest.mark.parametrize("call", FIELD_CASES + PATTERNED_CALLS, ids=lambda call: call[0].__name__)
def test_field_case(emulated, monkeypatch, call):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "sm90")
    test, *arguments = call
    test("sm90", "cpu", *arguments)
    assert emulated.launched


@pytest.mark.parametrize("call", LARGE_SCORES, ids=lambda call: call[0].__name__)
def test_large_scores(emulated, call):
    test, *arguments = call
    test("sm90", "cpu", *arguments)
    assert emulated.launched


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_random_calls_stay_within_their_buffers(emulated, is_reversed):
    emulated.reversed = is_reversed
    trials.check_random_calls("sm90", "cpu", 40, seed=is_reversed)
    kinds = (*draws.ENGINES, draws.masked, draws.chunked)
    trials.check_random_calls("sm90", "cpu", 25, is_reversed, kinds)


def test_a_bad_block_index_spoils_its_own_rows(emulated, monkeypatch):
    masking.test_a_bad_block_index_spoils_its_own_rows("sm90", "cpu", monkeypatch)


def test_corrupt_indices_stay_within_their_buffers(emulated):
    corruption.check_corrupt_offsets("sm90", "cpu", 15)
    corruption.check_corrupt_cache_indices("sm90", "cpu", 25)
    corruption.check_corrupt_mixes("sm90", "cpu", 12)
