"""The sm90 kernels' pipelines, schedules and legs, on the emulator."""

import random

import pytest
import torch
from conformance import catalog
from conformance.checks import check_case
from serving import calls
from serving.calls import Scenario

from build_tools import sm90_kernels
from flash_attn._verify.cases import Case

pytestmark = pytest.mark.sampled(4)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
VARIANT_OPTIONS = {
    "plain": {},
    "softcap": {"softcap": 3.0},
    "alibi": {"alibi": "bh"},
    "segments": {"segments": "sorted"},
    "pattern": {"mask": "bh", "chunk": 700},
    "general": catalog.DENSE_OPTIONS,
}
CAUSAL = {"causal": True, "backend": "sm90"}
# FP8 and wide heads have tests of their own.
UNITS = dict.fromkeys(
    kernel.unit
    for kernel in sm90_kernels.KERNELS
    if kernel.value_dim <= 256 and "e4m3" not in kernel.types
)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("unit", UNITS)
def test_every_kernel_is_right_whichever_warp_runs_first(emulated, unit):
    kernels = [kernel for kernel in sm90_kernels.KERNELS if kernel.unit == unit]
    element, _, variant = unit.split("_")
    shape = {"head_dim": kernels[0].head_dim, "value_dim": kernels[0].value_dim}
    shape |= {"dtype": DTYPES[element], "heads": 2, "kv_heads": 1}
    options = VARIANT_OPTIONS[variant]
    # With so many keys, the backward takes a single pass if it has one.
    case = Case("ragged", 150, 1200, batch=1, causal=True, **shape).but(**options)
    emulated.reversed, emulated.multiprocessors = True, 1
    check_case(case.but(bias=None), "sm90")
    check_case(case.but(k_length=277, deterministic=True, kv_heads=2), "sm90")
    served = {"alibi": bool(options), "options": CAUSAL}
    if variant == "pattern":
        served = {"options": CAUSAL | {"attention_chunk": 500}}
    scenario = Scenario("", (900,), 70, page_size=16, **served, **shape)
    calls.check(calls.build(scenario))
    assert {kernel.name for kernel in kernels} <= set(emulated.launched)


def draw_scenario(draw):
    def count(most):
        return int((most + 1) ** draw.random())

    lengths = tuple(count(2500) - 1 for _ in range(count(draw.choice([4, 4, 40]))))
    is_mixed, kv_heads = draw.random() < 0.5, draw.choice([1, 1, 2, 3])
    page_size = draw.choice([None, 1, 7, 16, 16, 48, 64, 256])
    is_padded = draw.random() < 0.2
    return Scenario(
        lengths=lengths,
        queries=tuple(count(200) - 1 for _ in lengths) if is_mixed else count(400 // len(lengths)),
        appended=draw.choice([None, 1]),
        heads=kv_heads * draw.choice([1, 2, 4, 6, 16, 71 // kv_heads**3]),
        kv_heads=kv_heads,
        head_dim=draw.choice([64, 64, 96, 100, 128, 128, 256]),
        page_size=page_size,
        shuffled_rows=not page_size and draw.random() < 0.5,
        leftpad=tuple(draw.randint(0, n) for n in lengths) if is_padded else None,
        alibi=draw.random() < 0.15,
        sink=draw.random() < 0.2,
        spare_rows=(draw.choice([0, 3]), draw.choice([0, 150])),
        cache_layout=draw.choice(calls.CACHE_LAYOUTS),
        options={
            "backend": "sm90",
            "causal": draw.random() < 0.8,
            "window_size": draw.choice([(-1, -1), (-1, -1), (count(900), count(50))]),
            "num_splits": draw.choice([0, 0, 0, 0, 1, 5]),
        },
    )


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(6))
def test_pieces_on_a_gpu_of_any_size(emulated, seed):
    draw = random.Random(seed)
    for _ in range(8):
        emulated.multiprocessors = draw.choice([1, 3, 9, 33, 132])
        emulated.reversed = draw.random() < 0.5
        scenario = draw_scenario(draw)
        print(emulated.multiprocessors, emulated.reversed, scenario)
        calls.check(calls.build(scenario))
    assert sum(name.startswith("split") for name in emulated.launched) >= 4


@pytest.mark.slow
@pytest.mark.parametrize(("multiprocessors", "num_splits"), [(1, 0), (3, 0), (3, 1), (3, 2)])
def test_legs_are_joined(emulated, multiprocessors, num_splits):
    """The emulator's sums do not truncate, so this tests the joints and not the need for them."""
    emulated.multiprocessors = multiprocessors
    options = CAUSAL | {"num_splits": num_splits}
    scenario = Scenario("", (70_000,), 9, heads=8, page_size=64, options=options)
    calls.check(calls.build(scenario, dtype=torch.float16))
    assert emulated.launched == ["split_fp16_d64_plain"]


@pytest.mark.parametrize(("queries", "kernel"), [(1, "decode"), (30, "split")])
@pytest.mark.parametrize("guess", [(900, 0, 700), (900, 5, 300), (-1, 2**31 - 1, 0)])
def test_a_wrong_guess_at_the_lengths_is_harmless(emulated, queries, kernel, guess):
    scenario = Scenario("", (900, 0, 700), queries, head_dim=128, page_size=16, options=CAUSAL)
    call = calls.build(scenario)
    emulated.stale_address, emulated.stale_values = call["cache_seqlens"].data_ptr(), guess
    calls.check(call)
    assert [name.split("_")[0] for name in emulated.launched] == [kernel]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_large_batch_is_guessed_in_the_stages(emulated, shift):
    lengths = tuple(sequence * 37 % 90 for sequence in range(170))
    call = calls.build(Scenario("", lengths, page_size=16, options=CAUSAL))
    emulated.stale_address = call["cache_seqlens"].data_ptr()
    emulated.stale_values = lengths[shift:] + lengths[:shift]
    calls.check(call)
    assert emulated.launched == ["decode_bf16_d64"]


@pytest.mark.parametrize(
    ("name", "guess"),
    [
        ("cache_seqlens", (900, 5, 300)),
        ("cache_seqlens", (-1, 2**31 - 1, 0)),
        ("cache_leftpad", (0, 0, 600)),
        ("cu_seqlens_q", (0, 1, 2, 73)),
        ("cu_seqlens_q", (0, 70, 72, 2**31 - 1)),
    ],
)
def test_a_list_from_wrong_indices_is_made_again(emulated, name, guess):
    emulated.multiprocessors = 9
    scenario = Scenario("", (900, 2, 700), (70, 2, 1), leftpad=(3, 0, 0), options=CAUSAL)
    call = calls.build(scenario)
    emulated.stale_address, emulated.stale_values = call[name].data_ptr(), guess
    calls.check(call)
    assert emulated.launched == ["split_bf16_d64_plain"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("sequences", [505, 511, 520])
def test_a_list_with_about_as_many_slots_as_threads(emulated, sequences):
    lengths = (2000, *[3] * (sequences - 2), 3000)
    queries = (50, *(int(n % 3 == 0) for n in range(sequences - 2)), 1)
    calls.check(calls.build(Scenario("", lengths, queries, page_size=64, options=CAUSAL)))
    assert emulated.launched == ["split_bf16_d64_plain"]


def test_emulator_notices_keys_that_are_read_before_they_land(emulated):
    """It shows that the tests above can fail."""
    scenario = Scenario("", (900,), 70, page_size=16, options=CAUSAL)
    emulated.multiprocessors = 1
    calls.check(calls.build(scenario))
    emulated.reports_loads_early = True
    with pytest.raises(AssertionError, match="out"):
        calls.check(calls.build(scenario))
