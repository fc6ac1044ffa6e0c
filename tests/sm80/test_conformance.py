"""The conformance suite on the emulator, through the real binding and the public functions."""

import os

import pytest
import torch
from conformance import catalog, checks
from conformance import test_long_rows as long_rows
from conformance.for_emulators import CASES, FIELD_CASES, LARGE_SCORES, PATTERNED_CALLS
from cuda_emulator import SHARED_BYTES, emulated_sm80, emulated_sm90
from stress import corruption, draws, trials

pytestmark = pytest.mark.sampled(4)

ROOMS = tuple(SHARED_BYTES)
EVERY_CASE_IN_BOTH = os.environ.get("FLASH_TEST_BOTH_ROOMS") == "1"


def runs():
    """Each small case in both rooms. The others, which take a second each, alternate."""
    for index, case in enumerate(CASES):
        both = EVERY_CASE_IN_BOTH or case in catalog.SMALL
        for room in ROOMS if both else [ROOMS[index // 2 % 2]]:
            yield pytest.param(room, case, id=f"{case.name}-{room}")


@pytest.mark.sampled(32)
@pytest.mark.parametrize(("either_room", "case"), list(runs()), indirect=["either_room"])
def test_case(either_room, case):
    checks.check_case(case, "sm80")


@pytest.mark.parametrize("check", checks.PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(either_room, check):
    check("sm80")


@pytest.mark.parametrize("call", FIELD_CASES + PATTERNED_CALLS, ids=lambda call: call[0].__name__)
def test_field_case(emulated, monkeypatch, call):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "sm80")
    test, *arguments = call
    test("sm80", "cpu", *arguments)
    assert emulated.launched


@pytest.mark.parametrize("call", LARGE_SCORES, ids=lambda call: call[0].__name__)
def test_large_scores(emulated, call):
    test, *arguments = call
    test("sm80", "cpu", *arguments)
    assert emulated.launched


@pytest.mark.parametrize(
    ("call", "kernel"),
    [((long_rows.dense, 70, 0), "general"), ((long_rows.paged, 1, 1), "decode")],
    ids=["forward", "decode"],
)
def test_the_legs_of_a_long_row_add_up(emulated, call, kernel):
    """The emulator rounds its sums, so only a GPU shows that the legs are needed."""
    long_rows.check_means("sm80", "cpu", 2**16 + long_rows.PAGE_SIZE, torch.float16, [call])
    assert any(kernel in name for name in emulated.launched)


@pytest.mark.sampled(2)
def test_random_calls_stay_within_their_buffers(either_room):
    trials.check_random_calls("sm80", "cpu", 40, seed=either_room.shared_bytes)
    kinds = (*draws.ENGINES, draws.masked, draws.chunked)
    trials.check_random_calls("sm80", "cpu", 25, either_room.shared_bytes, kinds)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm80", "sm90"])
def test_calls_on_fp8_caches_stay_within_their_buffers(name):
    with emulated_sm90() if name == "sm90" else emulated_sm80("compact"):
        trials.check_random_calls(name, "cpu", 40, kinds=(draws.fp8_cache,))
        corruption.check_corrupt_cache_indices(name, "cpu", 10, fp8="kv")
        corruption.check_corrupt_mixes(name, "cpu", 5, fp8="kv")


@pytest.mark.slow
def test_corrupt_indices_stay_within_their_buffers(emulated):
    corruption.check_corrupt_offsets("sm80", "cpu", 15)
    corruption.check_corrupt_cache_indices("sm80", "cpu", 25)
    corruption.check_corrupt_mixes("sm80", "cpu", 12)
