"""Calls that the router gives their own kernel, or turns into others: emulated, and on a GPU."""

import pytest
import torch
from conformance.checks import check_case
from cuda_emulator import emulated_sm90

from flash_attn import masks
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import selection

pytestmark = pytest.mark.sampled(6)

ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sm90])
LONG = Case("", 450, 1500, batch=1, heads=2, kv_heads=1)


@pytest.fixture(params=["cpu", ON_GPU])
def run(request):
    """Calls check(device). Only the emulator says which kernels that took, or else None."""

    def emulate(check, multiprocessors):
        with emulated_sm90() as gpu:
            gpu.multiprocessors = multiprocessors
            check("cpu")
            return {name.split("_")[0] + "_" + name.split("_")[-1] for name in gpu.launched}

    def run(check, multiprocessors=1):
        return emulate(check, multiprocessors) if request.param == "cpu" else check("cuda")

    return run


def checking(case):
    def check(device):
        # A GPU would otherwise split so few tiles.
        crowded = case if device == "cpu" else case.but(batch=3, heads=16, kv_heads=8)
        check_case(crowded, "sm90", device)

    return check


SOLE = {
    "softcap": {"softcap": 2.0},
    "alibi": {"alibi": "bh"},
    "segments": {"segments": "sorted"},
    "pattern": {"mask": "11", "mask_kind": "blocks128"},
}


@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True), (256, False)])
@pytest.mark.parametrize("variant", SOLE)
def test_a_sole_option(run, variant, head_dim, causal):
    case = LONG.but(head_dim=head_dim, causal=causal, sink=causal, **SOLE[variant])
    launched = run(checking(case))
    assert launched is None or "forward_general" not in launched


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 1e-15},
        {"softcap": 1e15},
        {"softcap": 3.0, "scale": -0.1, "alibi": "h"},
        {"alibi": "h", "scale": 1e-15},
        {"alibi": "h", "scale": -0.1},
    ],
    ids=str,
)
def test_any_factor_may_ride_on_the_softmax(run, options):
    run(checking(LONG.but(k_length=600, head_dim=128, **options)))


@pytest.mark.parametrize("group", [2, 3, 4, 5, 7, 16])
@pytest.mark.parametrize(
    "case",
    [
        Case("full", 136, 300, head_dim=128, sink=True),
        Case("causal", 275, causal=True, alibi="bh"),
        Case("window", 400, window=(70, 0), head_dim=32),
        Case("wide", 120, 330, head_dim=256, causal=True, softcap=2.0),
        Case("packed", (150, 0, 19, 290), head_dim=80, q_used=(150, 0, 3, 257), spare_tokens=5),
    ],
    ids=lambda case: case.name,
)
def test_a_group_shares_its_tiles(run, case, group):
    def check(device):
        kv_heads = 2 if device == "cpu" else 96
        inputs = cases.build(case.but(heads=group * kv_heads, kv_heads=kv_heads), device)
        oracle.verify(cases.run_backend(selection.load("sm90"), inputs, False), *inputs[:4])

    launched = run(check)
    assert launched is None or all(name.startswith("forward") for name in launched)


@pytest.mark.parametrize("shape", ["b11k", "111k", "b1qk", "1hqk", "bhqk"])
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True)])
def test_a_bool_bias_is_taken_as_a_mask(run, shape, head_dim, causal):
    case = LONG.but(k_length=777, batch=2, head_dim=head_dim, causal=causal)
    launched = run(checking(case.but(bias=shape, bias_dtype=torch.bool, bias_holes=True)))
    assert launched is None or not any("general" in name for name in launched)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "1hqk"},
        {"bias": "b1qk", "head_dim": 128, "causal": True, "bias_holes": True},
        {"bias": "1h1k", "head_dim": 256, "window": (200, 90)},
        {"bias": "11qk", "mask": "11", "mask_kind": "blocks128", "dropout_p": 0.1},
    ],
    ids=str,
)
def test_a_bias_whose_rows_begin_anywhere(run, options, dtype):
    run(checking(LONG.but(q_length=200, k_length=651, batch=2, bias_dtype=dtype, **options)))


