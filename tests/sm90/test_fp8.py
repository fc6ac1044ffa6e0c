"""The sm90 kernels for e4m3, on the emulator and on a GPU."""

import random
from dataclasses import replace

import pytest
import torch
from conformance.checks import check_case
from cuda_emulator import emulated_sm90
from serving import calls
from serving.calls import Scenario
from stress import corruption, draws, trials

from build_tools import fp8_kernels
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn._problem import FP8, Problem
from flash_attn._verify import oracle
from flash_attn._verify.cases import Case

from .test_pipelines import CAUSAL, DTYPES, draw_scenario

pytestmark = pytest.mark.sampled(4)

ON_GPU = [pytest.mark.gpu, pytest.mark.sm90]
each_format = pytest.mark.parametrize("fp8", ["qkv", "kv"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with emulated_sm90() as gpu:
            gpu.multiprocessors = 1  # so that small calls are not split
            yield "cpu"


@pytest.mark.parametrize("kernel", fp8_kernels.KERNELS, ids=lambda kernel: kernel.name)
def test_every_kernel_is_right_whichever_warp_runs_first(emulated, kernel):
    emulated.reversed, emulated.multiprocessors = True, 1
    shape = {"head_dim": kernel.head_dim, "heads": 2, "dtype": DTYPES[kernel.types[2]]}
    shape["fp8"] = "qkv" if kernel.types[0] == "e4m3" else "kv"
    if kernel.computes == "forward":
        check_case(Case("", 250, 1100, batch=1, causal=True, **shape), "sm90", backward=False)
    else:
        options = CAUSAL | {"num_splits": 1}
        calls.check(
            calls.build(Scenario("", (1100, 5), 70, page_size=16, options=options, **shape))
        )
    assert emulated.launched == [kernel.name]


_DENSE = Case("", 256, 900, heads=4, kv_heads=2, fp8="qkv")
_PACKED = _DENSE.but(q_length=(130, 0, 1, 300), k_length=(700, 5, 0, 300), spare_tokens=3)
CASES = [
    _DENSE.but(name="causal", causal=True, head_dim=128, sink=True),
    _DENSE.but(name="window", window=(300, 20), head_dim=256, batch=1),
    _DENSE.but(name="keyless-rows", k_length=100, causal=True),
    _DENSE.but(name="no-keys", k_length=0),
    _DENSE.but(name="used", q_used=(200, 0), k_used=(129, 900), head_dim=80),
    _DENSE.but(name="unaligned", head_dim=40, value_dim=19),
    _DENSE.but(name="narrow-values", head_dim=192, value_dim=128, batch=1),
    _DENSE.but(name="many-readers", k_length=333, heads=16, kv_heads=1, head_dim=208, batch=1),
    _PACKED.but(name="packed", causal=True, head_dim=128),
    _PACKED.but(name="packed-used", q_used=(7, 0, 1, 299), k_used=(650, 0, 0, 1), sink=True),
    _PACKED.but(name="packed-splits", num_splits=3, head_dim=256),
]


@pytest.mark.sampled(4)
@each_format
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(device, case, fp8):
    check_case(case.but(fp8=fp8), "sm90", device, backward=False)


@pytest.mark.parametrize("head_dim", [48, 128, 256])
def test_v_is_transposed_first_only_for_many_readers(emulated, head_dim):
    emulated.multiprocessors = 1
    case = Case("", 128, 140, heads=64, kv_heads=2, head_dim=head_dim, fp8="qkv")
    check_case(case.but(heads=2), "sm90", backward=False)
    few = emulated.launches
    check_case(case.but(batch=1 + (head_dim < 128)), "sm90", backward=False)
    assert emulated.launches == 2 * few + 1


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
@each_format
@pytest.mark.gpu
@pytest.mark.sm90
def test_many_long_tiles(head_dim, causal, fp8):
    case = Case("", 2100, 2500, heads=16, head_dim=head_dim, causal=causal, fp8=fp8)
    for kv_heads in (16, 2):  # V is then transposed first
        check_case(case.but(kv_heads=kv_heads), "sm90", "cuda", backward=False)


@each_format
def test_random_caches(device, fp8):
    draw = random.Random(0)
    for _ in range(20 if device == "cuda" else 3):
        scenario = replace(draw_scenario(draw), fp8=fp8, alibi=False)
        print(scenario)
        calls.check(calls.build(scenario, device, draw.choice([*DTYPES.values()])))


def test_random_and_corrupt_calls_stay_within_their_buffers(device):
    trials.check_random_calls("sm90", device, 30, kinds=(draws.all_fp8,))
    corruption.check_corrupt_cache_indices("sm90", device, 10, fp8="qkv")
    corruption.check_corrupt_mixes("sm90", device, 5, fp8="qkv")


def test_a_row_of_bfloat16_queries_has_its_own_range(device):
    scenario = Scenario("", (700,), 40, head_dim=128, page_size=16, fp8="kv", options=CAUSAL)
    call = calls.build(scenario, device)
    expected, _ = calls.check(call)
    for head, factor in enumerate((2.0**70, torch.inf, 2.0**-100)):
        call["q"][:, :, head] *= factor
    out = flash_attn_with_kvcache(**call)
    assert out[:, :, ::2].isfinite().all() and out[:, :, 1].isnan().all()
    calls.assert_same(out[:, :, 3], expected[:, :, 3], 2**-9)


def draw(keys, device, queries=128, head_dim=128):
    generator = torch.Generator().manual_seed(keys)
    return [
        torch.randn(1, length, 1, head_dim, generator=generator).to(device)
        for length in (queries, keys, keys)
    ]


def check(q, k, v, causal=False, dtype=FP8, **descales):
    q, k, v = q.to(dtype), k.to(FP8), v.to(FP8)
    descales = {name: q.new_full((1, 1), x, dtype=torch.float32) for name, x in descales.items()}
    options = {"causal": causal, "return_lse": True, "backend": "sm90"}
    results = flash_attn_func(q, k, v, **options, **descales)
    problem = Problem(q.shape[3] ** -0.5, None, 0 if causal else None, **descales)
    oracle.verify(oracle.Results(*results), q, k, v, problem)
    return results[0]


# What each of 2,048 keys adds to its logit. They are walked from the last to the first.
_KEYS = torch.arange(2048)
PROFILES = {
    "rising": -_KEYS / 50,
    "falling": _KEYS / 50,
    "rising-slowly": -_KEYS / 500,
    "sink-first": 12.0 * (_KEYS == 2047),
    "sink-last": 12.0 * (_KEYS == 0),
    "two-needles": 8.0 * (_KEYS == 2000) + 9.5 * (_KEYS == 700),
    "faint-needle": 4.5 * (_KEYS == 1200),
    "plateau": 3.0 * (_KEYS < 1200),
}


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("profile", PROFILES)
def test_weights_neither_overflow_nor_vanish(device, profile, mean):
    q, k, v = draw(len(_KEYS), device)
    q[..., 0], k[0, :, 0, 0] = 16, PROFILES[profile] * 128**0.5 / 16
    check(q, k, v + mean)


@pytest.mark.parametrize("descale", [0.0, 1.5, 2.5, 6.0, 3000.0, -1.0])
@pytest.mark.parametrize("dtype", [FP8, *DTYPES.values()], ids=str)
def test_logits_of_any_size_and_sign(device, dtype, descale):
    check(*draw(1500, device), True, dtype, k_descale=descale, v_descale=-0.5)


def test_every_code_of_v_is_read_exactly(device):
    v = torch.arange(256, dtype=torch.uint8, device=device).view(1, 1, 1, 256)
    v = v.masked_fill(v % 128 == 127, 0).view(FP8)
    assert torch.equal(flash_attn_func(v, v, v, backend="sm90"), v.bfloat16())


def test_error_does_not_grow_with_length(device):
    """One sum in the tensor cores would stop growing after some thousands of keys."""
    q, k, v = draw(1 << 17 if device == "cuda" else 1 << 14, device, head_dim=64)
    out = check(q, k, v + 1)
    assert abs(out.double().mean() - (v + 1).to(FP8).double().mean()) < 2**-9
