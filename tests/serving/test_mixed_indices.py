"""Bad indices in a packed call: an error where they are checked, else NaN and no stray write."""

import dataclasses

import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

from .calls import (
    POSITIONS,
    Scenario,
    assert_refused_before_any_write,
    assert_same,
    build,
    build_on,
    check,
    copy_of,
    rows_of,
)

pytestmark = pytest.mark.sampled(4)

PAGED = Scenario(
    "", (40, 33, 16), (1, 3, 70), 1, page_size=16, rotary_dim=32, options={"causal": True}
)
PAGED = dataclasses.replace(PAGED, spare_rows=(2, 2))
PLACED = dataclasses.replace(PAGED, positions=True)
DENSE = dataclasses.replace(PAGED, page_size=None, shuffled_rows=True, leftpad=(0, 4, 0))
DRAFTS = dataclasses.replace(PLACED, queries=3, appended=3)
HUGE = 2**31 - 1

# (scenario, the sequence that it spoils, argument, entry, value). The last one is a prompt.
FAULTS = {
    "negative-length": (PAGED, 1, "cache_seqlens", 1, -1),
    "huge-length": (PAGED, 0, "cache_seqlens", 0, HUGE),
    "no-room-for-the-prompt": (PLACED, 2, "cache_seqlens", 2, 27),
    "past-the-rotary-tables": (PAGED, 2, "cache_seqlens", 2, 22),
    "negative-position": (PLACED, 1, "rotary_positions", 5, -1),
    "one-position-of-the-prompt": (PLACED, 2, "rotary_positions", 72, POSITIONS),
    "position-of-a-draft": (DRAFTS, 1, "rotary_positions", (1, 2), HUGE),
    "page": (PAGED, 1, "block_table", (1, 2), -1),
    "row-of-the-prompt": (DENSE, 2, "cache_batch_idx", 2, 5),
    "leftpad": (DENSE, 1, "cache_leftpad", 1, 34),
}
faults = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
BAD_OFFSETS = [(2, 6, 3, 76), (2, 3, 6, 79), (-1, 3, 6, 76), (2, HUGE, -HUGE, 76)]


def as_padding(call, sequence):
    """A copy of the call, in which this sequence only pads the batch."""
    padded = copy_of(call)
    padded["cache_seqlens"][sequence] = -len(call["k"][rows_of(call, sequence)])
    if "cache_leftpad" in call:
        padded["cache_leftpad"][sequence] = 0
    return padded


@faults
def test_bad_index_harms_no_other_sequence(target, unchecked, fault):
    scenario, sequence, name, entry, value = fault
    call = build_on(target, scenario)
    others, rows = as_padding(call, sequence), rows_of(call, sequence)
    expected, _ = check(others)
    call[name][entry] = value
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert out[rows].isnan().all() and lse.mT[rows].isnan().all()
    out[rows] = lse.mT[rows] = 0
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=0)
    assert not lse.isnan().any()
    for cache in ("k_cache", "v_cache"):
        assert_same(call[cache], others[cache])


@faults
def test_checked_index_of_a_mix_raises_before_any_write(fault):
    scenario, _, name, entry, value = fault
    call = build(scenario)
    call[name][entry] = value
    assert_refused_before_any_write(call, rf"{name}\[{str(entry).strip('()')}\] is {value}")


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_bad_offsets_append_nothing(target, unchecked, offsets):
    call = build_on(target, PLACED)
    call["rotary_positions"].fill_(1)
    call["cu_seqlens_q"].copy_(torch.tensor(offsets))
    before = copy_of(call)
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert out.isnan().all() and lse.isnan().all()
    assert_same(call, before)


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_checked_offsets_raise_before_any_write(offsets):
    call = build(PAGED) | {"cu_seqlens_q": torch.tensor(offsets)}
    assert_refused_before_any_write(call, r"cu_seqlens_q\[\d\] is")


@pytest.mark.parametrize("value", [-1, 21, HUGE])
@pytest.mark.parametrize("name", ["seqused_q", "seqused_k"])
def test_bad_used_length_harms_no_other_sequence(target, unchecked, name, value):
    q, k, v = torch.randn(3, 93, 2, 64).to(target.device, target.dtype)
    starts = torch.tensor([0, 3, 23, 93], device=q.device)
    used = starts.diff()
    used[1] = value
    out = flash_attn_varlen_func(q, k, v, starts, starts, 70, 70, **{name: used})
    expected = flash_attn_varlen_func(q, k, v, starts, starts, 70, 70)
    expected[3:23] = torch.nan
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=0, equal_nan=True)


def test_padding_may_have_any_pages_and_positions(target, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    call = as_padding(build_on(target, PLACED), 1)
    rows = rows_of(call, 1)
    call["block_table"][1] = call["rotary_positions"][rows] = -1
    out, lse = check(call)
    assert not out[rows].any() and (lse[:, rows] == -torch.inf).all()


def test_a_sequence_without_tokens_needs_no_position(target, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    call = build_on(target, dataclasses.replace(PAGED, lengths=(4, 5, 90), queries=(1, 3, 0)))
    check(call | {name: call[name][:8] for name in ("rotary_cos", "rotary_sin")})


def test_a_bad_sequence_without_tokens_harms_nothing(target, unchecked):
    call = build_on(target, dataclasses.replace(PAGED, queries=(0, 3, 0)))
    expected = copy_of(call)
    out, _ = check(expected)
    call["cache_seqlens"][::2] = HUGE
    torch.testing.assert_close(flash_attn_with_kvcache(**call), out, atol=2e-2, rtol=0)
    assert_same(call["v_cache"], expected["v_cache"])
