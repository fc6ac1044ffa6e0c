"""The cache function's tests, on the model."""

import pytest
from serving import test_arguments, test_cases, test_fixed_splits, test_indices, test_mixed_batches
from serving.calls import Scenario, build, check
from serving.conftest import Target

from flash_attn import flash_attn_with_kvcache
from flash_attn._problem import indices
from flash_attn.backends.neuron import sdk

pytestmark = pytest.mark.sampled(4)

CHOSEN = ("d59-v3", "fp16-d256", "q1-group71-d64", "prefill-paged", "rotary-more-queries")
SCENARIOS = [
    *test_cases.SMALL,
    *(each for each in test_cases.STANDARD if each.name in (*CHOSEN, "rotary-still-queries")),
    Scenario("long-pages", (2500, 600), heads=8, kv_heads=4, head_dim=8, page_size=48, sink=True),
    Scenario("long-rows", (2500, 600), 2, 2, head_dim=8, shuffled_rows=True, leftpad=(77, 0)),
    Scenario("many-heads", (9,), 1, 1, heads=20, kv_heads=20, head_dim=128, rotary_dim=128),
]
FIXED_SPLITS = ((1300, 1), (70, 66), (600, 3)), (2, 1), 8, 4
MIX = {"lengths": (90, 20, 5), "queries": (1, 0, 20), "appended": 1, "rotary_dim": 32}
PORTABLE_APPENDS = [
    Scenario("packed-paged", **MIX, page_size=16, positions=True, spare_rows=(2, 3)),
    Scenario("packed-rows", **MIX, shuffled_rows=True, leftpad=(70, 3, 0)),
    Scenario("positions", queries=2, appended=2, rotary_dim=32, positions=True),
]


@pytest.fixture
def target(launches, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "neuron")
    yield Target("neuron", "cpu")
    assert launches


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(indices, "checks_enabled", lambda q: False)


@test_cases.scenarios(SCENARIOS)
def test_case(target, launches, scenario):
    check(build(scenario))
    assert [name for name, _ in launches] == ["append"] * bool(scenario.appended) + ["forward"]


@test_cases.scenarios(PORTABLE_APPENDS)
def test_packed_tokens_and_positions(target, scenario):
    check(build(scenario))


def test_a_tree_is_refused_by_name(launches):
    with pytest.raises(ValueError, match="tree_mask"):
        flash_attn_with_kvcache(**build(Scenario(queries=3, trees=1)), backend="neuron")


@test_indices.faults
def test_bad_index_gives_nan_and_writes_nothing(target, unchecked, fault):
    test_indices.test_bad_index_gives_nan_and_writes_nothing(target, unchecked, fault)


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (test_cases.test_views, ("fused",)),
        (test_cases.test_small_mixed_prefill_and_decode, (1, 2, 3)),
        (test_cases.test_bad_query_offsets_give_nan, (None, (0, 9, 4, 12))),
        (test_indices.test_bad_index_of_a_read_gives_nan, (None, "block_table", (1, 1), -1, 0)),
        (test_indices.test_position_past_the_rotary_tables_gives_nan, (None,)),
        (test_indices.test_small_pages_behind_a_window_may_be_freed, ()),
        (test_mixed_batches.test_used_queries_of_a_paged_call, ()),
        (test_fixed_splits.test_a_cache_call_is_the_same_in_any_batch, FIXED_SPLITS),
        (test_fixed_splits.test_packed_keys_are_the_same_in_any_batch, FIXED_SPLITS),
        (test_arguments.test_an_append_tells_autograd_that_the_cache_changed, ()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_shared(target, unchecked, test, arguments):
    test(target, *arguments)


def test_a_sequence_that_pads_the_batch_has_no_keys(target, monkeypatch):
    test_indices.test_a_sequence_that_pads_the_batch_has_no_keys(target, monkeypatch, "0", 16, 1)


@pytest.mark.parametrize("page_size", [None, 16])
def test_the_kernels_get_the_cache_itself(target, monkeypatch, page_size):
    call, kernel, addresses = build(Scenario(appended=1, page_size=page_size)), sdk.kernel, []

    def spy(name):
        def launch(*arguments):
            addresses.append([x.data_ptr() for x in arguments[1:3]])
            return kernel(name)(*arguments)

        return launch

    monkeypatch.setattr(sdk, "kernel", spy)
    check(call)
    assert addresses == [[call[name].data_ptr() for name in ("k_cache", "v_cache")]] * 2
