"""What the compiler makes of the kernels, and how the build finds that compiler."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from build_tools import hip, hip_audit, hip_kernels, hip_loops
from build_tools.errors import BuildError
from build_tools.hip_loops import Opcodes
from flash_attn._core import amd

KERNELS = hip_kernels.select()
ONE_OF_EACH_PASS = [
    kernel
    for kernel in hip_kernels.select(
        "(forward|dqkv)_bf16_d128_p|(dq|decode)_fp16_d64($|_p)|dkv_bf16_d256"
    )
    if kernel.row
]


def by_name(kernel):
    return kernel.name


@pytest.mark.sampled(12)
@pytest.mark.parametrize("kernel", KERNELS, ids=by_name)
def test_every_kernel_passes_the_audit_for_gfx942(compiler, build_folder, extension, kernel):
    (code,) = hip_audit.read_bundle(build_folder / f"csrc/hip/{kernel.name}.hipfb", compiler)
    assert (code.name, code.architecture, code.faults()) == (kernel.name, "gfx942", [])
    if kernel.row:
        assert kernel.name in [name for _, name, *_ in extension.kernel_table()]
        load = "buffer_load_dwordx4" if kernel.row.variant == "_plain" else "global_load_dwordx4"
        load = "global_load_dwordx2" if "e4m3" in kernel.row.types else load
        assert code.steady_tile[load] and code.steady_tile["ds_read_b128"]
        assert code.steady_tile.matrix == code.opcodes.matrix
        assert not code.steady_tile["ds_bpermute_b32"]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("kernel", ONE_OF_EACH_PASS, ids=by_name)
def test_each_pass_passes_the_audit_for_other_targets(compiler, kernel, tmp_path):
    bundle = hip_kernels.compile_kernel(kernel, compiler, ["gfx90a", "gfx950"], tmp_path)
    cdna2, cdna4 = hip_audit.read_bundle(bundle, compiler)
    assert (cdna2.architecture, cdna4.architecture) == ("gfx90a", "gfx950")
    assert cdna2.faults() == cdna4.faults() == []
    assert cdna2.steady_tile.starting("v_mfma_f32_16x16x16")
    assert cdna4.steady_tile.starting("v_mfma_f32_16x16x32")
    assert cdna4.steady_tile["ds_read_b64_tr_b16"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "name",
    [
        "decode_fp16_d128",
        "decode_bf16_e4m3_bf16_d128",
        "dkv_fp16_d128_general",
        "dkv_bf16_d128_general",
    ],
)
def test_rdna_kernels_nearest_their_limit_pass_the_audit(compiler, name, tmp_path):
    *_, kernel = hip_kernels.select(name)
    bundle = hip_kernels.compile_kernel(kernel, compiler, amd.RDNA, tmp_path)
    objects = hip_audit.read_bundle(bundle, compiler)
    assert tuple(code.architecture for code in objects) == amd.RDNA
    assert all(code.faults() == [] and code.steady_tile.starting("v_wmma") for code in objects)


def test_a_build_leaves_out_what_none_of_its_targets_can_have():
    def passes(*architectures):
        rows = [kernel.row for kernel in hip_kernels.select("fp16", architectures) if kernel.row]
        return "dqkv" in {row.computes for row in rows}, max(row.head_dim for row in rows)

    assert passes("gfx1100") == (False, 128)
    assert passes("gfx90a") == (False, 256)
    assert passes("gfx1100", "gfx942") == (True, 256)


def test_budgets_are_for_kernels_that_are_audited_here():
    for name, architecture in hip_audit.BUDGETS:
        assert name in map(by_name, KERNELS if architecture == "gfx942" else ONE_OF_EACH_PASS)


def listing(*lines):
    """As llvm-objdump prints it. A branch is its opcode and the number of the line it leads to."""
    text = ""
    for number, line in enumerate(lines):
        opcode, _, target = line.partition(" ")
        arrow = f" <k+0x{4 * int(target):x}>" if target else ""
        text += f"\t{opcode} v0  // {0x1900 + 4 * number:012X}: BF800000{arrow}\n"
    return hip_loops.parse(text)


def test_steady_tile_has_every_product_and_no_optional_work():
    tile = hip_loops.steady_tile(
        listing(
            *("v_before", "s_cbranch_scc1 9", "v_mfma_f32"),  # a hidden tile skips to the barrier
            *("s_cbranch_vccz 5", "v_rescale", "s_cbranch_execz 7", "v_some_lanes"),
            *("v_exp_f32", "v_mfma_f32", "s_barrier", "s_cbranch_scc0 1", "v_after", "s_endpgm"),
        )
    )
    assert (tile.matrix, tile.other_vector, tile["v_some_lanes"]) == (2, 2, 1)


@pytest.mark.parametrize(
    ("before", "inside", "matrix"),
    [
        ("s_cbranch_scc1 4", "global_load_dword", 1),
        ("s_nop", "global_load_dword", 0),
        ("s_cbranch_scc1 4", "global_atomic_cmpswap", 0),
        ("s_cbranch_scc1 4", "buffer_load_dwordx4", 0),
    ],
)
def test_only_a_mask_may_have_a_loop_of_its_own(before, inside, matrix):
    code = listing(
        *("v_before", before, inside, "s_cbranch_scc0 2"),
        *("v_mfma_f32", "s_barrier", "s_cbranch_scc0 1", "s_endpgm"),
    )
    tile = hip_loops.steady_tile(code, takes_masks=True)
    assert (tile.matrix, tile[inside]) == (matrix, 0)
    assert hip_loops.steady_tile(code).matrix == 0


@pytest.mark.parametrize(("others", "fits"), [(192, True), (193, False)])
def test_audit_holds_the_forward_to_its_budget(others, fits):
    tile = Opcodes(v_mfma_f32=64, v_add_f32=others, s_add_i32=500)
    code = hip_audit.CodeObject("forward_bf16_d128_plain", "gfx942", 8, 0, 0, tile, tile)
    assert (code.faults() == []) == fits


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "general"])
def test_gfx90a_alone_keeps_units_in_lds_and_does_not_spill(compiler, tmp_path, variant):
    *_, kernel = hip_kernels.select(f"forward_fp16_d128_{variant}")  # the nearest to its limit
    bundle = hip_kernels.compile_kernel(kernel, compiler, ["gfx90a", "gfx942"], tmp_path)
    cdna2, cdna3 = hip_audit.read_bundle(bundle, compiler)
    assert cdna2.faults() == [] and cdna2.lds_bytes % 1024 > 0 == cdna3.lds_bytes % 1024


def test_audit_finds_scratch_flat_loads_and_no_mfma(compiler, tmp_path):
    source, bundle = tmp_path / "slow.hip", tmp_path / "slow.hipfb"
    source.write_text("""
        extern "C" __attribute__((global)) void slow(int** data) {
          volatile int spilled[300];
          int* mine = data[__builtin_amdgcn_workitem_id_x()];
          spilled[mine[0]] = 1;
          mine[1] = spilled[mine[2]] + *reinterpret_cast<int*>(long(mine[3]));
        }
    """)
    subprocess.run([*hip.compile_command(compiler, ["gfx942"]), source, "-o", bundle], check=True)
    with pytest.raises(BuildError, match=r"no loop of matrix.*\n.*bytes of scratch\n.*flat loads"):
        hip_audit.audit([bundle])


@pytest.mark.parametrize(("architecture", "fits"), [("gfx942", False), ("gfx950", True)])
def test_audit_knows_each_targets_lds(architecture, fits):
    tile = Opcodes(v_mfma_f32=1)
    code = hip_audit.CodeObject("k", architecture, 8, 65540, 0, tile, tile)
    assert (code.faults() == []) == fits


def test_runtime_declarations_match_the_hip_headers(compiler):
    triton = importlib.util.find_spec("triton") or pytest.skip("needs triton, for HIP's headers")
    include = Path(triton.submodule_search_locations[0], "backends/amd/include")
    source = Path(__file__).with_name("declarations.cpp")
    flags = [*hip.SEMANTIC_FLAGS, "-D__HIP_PLATFORM_AMD__", "-isystem", include, "-fsyntax-only"]
    answer = subprocess.run([compiler, *flags, source], capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr


def test_supported_leaves_out_targets_without_kernels(compiler):
    asked = ["gfx1030", "gfx1100", "gfx950", "gfx9999"]
    assert hip.supported(compiler, asked) == ["gfx1100", "gfx950"]


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No compiler anywhere. `install(path, works)` adds one under a temporary folder."""
    for name in ("HIPCXX", "ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(hip, "DEFAULT_ROCM_PATH", tmp_path / "opt/rocm")

    def install(relative_path, works=True):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\nexit {0 if works else 1}\n")
        path.chmod(0o755)
        return path

    return install


def test_compilers_are_tried_from_the_most_specific(bare_machine, monkeypatch, tmp_path):
    assert hip.find_compiler() is None
    bare_machine("bin/clang++-30", works=False)
    assert hip.find_compiler() is None
    for path in ("bin/clang++", "bin/clang++-9", "bin/clang++-22", "opt/rocm/llvm/bin/clang++"):
        installed = bare_machine(path)
        assert hip.find_compiler() == installed
    installed = bare_machine("mine/lib/llvm/bin/clang++")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "mine"))
    assert hip.find_compiler() == installed
    monkeypatch.setenv("HIPCXX", "clang++-9")
    assert hip.find_compiler() == tmp_path / "bin/clang++-9"


def test_missing_hipcxx_is_an_error(bare_machine, monkeypatch):
    bare_machine("bin/clang++")
    monkeypatch.setenv("HIPCXX", "/nowhere/clang++")
    with pytest.raises(BuildError, match="HIPCXX is /nowhere/clang"):
        hip.find_compiler()
