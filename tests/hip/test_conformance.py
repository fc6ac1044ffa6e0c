"""The conformance suite on the emulator, through the real binding and the public functions."""

import pytest
from conformance import catalog, checks
from conformance import test_field_cases as field

CASES = catalog.SMALL + catalog.STANDARD


@pytest.mark.parametrize(
    "case", [case for case in CASES if not (case.bias or case.segments)], ids=lambda case: case.name
)
def test_case(emulated, case):
    checks.check_case(case, "hip")


@pytest.mark.parametrize("check", checks.PROBLEM_CHECKS, ids=lambda check: check.__name__)
def test_contract(emulated, check):
    check("hip")


FIELD_CASES = [
    (field.test_rows_without_keys, 2, 3),
    (field.test_rows_without_keys, 0, 5),
    (field.test_tokens_before_the_first_offset,),
    (field.test_wrong_max_seqlen, 128),
    (field.test_huge_inputs, 1, 1, 64),
    (field.test_huge_inputs, 256, -1, 128),
    (field.test_huge_inputs_have_finite_gradients,),
    (field.test_scale_of_zero_or_below,),
    (field.test_strided_output_gradient, "transposed"),
    (field.test_strided_output_gradient, "sliced"),
    (field.test_strided_output_gradient, "expanded"),
    (field.test_misaligned_views, "offset"),
    (field.test_misaligned_views, "narrowed"),
    (field.test_recomputation_keeps_the_mask, "non-reentrant", 1.0),
]


@pytest.mark.parametrize("call", FIELD_CASES, ids=lambda call: call[0].__name__)
def test_field_case(emulated, emulator, monkeypatch, call):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "hip")
    test, *arguments = call
    before = emulator.launches
    test("hip", "cpu", *arguments)
    assert emulator.launches > before
