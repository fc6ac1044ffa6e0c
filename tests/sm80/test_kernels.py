"""What is particular to the sm80 kernels: their tilings, barriers, order of sums and paging."""

import dataclasses

import pytest
import torch
from conformance import catalog
from conformance.checks import check_case, check_usual_errors
from cuda_emulator import emulated_sm80, load_module
from serving import calls
from serving.calls import Scenario

from build_tools import decode_kernels, short_kernels, sm80_kernels, sm90_kernels
from flash_attn import flash_attn_with_kvcache
from flash_attn._problem import Gradients, indices
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(6)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# Two tiles and several blocks at any size, all ragged.
CASE = Case("ragged", 150, 277, batch=1, heads=2, kv_heads=1, causal=True)


def run(case):
    return cases.run_backend(selection.load("sm80"), cases.build(case))


def same_bits(first, second):
    return all(a is None or torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_the_module_lists_the_rows_that_it_was_built_from():
    kernels = (*decode_kernels.KERNELS, *sm90_kernels.KERNELS, *sm80_kernels.KERNELS)
    rows = [kernel.as_python_sees_it() for kernel in (*kernels, *short_kernels.KERNELS)]
    assert load_module().kernel_table() == rows


def is_fp8(kernel):
    return kernel.types[1] == "e4m3"


@pytest.mark.parametrize(
    "unit", dict.fromkeys(kernel.unit for kernel in sm80_kernels.KERNELS if not is_fp8(kernel))
)
def test_every_kernel_is_right_whichever_warp_runs_first(unit):
    element, size, kind, room = unit.split("_")
    options = catalog.DENSE_OPTIONS if kind == "general" else {}
    case = CASE.but(dtype=DTYPES[element], head_dim=int(size[1:]), **options)
    with emulated_sm80(room) as gpu:
        # The conformance suite runs the warps in rising order.
        gpu.reversed = True
        check_case(case.but(bias=None), "sm80")
        check_case(case.but(deterministic=True), "sm80")
    assert {k.name for k in sm80_kernels.KERNELS if k.unit == unit} <= set(gpu.launched)
    assert gpu.bank_conflicts == 0


@pytest.mark.parametrize(
    "kernel",
    [kernel for kernel in (*sm80_kernels.KERNELS, *decode_kernels.KERNELS) if is_fp8(kernel)],
    ids=lambda kernel: kernel.name,
)
def test_every_kernel_for_an_fp8_cache_is_right(kernel):
    case = CASE.but(dtype=DTYPES[kernel.types[0]], head_dim=kernel.head_dim, fp8="kv")
    if kernel.family == "sm80":
        case = case.but(**catalog.DENSE_OPTIONS)
    else:
        case = case.but(q_length=11, k_length=900, bias="1hqk" if kernel.unaligned else None)
    with emulated_sm80("compact") as gpu:
        for gpu.reversed in (False, True):
            check_case(case, "sm80", backward=False)
    assert set(gpu.launched) == {kernel.name} and gpu.bank_conflicts == 0


def test_a_decode_that_sees_no_key_reads_no_bias(emulated):
    """Its band ends so far before the keys that a read there would fault."""
    case = Case("", 1, 1024, bias="1hqk", segments="sorted", bounds=(None, -(2**28)))
    check_case(case, "sm80", backward=False)
    assert all(name.startswith("decode") for name in emulated.launched)


@pytest.mark.parametrize(("head_dim", "barriers"), [(64, 5), (256, 7)], ids=["two-stage", "one"])
def test_emulator_notices_any_missing_barrier(emulated, head_dim, barriers):
    """The assignment's and those of two steps. It shows that the tests above can fail."""
    inputs = cases.build(Case("race", 256, 128, batch=1, heads=1, head_dim=head_dim))
    backend = selection.load("sm80")
    out, lse = cases.run_forward(backend, *inputs[:4])

    def is_noticed():
        gradients = Gradients(*map(torch.empty_like, inputs[:3]))
        try:
            backend.backward(
                inputs.dout, None, *inputs[:3], out, lse, inputs.problem, lse.clone(), gradients
            )
            oracle.verify(oracle.Results(out, lse, *gradients[:3]), *inputs[:5])
        except (AssertionError, RuntimeError):
            return True
        return False

    assert not is_noticed()
    # The first barrier guards addresses, which the emulator cannot check.
    for emulated.ignored_barrier in range(2, barriers + 1):
        assert is_noticed(), emulated.ignored_barrier


@pytest.mark.parametrize("bias", [None, "11qk", "111k"])
@pytest.mark.parametrize("head_dim", [64, 192])
def test_deterministic_sums_do_not_depend_on_the_order_of_warps_or_blocks(
    either_room, head_dim, bias
):
    case = CASE.but(batch=2, head_dim=head_dim, bias=bias, bias_dtype=torch.float32)
    first = run(case.but(deterministic=True))
    either_room.reversed = True
    assert same_bits(first, run(case.but(deterministic=True)))


def test_other_sums_do_depend_on_it(emulated):
    case = CASE.but(batch=3, k_length=700)
    first = run(case)
    emulated.reversed = True
    assert not same_bits(first, run(case))


@pytest.mark.parametrize("multiprocessors", [1, 2, 50])
def test_any_number_of_heads_is_summed_on_chip(emulated, multiprocessors):
    emulated.multiprocessors = multiprocessors
    check_case(CASE.but(heads=6, alibi="h", dropout_p=0.1), "sm80")


def test_error_is_within_five_percent_of_other_libraries(emulated):
    case = Case("l2", 1024, batch=1, heads=1, head_dim=128, causal=True)
    check_usual_errors(run(case), cases.build(case))


def test_the_limit_on_shared_memory_selects_the_compact_tilings(emulated):
    module = selection.load("sm80").module
    with pytest.raises(ValueError, match="need 99 KB"):
        module.limit_shared_memory(64 << 10)
    module.limit_shared_memory(99 << 10)
    try:
        run(CASE.but(head_dim=128))
    finally:
        module.limit_shared_memory(0)
    run(CASE.but(head_dim=128))
    assert [name.split("_")[-1] for name in emulated.launched] == ["compact"] * 2 + ["roomy"] * 2


PREFILL = Scenario("", (200, 0), 140, 140, heads=16, kv_heads=2, options={"causal": True})


@pytest.mark.parametrize(
    ("page_size", "head_dim"), [(1, 64), (7, 96), (16, 128), (48, 192), (256, 256), (None, 40)]
)
def test_long_prefill_reads_any_cache(either_room, page_size, head_dim):
    layout = {"page_size": page_size, "shuffled_rows": page_size is None}
    scenario = dataclasses.replace(PREFILL, head_dim=head_dim, **layout)
    calls.check(calls.build(scenario) | {"backend": "sm80"})
    assert [name.split("_")[0] for name in either_room.launched] == ["forward"]


def test_long_prefill_with_freed_and_bad_pages(emulated, monkeypatch):
    monkeypatch.setattr(indices, "checks_enabled", lambda q: False)
    window = {"window_size": (59, 0), "backend": "sm80"}
    call = calls.build(Scenario("", (400, 400), 300, heads=8, page_size=10, options=window))
    expected = calls.check(call)[0]
    call["block_table"][0, :4] = -1  # the first query sees slots from 41 on
    call["block_table"][1, 5] = 2**31 - 1  # slots 50 to 59, seen by queries up to 18
    out = flash_attn_with_kvcache(**call)
    assert torch.equal(out[0], expected[0]) and torch.equal(out[1, 128:], expected[1, 128:])
    assert out[1, :19].isnan().all()
    assert len(emulated.launched) == 2
