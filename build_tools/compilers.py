"""Finds the host, CUDA and HIP compilers and checks that they can do the job. Internal."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from build_tools import hip
from build_tools.errors import BuildError

# The first with cudaGetDriverEntryPointByVersion, which spares us linking the driver.
OLDEST_CUDA = (12, 5)
OLDEST_DRIVER = {12: 525, 13: 580}
DEFAULT_CUDA_HOME = Path("/usr/local/cuda")
CUDA_REMEDY = (
    f"Install the CUDA toolkit, {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later, and point CUDA_HOME "
    "at it. docs/install.md shows how to get one with pip."
)
HOST_REMEDY = "Install g++ 11 or later, or point CXX at it."
NEEDS_CPP20 = "#if __cplusplus < 202002L\n#error no C++20\n#endif\n"


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str


def find_host_compiler() -> Compiler:
    if sys.platform != "linux":
        raise BuildError(f"GPU kernels are built on Linux only, and this is {sys.platform}.")
    name = os.environ.get("CXX") or "c++"
    found = shutil.which(name)
    if found is None:
        raise BuildError(f"The C++ compiler {name} was not found. {HOST_REMEDY}")
    if complaint := _preprocess(Path(found), "probe.cpp"):
        raise BuildError(f"{found} cannot compile C++20: {complaint}\n{HOST_REMEDY}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python.h was not found. Install this Python's headers (python3-dev).")
    return Compiler(Path(found), _output(Path(found), "--version").partition("\n")[0])


def find_nvcc(architectures: tuple[str, ...], host: Compiler) -> Compiler:
    nvcc = _locate_nvcc()
    release = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    if release is None:
        raise BuildError(f"{nvcc} does not report a CUDA release. {CUDA_REMEDY}")
    version = f"{release[1]}.{release[2]}"
    if (int(release[1]), int(release[2])) < OLDEST_CUDA:
        raise BuildError(f"{nvcc} is CUDA {version}, which is too old. {CUDA_REMEDY}")
    known = re.findall(r"\d+", _output(nvcc, "--list-gpu-code"))
    for architecture in architectures:
        if architecture.partition("_")[2].removesuffix("a") not in known:
            raise BuildError(
                f"{nvcc} (CUDA {version}) cannot compile for {architecture}. Point CUDA_HOME at a "
                "newer toolkit, or leave that entry out of TORCH_CUDA_ARCH_LIST."
            )
    if complaint := _preprocess(nvcc, "probe.cu", "-ccbin", str(host.path)):
        raise BuildError(
            f"{nvcc} (CUDA {version}) does not work with {host.version}: {complaint}\n"
            "Point CXX at a g++ that this CUDA supports, or CUDA_HOME at another, whole toolkit."
        )
    return Compiler(nvcc, version)


def check_driver(nvcc: Compiler, driver_version: str) -> None:
    """The CUDA runtime is linked in, so the driver must be of its generation or newer."""
    oldest = OLDEST_DRIVER.get(int(nvcc.version.partition(".")[0]), 0)
    if int(driver_version.partition(".")[0]) < oldest:
        raise BuildError(
            f"Code from CUDA {nvcc.version} needs driver {oldest} or later, and this machine has "
            f"{driver_version}. Update the driver, or point CUDA_HOME at an older toolkit."
        )


def find_hip_compiler(architectures: tuple[str, ...]) -> Compiler:
    remedy = "Install ROCm or a recent clang, or point HIPCXX at its clang++."
    clang = hip.find_compiler()
    if clang is None:
        raise BuildError(f"No HIP compiler was found. {remedy}")
    supported = hip.supported(clang, list(architectures))
    if missing := [name for name in architectures if name not in supported]:
        raise BuildError(f"{clang} cannot compile for {', '.join(missing)}. {remedy}")
    return Compiler(clang, _output(clang, "--version").partition("\n")[0])


def _locate_nvcc() -> Path:
    for variable, suffix in (("CUDACXX", ""), ("CUDA_HOME", "bin/nvcc"), ("CUDA_PATH", "bin/nvcc")):
        if value := os.environ.get(variable):
            if found := shutil.which(str(Path(value, suffix))):
                return Path(found).absolute()
            raise BuildError(f"{variable} is {value}, but nvcc is not there. {CUDA_REMEDY}")
    if found := shutil.which("nvcc") or shutil.which(str(DEFAULT_CUDA_HOME / "bin/nvcc")):
        return Path(found).absolute()
    raise BuildError(f"nvcc was not found. {CUDA_REMEDY}")


def _preprocess(compiler: Path, file_name: str, *flags: str) -> str:
    """What the compiler says if it refuses a C++20 file, else nothing."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, file_name)
        source.write_text(NEEDS_CPP20)
        command = [str(compiler), *flags, "-std=c++20", "-E", str(source)]
        answer = subprocess.run(command, capture_output=True, text=True)
    return (answer.stderr.strip() or "it failed in silence") if answer.returncode else ""


def _output(compiler: Path, flag: str) -> str:
    return subprocess.run([compiler, flag], capture_output=True, text=True).stdout
