"""The cache's conformance tests on the emulator, and how the decode kernel divides its work."""

import pytest
from serving import (
    calls,
    test_cases,
    test_field_cases,
    test_fixed_splits,
    test_indices,
    test_mixed_batches,
    test_mixed_indices,
    test_trees,
)
from serving.calls import Scenario
from serving.conftest import unchecked  # noqa: F401
from stress import corruption, draws, trials

pytestmark = pytest.mark.sampled(4)

test_small_case = test_cases.test_small_case
test_standard_case = test_cases.test_standard_case
test_one_length_for_all = test_cases.test_one_length_for_all
test_views = test_cases.test_views
test_mixed_prefill_and_decode = test_cases.test_small_mixed_prefill_and_decode
test_bad_query_offsets = test_cases.test_bad_query_offsets_give_nan
test_splits_of_a_dense_batch = test_cases.test_fixed_splits_make_a_sequence_independent_of_its_batch
test_huge_equal_logits = test_cases.test_huge_equal_logits_average_the_values
test_bad_index = test_indices.test_bad_index_gives_nan_and_writes_nothing
test_bad_index_of_a_read = test_indices.test_bad_index_of_a_read_gives_nan
test_position_past_the_rotary_tables = test_indices.test_position_past_the_rotary_tables_gives_nan
test_freed_pages = test_indices.test_small_pages_behind_a_window_may_be_freed
test_padding_sequence = test_indices.test_a_sequence_that_pads_the_batch_has_no_keys
test_huge_batch_stride = test_field_cases.test_append_with_a_batch_stride_of_2_to_the_30
test_huge_window = test_field_cases.test_a_huge_window_turns_queries_like_any_other
test_nan_in_unused_slots = test_field_cases.test_nan_in_unused_slots
test_queries_without_keys = test_field_cases.test_queries_without_keys
test_full_page_table = test_field_cases.test_append_to_a_full_page_table
test_small_step = test_mixed_batches.test_small_step
test_step = test_mixed_batches.test_step
test_random_mix = test_mixed_batches.test_short_random_mix
test_used_queries = test_mixed_batches.test_used_queries_of_a_paged_call
test_bad_index_of_a_mix = test_mixed_indices.test_bad_index_harms_no_other_sequence
test_bad_offsets_of_an_append = test_mixed_indices.test_bad_offsets_append_nothing
test_padding_in_a_mix = test_mixed_indices.test_padding_may_have_any_pages_and_positions
test_no_tokens = test_mixed_indices.test_a_sequence_without_tokens_needs_no_position
test_bad_length_without_tokens = test_mixed_indices.test_a_bad_sequence_without_tokens_harms_nothing
test_splits_of_a_mix = test_fixed_splits.test_a_cache_call_is_the_same_in_any_batch
test_tree = test_trees.test_tree
test_positions = test_trees.test_positions_turn_each_query_and_free_the_slots_from_the_tables


DECODE, MERGE, APPEND = "decode_bf16_d64", "merge_pieces_bfloat16", "append_bfloat16"


@pytest.mark.parametrize(
    ("scenario", "compute_units", "expected"),
    [
        (Scenario("short", (200, 3)), 304, [DECODE]),
        (Scenario("long", (3000,)), 304, [DECODE, MERGE]),
        (Scenario("one-head", (600,), heads=1), 304, [DECODE, MERGE]),
        (Scenario("full-batch", (600,) * 4), 1, [DECODE]),
        (Scenario("one-long-in-a-full-batch", (4200, 5, 0, 70)), 1, [DECODE, MERGE]),
        (Scenario("step", (90,), appended=1, page_size=5, rotary_dim=32), 304, [APPEND, DECODE]),
        (Scenario("prefill", (9,), 70, 70, rotary_dim=32), 304, [APPEND, "forward_bf16_d64_plain"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_launches(target, emulator, monkeypatch, scenario, compute_units, expected):
    monkeypatch.setattr(emulator, "compute_units", compute_units)
    emulator.take_launched()
    calls.check(calls.build_on(target, scenario))
    assert emulator.take_launched() == expected


def test_a_group_reads_its_keys_once(target, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "counts_conflicts", 1)

    def lds_traffic(heads):
        before = emulator.lds_phases
        calls.check(calls.build_on(target, Scenario("", (200,), heads=heads, page_size=16)))
        return emulator.lds_phases - before

    assert lds_traffic(16) == lds_traffic(1) > 0


def test_random_calls_stay_within_their_buffers(emulated):
    trials.check_random_calls("hip", "cpu", 30)
    trials.check_random_calls("hip", "cpu", 10, kinds=draws.ENGINES)


def test_corrupt_indices_stay_within_their_buffers(emulated):
    corruption.check_corrupt_offsets("hip", "cpu", 10)
    corruption.check_corrupt_cache_indices("hip", "cpu", 25)
    corruption.check_corrupt_mixes("hip", "cpu", 10)
