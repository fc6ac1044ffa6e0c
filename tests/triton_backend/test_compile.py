"""The kernels compile for GPUs that are absent, and use their matrix instructions."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from itertools import product
from pathlib import Path

import pytest
import torch

from flash_attn._problem import Problem
from flash_attn.backends.triton import _tiles
from flash_attn.backends.triton._variant import Variant

MATRIX_INSTRUCTIONS = {
    "gfx90a": "v_mfma",
    "gfx942": "v_mfma",
    "gfx950": "v_mfma",
    "gfx1100": "v_wmma",
    "gfx1201": "v_wmma",
    "sm86": "mma",
}
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MANY = pytest.mark.cross_compile
TRAINING = ("forward", "dq", "dkdv")
WITHOUT_PRODUCTS = ("join", "merge", "plan", "walk")


def compile_ahead(*arguments):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.triton_backend.compile_ahead", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-8000:]
    reports = list(map(json.loads, run.stdout.splitlines()))
    assert reports
    return reports


@pytest.mark.sampled(6)
@pytest.mark.parametrize("gpu", MATRIX_INSTRUCTIONS)
def test_every_kernel_compiles(gpu):
    kernels = [*TRAINING, "dbias", "decode", *WITHOUT_PRODUCTS]
    reports = compile_ahead(gpu, "--width", "64", "--kernels", *kernels)
    for kernel, report in zip(kernels, reports, strict=True):
        assert report["matrix"] == [MATRIX_INSTRUCTIONS[gpu]] * (kernel not in WITHOUT_PRODUCTS)
    with_scratch = {report["kernel"]: report for report in reports if report["scratch"]}
    is_known = gpu == "gfx90a" and version("triton").startswith("3.8.")
    if is_known and list(with_scratch) == ["dkdv"] and with_scratch["dkdv"]["spills"] == 0:
        pytest.xfail("Triton 3.8 reserves scratch for this kernel, though nothing spills to it")
    assert not with_scratch


@pytest.mark.slow
def test_an_unaligned_cache_is_read_without_spills():
    hopper, cdna = compile_ahead("sm90", "gfx942", "--kernels", "odd")
    assert hopper["scratch"] == 0 and cdna["spills"] == 0


@pytest.mark.slow
def test_laps_and_trees_add_no_spill_to_the_steady_loop():
    plain, *others = compile_ahead("sm90", "--width", "64", "--kernels", "forward", "laps", "tree")
    for report in others:
        assert report["matrix"] == ["wgmma"], report
        assert report["steady_spills"] <= plain["steady_spills"], report


@pytest.mark.slow
def test_patterns_keep_the_pipelines_buffers_and_do_not_spill():
    arguments = "sm90", "--width", "64", "--kernels", "forward", "dkdv"
    plain = compile_ahead(*arguments)
    for pattern in ("chunks", "bitmaps", "intervals"):
        patterned = compile_ahead(*arguments, "--pattern", pattern)
        for without, report in zip(plain, patterned, strict=True):
            assert report["matrix"] == ["wgmma"] and report["shared"] == without["shared"], report
            assert report["steady_spills"] == 0, report


@pytest.mark.slow
def test_latent_and_fp8_caches_compile_without_fp8_instructions():
    for report in compile_ahead("sm80", "gfx942", "--kernels", "mla16", "kv8", "round"):
        assert report["matrix"] == ["mma" if report["gpu"] == "sm80" else "v_mfma"], report
        assert report.get("steady_spills", report.get("spills")) == 0, report


@pytest.mark.slow
def test_the_fp8_append_compiles():
    reports = compile_ahead("sm80", "gfx942", "--kernels", "append")
    assert [report["scratch"] for report in reports] == [0, 0]


def test_a_latent_cache_takes_one_buffer_for_keys_and_values():
    (report,) = compile_ahead("sm90", "--kernels", "mla128", "--tile", "64", "32", "8", "2")
    queries_and_two_steps = (64 + 2 * 32) * 576 * 2
    assert report["matrix"] == ["wgmma"] and report["shared"] < 1.1 * queries_and_two_steps


@pytest.mark.slow
def test_lifting_kernels_compile():
    reports = compile_ahead("gfx90a", "--dtype", "float16", "--width", "64", "--kernels", *TRAINING)
    for report in reports:
        assert report["matrix"] == ["v_mfma"] and report["scratch"] == 0


def test_only_fp16_on_gfx90a_lifts():
    from .compile_ahead import GPUS

    lifting = [
        (name, q.dtype)
        for name, gpu in GPUS.items()
        for q in (torch.empty(64, dtype=x) for x in DTYPES)
        if _tiles.choose_variant("dq", gpu, q, q, Problem(0.1)).lifts
    ]
    assert lifting == [("gfx90a", torch.float16)]


@pytest.mark.slow
def test_the_widest_general_kernels_fit_an_mi300():
    reports = compile_ahead("gfx942", "--options", "all", "--width", "512", "--kernels", *TRAINING)
    for report in reports:
        assert report["matrix"] == ["v_mfma"] and report["shared"] <= 65536
        assert report["spills"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "gfx942 --kernels forward dq dkdv decode prefill",
        "gfx950 --kernels forward dq dkdv",
        "gfx942 --options all --kernels forward dq dkdv",
        "gfx942 --large --kernels forward dkdv decode",
        pytest.param("gfx942 --width 256 --options none all --kernels forward dq dkdv", marks=MANY),
        pytest.param("gfx90a --dtype float16 --kernels forward dq dkdv", marks=MANY),
    ],
)
def test_cdna_runs_two_waves_without_spills_and_buffers_all_but_large_tensors(arguments):
    for report in compile_ahead(*arguments.split()):
        assert report["waves"] >= 2 and report["spills"] == 0, report
        if "--large" in arguments:
            assert "global" in report["steady_loads"] and not report["ranged_pointers"], report
        else:
            assert report["steady_loads"] == ["buffer"], report


@pytest.mark.slow
def test_rdna3_does_not_spill_at_head_size_128():
    for report in compile_ahead("gfx1100", "--kernels", *TRAINING):
        assert report["scratch"] == 0, report


@MANY
@pytest.mark.parametrize(("gpu", "count"), [("gfx942", "spills"), ("sm120", "steady_spills")])
def test_the_spills_of_too_large_a_tile_are_seen(gpu, count):
    (report,) = compile_ahead(gpu, "--kernels", "dkdv", "--tile", "128", "32", "4", "1")
    assert report[count] > 0


@MANY
@pytest.mark.parametrize(
    "arguments",
    [
        "--width 128",
        "--width 64 256 512 --kernels forward dq dkdv decode",
        "--width 128 --options all --kernels forward dq dkdv",
        "--width 256 --options all --kernels forward",
        "--width 64 --options unaligned --kernels forward dkdv",
        "--width 128 --dtype float32 --kernels forward dq dkdv",
    ],
)
def test_blackwell_fits_and_has_no_spill_in_a_steady_loop(arguments):
    for report in compile_ahead("sm100", "sm120", *arguments.split()):
        assert report["steady_spills"] == 0, report
        assert report["shared"] <= (99 if report["gpu"] == "sm120" else 227) * 1024, report
        assert report["tensor_columns"] <= 512, report
        if report["kernel"] not in WITHOUT_PRODUCTS and "float32" not in arguments:
            assert report["matrix"], report


@pytest.mark.slow
def test_the_disk_cache_key_does_not_depend_on_the_order_of_compiling():
    first, second = (
        compile_ahead("gfx942", "--width", "64", "--kernels", *order)
        for order in (("forward", "dq"), ("dq", "forward"))
    )
    assert first == second[::-1]


def test_key_tiles_step_within_the_statistics_of_one_query_tile():
    from .compile_ahead import GPUS

    problems = [Problem(0.1), Problem(0.1, softcap=1.0), Problem(0.1, bias=torch.empty(1, 1, 8, 8))]
    assert {gpu.family for gpu in GPUS.values()} == _tiles._SIXTEEN_BIT_TILES.keys()
    for gpu, width, dtype, problem in product(GPUS.values(), _tiles.WIDTHS, DTYPES, problems):
        q = torch.empty(width, dtype=dtype)
        dq, dkdv = (_tiles.choose_variant(name, gpu, q, q, problem) for name in ("dq", "dkdv"))
        assert dq.rows % dkdv.step == 0


def test_leaner_variants_keep_the_grid():
    variant, loops = Variant(rows=128, step=64, stages=2), []
    while variant := variant.leaner():
        loops.append((variant.rows, variant.step, variant.stages))
    assert loops == [(128, 64, 1), (128, 32, 1), (128, 16, 1)]


@pytest.mark.slow
def test_rotary_compiles():
    reports = compile_ahead("sm90", "gfx942", "--kernels", "rotary", "positions")
    assert [report["scratch"] for report in reports] == [0] * 4


@MANY
def test_what_completes_cudnn_compiles_for_blackwell():
    kernels = ("delta", "search", "redo_dq", "redo_dkdv")
    reports = compile_ahead("sm100", "--kernels", *kernels)
    assert [bool(report["matrix"]) for report in reports] == [False, False, True, True]
