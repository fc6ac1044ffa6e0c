"""A kernel for a type that its code does not know fails to compile."""

import subprocess
from dataclasses import replace

import pytest

from build_tools import cmake, compilers, cuda_units, decode_kernels, kernel_table

pytestmark = pytest.mark.sampled(4)


@pytest.mark.parametrize(
    ("types", "complaint"),
    [
        (("bf16", "bf16", "fp16"), None),
        (("bf16", "bf16", "fp32"), "incomplete type"),
        (("bf16", "fp16", "bf16"), "no loader converts K and V"),
    ],
)
def test_a_row_of_other_types(tmp_path, monkeypatch, types, complaint):
    monkeypatch.setitem(kernel_table.TYPES, "fp32", ("float32", "kFloat32"))
    row = replace(decode_kernels.KERNELS[0], types=types)
    monkeypatch.setattr(decode_kernels, "KERNELS", (row,))
    *_, source = cuda_units.generate(tmp_path, ["sm_80"], [], "decode")
    nvcc = compilers.find_nvcc(("sm_80",), compilers.find_host_compiler()).path
    flags = ["-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_80", f"-I{cmake.SOURCE}/csrc"]
    command = [nvcc, *flags, "--ptx", source, "-o", tmp_path / "kernel.ptx"]
    answer = subprocess.run(command, capture_output=True, text=True)
    assert complaint in answer.stderr if complaint else answer.returncode == 0, answer.stderr
