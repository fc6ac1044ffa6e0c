"""The conformance suite on the emulator, through the real binding and the public functions."""

import os

import pytest
from conformance import catalog, checks
from conformance.for_emulators import FIELD_CASES
from cuda_emulator import SHARED_BYTES
from stress import corruption, trials

ROOMS = tuple(SHARED_BYTES)
EVERY_CASE_IN_BOTH = os.environ.get("FLASH_TEST_BOTH_ROOMS") == "1"


def runs():
    """Each small case in both rooms. The others, which take a second each, alternate."""
    for index, case in enumerate(catalog.SMALL + catalog.STANDARD):
        both = EVERY_CASE_IN_BOTH or case in catalog.SMALL
        for room in ROOMS if both else [ROOMS[index // 2 % 2]]:
            yield pytest.param(room, case, id=f"{case.name}-{room}")


@pytest.mark.parametrize(("either_room", "case"), list(runs()), indirect=["either_room"])
def test_case(either_room, case):
    checks.check_case(case, "sm80")


@pytest.mark.parametrize("check", checks.PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(either_room, check):
    check("sm80")


@pytest.mark.parametrize("call", FIELD_CASES, ids=lambda call: call[0].__name__)
def test_field_case(emulated, monkeypatch, call):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "sm80")
    test, *arguments = call
    test("sm80", "cpu", *arguments)
    assert emulated.launched


def test_random_calls_stay_within_their_buffers(either_room):
    trials.check_random_calls("sm80", "cpu", 40, seed=either_room.shared_bytes)


def test_corrupt_indices_stay_within_their_buffers(emulated):
    corruption.check_corrupt_offsets("sm80", "cpu", 15)
    corruption.check_corrupt_cache_indices("sm80", "cpu", 25)