@pytest.mark.parametrize(
    "options", [{}, {"head_dim": 128, "causal": True}, {"head_dim": 256, "dropout_p": 0.1}], ids=str
)
@pytest.mark.parametrize("mask_heads", [1, 2])
def test_the_long_rows_of_a_mask_are_divided(run, options, mask_heads):
    def check(device):
        case = LONG.but(q_length=400, k_length=4200, **options)
        i, j = torch.arange(400)[:, None] + 3800, torch.arange(4200)
        # A window and the first keys, but a few rows of the last head keep all, and a tile none.
        keeps = (((i - j).abs() < 300) | (j < 3)).repeat(1, mask_heads, 1, 1)
        keeps[:, -1, 5:9], keeps[:, 0, 128:256] = True, False
        inputs = cases.build(case, device)
        mask = masks.from_dense(keeps.to(device))
        problem = inputs.problem._replace(mask_cells=mask.cells, mask_bitmaps=mask.bitmaps)
        found = cases.run_backend(selection.load("sm90"), inputs._replace(problem=problem), False)
        oracle.verify(found, *inputs[:3], inputs.problem._replace(bias=keeps.to(device)))

    launched = run(check, multiprocessors=23)
    assert launched is None or all(name.startswith("split") for name in launched)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"head_dim": 128, "sink": True}, "split_plain"),
        ({"head_dim": 128, "fp8": "qkv"}, "split_plain"),
        ({"head_dim": 256, "softcap": 3.0, "dtype": torch.float16}, "split_general"),
        ({"head_dim": 512, "k_length": 1500}, "wide_wide"),
    ],
    ids=str,
)
def test_a_nearly_empty_last_wave_is_divided(run, options, kernel):
    def check(device):
        case = LONG.but(q_length=1100, k_length=5000, heads=1 if device == "cpu" else 15)
        check_case(case.but(**options), "sm90", device, backward=False)

    assert run(check, multiprocessors=8) in (None, {kernel})


@pytest.mark.parametrize("options", [{}, {"head_dim": 128}, {"deterministic": True}], ids=str)
def test_a_large_group_is_divided_among_more_parts_than_some_tiles_have_blocks(run, options):
    def check(device):
        length, heads = (600, 7) if device == "cpu" else (1500, 37)
        case = Case("", length, length + 700, batch=1, heads=heads, kv_heads=1, causal=True)
        check_case(case.but(**options), "sm90", device)

    run(check, multiprocessors=13)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
def test_padded_keys_are_skipped(run, dtype):
    def check(device):
        heads = 1 if device == "cpu" else 32
        inputs = cases.build(Case("padded", 300, 900, batch=3, heads=heads), device)
        keeps = torch.arange(900) < torch.tensor([256, 1, 500])[:, None, None, None]
        bias = keeps if dtype is torch.bool else keeps.to(dtype).log()
        inputs = inputs._replace(problem=inputs.problem._replace(bias=bias.to(device)))
        sm90 = selection.load("sm90")
        clean = cases.run_backend(sm90, inputs, backward=False)
        oracle.verify(clean, *inputs[:4])
        inputs.v[:, 512:] = torch.nan  # which a weight of 0 would not hide
        assert torch.equal(cases.run_backend(sm90, inputs, backward=False).out, clean.out)

    run(check)


@pytest.mark.parametrize("head_dim", [32, 64, 128])
@pytest.mark.parametrize("slope", [1 / 16, -1 / 16, -1 / 200])
def test_scores_that_keep_rising_or_falling(run, head_dim, slope):
    def check(device):
        heads = 1 if device == "cpu" else 48
        case = LONG.but(head_dim=head_dim, scale=0.125, dtype=torch.float16)
        inputs = cases.build(case.but(heads=heads, kv_heads=heads), device)
        inputs.q[..., 0] = 8
        # They level off half way, so that the kernel must go back to betting.
        inputs.k[..., 0] = slope * torch.arange(-750, 750).clamp(min=0)[:, None]
        oracle.verify(cases.run_backend(selection.load("sm90"), inputs, False), *inputs[:4])

    run(check)


@pytest.mark.parametrize("multiprocessors", [5, 23, 132])
@pytest.mark.parametrize(
    "case",
    [
        Case("few-keys", 2100, 300, batch=1, heads=1, head_dim=128),
        Case("group-of-7", 900, batch=1, heads=7, kv_heads=1, causal=True),
        Case("keyless-rows", 1500, 600, batch=1, heads=1, causal=True, deterministic=True),
        Case("paired", 700, batch=1, heads=3, kv_heads=1, head_dim=160, causal=True),
        Case("options", 1100, 700, batch=1, heads=1, window=(300, -1), bias="11qk", dropout_p=0.1),
    ],
    ids=lambda case: case.name,
)
def test_tiles_over_keys_are_divided(run, case, multiprocessors):
    def check(device):
        check_case(
            case.but(batch=1 if device == "cpu" else 1 + multiprocessors % 4), "sm90", device
        )

    run(check, multiprocessors)


@pytest.mark.parametrize("shape", ["11qk", "111k"])
def test_a_bias_gradient_of_hundreds_of_terms(run, shape):
    case = Case("shared", 20, 260, batch=30, heads=10, head_dim=8, bias=shape)
    run(lambda device: check_case(case.but(bias_dtype=torch.float32), "sm90", device))


def test_a_bool_bias_in_aligned_rows_may_hold_any_byte(run):
    """Whole cells are read 16 bytes at a time, and the last ones by the byte."""

    def check(device):
        case = Case("", 150, 336, batch=1, bias="1hqk", bias_dtype=torch.bool, bias_holes=True)
        inputs = cases.build(case, device)
        keeps = inputs.problem.bias
        codes = keeps * torch.randint(1, 256, keeps.shape, dtype=torch.uint8, device=device)
        given = inputs._replace(problem=inputs.problem._replace(bias=codes.view(torch.bool)))
        oracle.verify(cases.run_backend(selection.load("sm90"), given), *inputs)

    run(check)
