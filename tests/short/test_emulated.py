"""The kernels for short sequences, on the emulator."""

import re
from unittest import mock

import pytest
import torch
from conformance import catalog, checks, short_cases
from conformance import test_large_scores as large_scores
from conformance.checks import check_case
from stress.guards import guarded

from build_tools import short_kernels
from flash_attn._problem import indices
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(4)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def short_passes(gpu):
    return {name.partition("_")[0] for name in gpu.launched if re.search("short|medium", name)}


@pytest.mark.parametrize("case", short_cases.CASES + short_cases.MEDIUM, ids=lambda case: case.name)
def test_case(emulator, case):
    check_case(case, "sm90")
    assert short_passes(emulator) == {"forward", "dqkv"}
    assert case.packed or len(emulator.launched) == 2


@pytest.mark.parametrize("emulator", ["sm80"], indirect=True)
@pytest.mark.parametrize("case", short_cases.CASES[-4:-1], ids=lambda case: case.name)
def test_sm80_uses_them_too(emulator, case):
    check_case(case, "sm80")
    assert short_passes(emulator) == {"forward", "dqkv"}


@pytest.mark.parametrize("kernel", short_kernels.KERNELS, ids=lambda kernel: kernel.name)
def test_every_kernel_is_right_whichever_warp_runs_first(emulator, kernel):
    keys, kind = kernel.tile.split("_")
    options = {"alibi": "h"} if kind == "general" else {}
    sizes = {"head_dim": kernel.head_dim, "dtype": DTYPES[kernel.types[0]]}
    queries = min(int(keys), 80) // 2 + 3
    case = Case("any", queries, int(keys) - 1, batch=2, kv_heads=1, **sizes, **options)
    emulator.reversed = True
    check_case(case, "sm90", backward=kernel.is_backward)
    assert kernel.name in emulator.launched


# The medium kernels take no score options, and no packed call of long sequences.
_FOR_MEDIUM = (checks.check_strided_buffers, checks.check_given_out, checks.check_invalid_lengths)


@pytest.mark.parametrize(
    ("check", "length"),
    [*((x, 24) for x in checks.PROBLEM_CHECKS), *((x, 100) for x in _FOR_MEDIUM)],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_contract(emulator, check, length):
    check("sm90", length=length)
    assert short_passes(emulator)


def run(inputs, backward=True):
    return cases.run_backend(checks.load("sm90"), inputs, backward)


@pytest.mark.parametrize(
    ("case", "factor"),
    [
        (Case("dense", 50, kv_heads=1), 4096),
        (Case("medium", 70, 150, kv_heads=1), 4096),
        (Case("negative", 13, heads=4, kv_heads=2, causal=True), -4096),
        (Case("packed", (20, 9, 70, 3), kv_heads=1, window=(9, 3), dtype=torch.float16), 256),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_equal_large_scores_share_the_gradient(emulator, case, factor):
    large_scores.test_equal_scores_share_the_gradient("sm90", "cpu", case, factor)
    assert short_passes(emulator) == {"forward", "dqkv"}


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo().min])
def test_rows_hidden_by_a_finite_bias(emulator, lowest):
    large_scores.test_rows_hidden_by_a_finite_bias_have_eager_gradients("sm90", "cpu", lowest)
    assert short_passes(emulator) == {"forward", "dqkv"}


def test_a_large_lse_of_more_keys_is_trusted(emulator):
    large_scores.test_a_large_lse_of_more_keys_is_trusted("sm90", "cpu")
    assert short_passes(emulator) == {"forward", "dqkv"}


def test_a_shared_bias_has_the_same_gradient_in_any_order_of_blocks(emulator):
    case = Case("order", 9, batch=40, heads=3, head_dim=32, bias="1hqk", deterministic=True)
    inputs = cases.build(case.but(bias_dtype=torch.float32))
    rising = run(inputs)
    assert emulator.launches == 3  # with the sum of the blocks' parts
    emulator.reversed = True
    assert torch.equal(run(inputs).dbias, rising.dbias)
    oracle.verify(rising, *inputs)


def test_a_thread_block_fills_its_table_again(emulator):
    """The second kernel has few thread blocks, which pass over most of their slices."""
    lengths = tuple(20 if i % 97 == 5 else i % 3 for i in range(700))
    check_case(Case("tables", lengths, heads=1, head_dim=8), "sm90")
    assert sum("short" in name for name in emulator.launched) == 4


@pytest.mark.parametrize("longest", [9, 2**15 + 1])
def test_a_row_that_needs_legs_is_left_to_the_split_forward(emulator, longest):
    keys = (2**15 + 1, *[2] * 540)
    case = Case("legs", (1,) * len(keys), keys, heads=1, head_dim=8, dtype=torch.float16)
    check_case(case.but(k_used=(longest, *keys[1:])), "sm90", backward=False)
    assert short_passes(emulator) and any("split" in name for name in emulator.launched)


@pytest.mark.parametrize("is_valid", [True, False])
def test_the_split_forward_writes_the_rows_of_no_sequence(emulator, is_valid):
    """Even if the short kernels have left it no sequence."""
    case = Case("spare", (1,) * 40, (30,) * 40, heads=1, head_dim=8, spare_tokens=int(is_valid))
    inputs = cases.build(case)
    if not is_valid:
        inputs.problem.cu_seqlens_q[2] = -1
    with mock.patch.object(indices, "checks_enabled", lambda q: False):
        out, _ = cases.run_forward(selection.load("sm90"), *inputs[:4])
    assert short_passes(emulator) and any("split" in name for name in emulator.launched)
    assert not out[-1].any() if is_valid else out.isnan().all()


@pytest.mark.parametrize("field", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("value", [-1, 2, 60, 2**31 - 1])
def test_invalid_offsets_give_nan_and_stay_within_the_buffers(emulator, field, value):
    case = Case("offsets", (3, 9, 1, 20, 4), heads=1, head_dim=8)
    inputs = cases.build(case)
    starts = getattr(inputs.problem, field).clone()
    starts[2] = value
    inputs = inputs._replace(problem=inputs.problem._replace(**{field: starts}))
    # On the CPU a bad index would be refused before it reached the backend.
    with guarded("sm90"), mock.patch.object(indices, "checks_enabled", lambda q: False):
        results, _ = cases.run_public(case, inputs, "sm90")
    assert all(x.isnan().all() for x in results[:5])
    assert short_passes(emulator) == {"forward", "dqkv"}


@pytest.mark.parametrize(
    "case", short_cases.CASES[::5] + short_cases.MEDIUM[2:], ids=lambda case: case.name
)
def test_nothing_is_written_outside_the_buffers(emulator, case):
    with guarded("sm90"):
        check_case(case, "sm90")


def test_many_short_sequences_are_right_on_the_long_kernels_too(emulator):
    """The other emulated tests send this case here."""
    emulator.multiprocessors = 100
    check_case(next(x for x in catalog.STANDARD if x.name == "packed-many-short"), "sm90")
    assert not short_passes(emulator)
