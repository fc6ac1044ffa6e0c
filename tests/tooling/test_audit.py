"""The audit, on kernels that nvcc really compiled."""

import re
from pathlib import Path

import pytest

from build_tools import audit, compilers, keep_log, sass
from build_tools.control_flow import ControlFlow
from build_tools.errors import BuildError

SAMPLES = Path(__file__).with_name("audit_samples.cu")


@pytest.fixture(scope="module")
def nvcc():
    try:
        return str(compilers.find_nvcc(("sm_90a",), compilers.find_host_compiler()).path)
    except BuildError as error:
        pytest.skip(str(error))


@pytest.fixture
def compile_sample(nvcc, tmp_path):
    def compile_sample(name, kind="-cubin"):
        path = tmp_path / "sample.o"
        flags = ["-gencode=arch=compute_90a,code=sm_90a", f"-DSAMPLE={name}", kind]
        assert keep_log.main([nvcc, *flags, str(SAMPLES), "-o", str(path)]) == 0
        return path

    return compile_sample


def test_a_clean_object_passes_and_its_registers_are_listed(compile_sample, capsys):
    audit.audit([compile_sample("CLEAN", "-c")])
    assert re.search(r"sm_90a +[1-9]\d +0 +sample", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("SERIALISED", "C7510.*serialized"),
        ("UNBOUNDED_REGISTERS", "setmaxnreg' ignored"),
        ("SPILLING", "spills registers in a steady loop"),
    ],
)
def test_slow_code_fails(compile_sample, name, fault):
    with pytest.raises(BuildError, match=fault):
        audit.audit([compile_sample(name)])


def test_a_spill_in_an_outer_loop_passes(compile_sample):
    path = compile_sample("SPILLING_OUTSIDE")
    (kernel,) = sass.read_kernels(path)
    loads = {i.address for i in kernel.instructions if i.opcode == "LDL"}
    assert ControlFlow(kernel.instructions).innermost_loops(loads)
    audit.audit([path])


def test_nothing_to_look_at_is_no_pass(tmp_path):
    with pytest.raises(BuildError, match="no kernel"):
        audit.audit([])
    with pytest.raises(BuildError, match="log is missing"):
        audit.audit([tmp_path / "sample.o"])


def spill_addresses(*lines):
    listing = [f"   /*{16 * number:04x}*/  {line} ;" for number, line in enumerate(lines)]
    kernel = sass.Kernel("listing", "sm_90a", 0, 0, list(map(sass.parse_instruction, listing)))
    return [spill.address for spill in audit.steady_spills(kernel)]


def test_a_barrier_wait_inside_the_steady_loop_hides_no_spill():
    assert spill_addresses(
        "NOP",
        "LDL R0, [R1]",
        "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2",
        "@!P0 BRA 0x20",
        "HGMMA.64x8x16.F32 R24, gdesc[UR8], R24, gsb0",
        "BRA.U UP0, 0x10",
        "EXIT",
    ) == [0x10]


def test_a_loop_entered_in_its_middle_is_a_loop():
    assert spill_addresses(
        "BRA 0x30",
        "HMMA.16816.F32 R4, R8, R12, R4",
        "LDL R0, [R1]",
        "@P0 BRA 0x10",
        "EXIT",
    ) == [0x20]


def test_a_jump_back_from_cold_code_is_no_loop():
    assert not spill_addresses(
        "@!P0 BRA 0x50",
        "STL [R1], R0",
        "HMMA.16816.F32 R4, R8, R12, R4",
        "@P1 BRA 0x20",
        "EXIT",
        "HMMA.16816.F32 R4, R8, R12, R4",
        "LDL R0, [R1]",
        "BRA 0x10",
    )
