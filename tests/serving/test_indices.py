"""Indices that are out of range: an error where they are checked, else NaN and no stray write."""

import pytest
import torch

from flash_attn import flash_attn_with_kvcache

from .calls import (
    Scenario,
    after_append,
    assert_refused_before_any_write,
    assert_same,
    build,
    build_on,
    check,
    copy_of,
)

pytestmark = pytest.mark.sampled(4)

LENGTHS = (40, 33, 50)
DENSE = Scenario("", LENGTHS, appended=2, shuffled_rows=True, leftpad=(0, 4, 0))
PAGED = Scenario("", LENGTHS, appended=2, page_size=16)
HUGE = 2**31 - 1

# Each spoils sequence 1: (scenario, argument, entry, value, the error's start).
FAULTS = {
    "negative-length": (DENSE, "cache_seqlens", 1, -1, r"cache_seqlens\[1\] is -1"),
    "no-room": (DENSE, "cache_seqlens", 1, 56, r"cache_seqlens\[1\] is 56.* 0 to 55"),
    "huge-length": (PAGED, "cache_seqlens", 1, HUGE, r"cache_seqlens\[1\] is 2147483647"),
    "negative-row": (DENSE, "cache_batch_idx", 1, -1, r"cache_batch_idx\[1\] is -1"),
    "row-past-the-end": (DENSE, "cache_batch_idx", 1, 5, r"cache_batch_idx\[1\] is 5"),
    "negative-leftpad": (DENSE, "cache_leftpad", 1, -HUGE, r"cache_leftpad\[1\] is -"),
    "leftpad-past-length": (DENSE, "cache_leftpad", 1, 34, r"cache_leftpad\[1\] is 34"),
    "negative-page": (PAGED, "block_table", (1, 2), -1, r"block_table\[1, 2\] is -1"),
    "huge-page": (PAGED, "block_table", (1, 2), HUGE, r"block_table\[1, 2\] is 2147483647"),
}
faults = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


def without_sequence_1(call):
    per_sequence = (
        "q",
        "k",
        "v",
        "cache_seqlens",
        "cache_batch_idx",
        "cache_leftpad",
        "block_table",
    )
    return copy_of(call) | {name: call[name][::2] for name in per_sequence if name in call}


def assert_only_sequence_1_is_lost(call):
    others = without_sequence_1(call)
    expected = after_append(others)
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert out[1].isnan().all() and lse[1].isnan().all()
    assert_same(call["k_cache"], expected["k_cache"])
    assert_same(call["v_cache"], expected["v_cache"])
    torch.testing.assert_close(out[::2], check(others)[0], atol=1e-2, rtol=0)


@faults
def test_bad_index_gives_nan_and_writes_nothing(target, unchecked, fault):
    scenario, name, entry, value, _ = fault
    call = build_on(target, scenario)
    call[name][entry] = value
    assert_only_sequence_1_is_lost(call)


@pytest.mark.parametrize("num_splits", [0, pytest.param(3, marks=pytest.mark.needs("num_splits"))])
@pytest.mark.parametrize(
    ("name", "entry", "value"),
    [
        ("block_table", (1, 1), -1),
        ("block_table", (1, 20), HUGE),
        ("cache_seqlens", 1, HUGE),
        ("cache_seqlens", 1, -HUGE),
        ("cache_leftpad", 1, HUGE),
    ],
)
def test_bad_index_of_a_read_gives_nan(target, unchecked, name, entry, value, num_splits):
    call = build_on(target, Scenario("", (40, 400, 50), page_size=16, leftpad=(1, 2, 3), sink=True))
    call[name][entry] = value
    assert_only_sequence_1_is_lost(call | {"num_splits": num_splits})


def test_position_past_the_rotary_tables_gives_nan(target, unchecked):
    call = build_on(target, Scenario("", (4, 50, 5), appended=1, page_size=16, rotary_dim=16))
    call["rotary_cos"], call["rotary_sin"] = call["q"].new_ones(50, 8), call["q"].new_zeros(50, 8)
    assert_only_sequence_1_is_lost(call)


@faults
def test_checked_index_raises_before_any_write(fault):
    scenario, name, entry, value, message = fault
    call = build(scenario)
    call[name][entry] = value
    assert_refused_before_any_write(call, message)


def test_checked_position_past_the_rotary_tables_raises():
    call = build(Scenario(appended=1, rotary_dim=16))
    call["rotary_cos"], call["rotary_sin"] = call["rotary_cos"][:150], call["rotary_sin"][:150]
    with pytest.raises(ValueError, match=r"cache_seqlens\[0\] is 150.* 149, to stay within rotary"):
        flash_attn_with_kvcache(**call)


def test_checked_length_without_append_names_the_argument():
    call = build(Scenario(leftpad=(0, 0, 0)))
    call["cache_seqlens"][2] = 999
    with pytest.raises(ValueError, match=r"cache_seqlens\[2\] is 999"):
        flash_attn_with_kvcache(**call)


@pytest.mark.gpu
def test_checks_on_request(target, monkeypatch):
    call = build_on(target, PAGED)
    check(call)
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    call["block_table"][2, 0] = -3
    with pytest.raises(ValueError, match=r"block_table\[2, 0\] is -3"):
        flash_attn_with_kvcache(**call)


def test_small_pages_behind_a_window_may_be_freed(target):
    call = build_on(target, Scenario("", (200, 20), page_size=16, options={"window_size": (39, 0)}))
    expected = check(call)[0]
    call["block_table"][0, :10] = -1
    assert_same(flash_attn_with_kvcache(**call), expected)


@pytest.mark.gpu
def test_long_prefill_with_freed_and_bad_pages(target):
    options = {"window_size": (199, 0)}
    call = build_on(target, Scenario("", (1000, 900, 700), 600, page_size=16, options=options))
    expected = check(call)[0]
    call["block_table"][0, :12] = -1  # the first query sees slots from 201 on
    call["block_table"][1, 30] = HUGE  # slots 480 to 495, seen by queries 180 to 394
    out = flash_attn_with_kvcache(**call)
    assert_same(out[::2], expected[::2])
    assert out[1, 180:395].isnan().all()


@pytest.mark.parametrize("checked", ["0", "1"])
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("tokens", [1, 90])
def test_a_sequence_that_pads_the_batch_has_no_keys(
    target, monkeypatch, checked, page_size, tokens
):
    monkeypatch.setenv("FLASH_ATTN_CHECK", checked)
    scenario = Scenario("", LENGTHS, tokens, tokens, 16, page_size=page_size, rotary_dim=32)
    call = build_on(target, scenario)
    call["cache_seqlens"][1] = -tokens
    if page_size:
        call["block_table"][1] = -1
    before = copy_of(call)
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert (out[1] == 0).all() and (lse[1] == -torch.inf).all()

    others = without_sequence_1(before)
    rows = slice(None) if page_size else slice(0, 3, 2)
    others |= {name: others[name][rows] for name in ("k_cache", "v_cache")}
    torch.testing.assert_close(out[::2], check(others)[0], atol=1e-2, rtol=0)
    for name in ("k_cache", "v_cache"):
        before[name][rows] = others[name]
        assert_same(call[name], before[name])
