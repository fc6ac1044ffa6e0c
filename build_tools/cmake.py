"""Hands a plan to CMake and ninja. Internal."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from build_tools import headers, targets
from build_tools.errors import BuildError
from build_tools.plan import Plan

SOURCE = Path(__file__).resolve().parents[1]
BYTES_PER_JOB = 2 << 30


def build(plan: Plan, parent: Path, sources: Path = SOURCE / "csrc") -> Path:
    """Compiles the plan's modules into a folder under `parent`, and returns that folder."""
    compilers = _compiler_settings(plan)
    # CMake forgets its settings when a compiler changes, so each set has a folder of its own.
    folder = parent / f"cmake-{hashlib.sha256(repr(compilers).encode()).hexdigest()[:8]}"
    architectures = {name: ";".join(module.architectures) for name, module in plan.modules.items()}
    cuda = plan.modules.get("cuda")
    settings = compilers | {
        "CMAKE_MAKE_PROGRAM": _tool("ninja"),
        "Python_EXECUTABLE": sys.executable,
        "FLASH_CUDA_ARCHS": architectures.get("cuda", ""),
        "FLASH_SM80_ARCHS": ";".join(targets.sm80_targets(cuda.architectures) if cuda else ()),
        "FLASH_HIP_ARCHS": architectures.get("hip", ""),
        "FLASH_SOURCES": sources,
        "FLASH_KERNELS": plan.kernel_filter,
        "FLASH_TRAP_ON_DEADLOCK": os.environ.get("FLASH_ATTN_TRAP_ON_DEADLOCK") == "1",
        "FLASH_FOR_RACECHECK": os.environ.get("FLASH_ATTN_FOR_RACECHECK") == "1",
        "FLASH_PYBIND11_INCLUDE": headers.pybind11_include(),
        "FLASH_DLPACK_HEADER": headers.dlpack_header(),
        "FLASH_XLA_INCLUDE": headers.xla_include() or "",
    }
    jobs = job_count()
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    _cmake("-S", SOURCE, "-B", folder, "-G", "Ninja", *definitions)
    _cmake("--build", folder, "--parallel", str(jobs))
    return folder


def cuda_objects(folder: Path) -> list[Path]:
    """The compiled device code in a folder that `build` gave."""
    names = (folder / "cuda_objects.txt").read_text().split(";")
    return [Path(name) for name in names if name.endswith(".cu.o")]


def job_count() -> int:
    if asked := os.environ.get("MAX_JOBS"):
        if not asked.isdecimal() or int(asked) < 1:
            raise BuildError(f"MAX_JOBS is {asked!r}, but must be a positive integer.")
        return int(asked)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB), 1)


def _compiler_settings(plan: Plan) -> dict[str, object]:
    host = next(iter(plan.modules.values())).host_compiler.path
    settings: dict[str, object] = {"CMAKE_CXX_COMPILER": host}
    if cuda := plan.modules.get("cuda"):
        settings |= {"CMAKE_CUDA_COMPILER": cuda.compiler.path, "CMAKE_CUDA_HOST_COMPILER": host}
        # NVIDIA's PyPI toolkit keeps in lib/ what its nvcc looks for in lib64/.
        libraries = cuda.compiler.path.parents[1] / "lib"
        if (libraries / "libcudart_static.a").exists():
            settings["CMAKE_CUDA_FLAGS_INIT"] = f"-L{libraries}"
    if hip := plan.modules.get("hip"):
        settings["FLASH_HIP_COMPILER"] = hip.compiler.path
    return settings


def _tool(name: str) -> str:
    # The second place serves a virtual environment that is used without being activated.
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if found is None:
        raise BuildError(f"{name} was not found: pip install {name}")
    return found


def _cmake(*arguments: str | Path) -> None:
    if subprocess.run([_tool("cmake"), *arguments]).returncode:
        raise BuildError(
            "Compiling the kernels failed, for the reason above. If a compiler was killed for "
            "want of memory, set MAX_JOBS lower."
        )
