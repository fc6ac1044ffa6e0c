"""Compiles the product's CUDA sources for the host."""

import fcntl
import hashlib
import importlib.util
import os
import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_tools import compilers, cuda_units, headers
from build_tools.targets import HOPPER

SOURCES = Path(__file__).parent
CSRC = SOURCES.parents[1] / "csrc"
# Kept between runs, so that only what changed is compiled again.
BUILD = CSRC.parent / "build" / "cuda-emulator"


def load():
    spec = importlib.util.spec_from_file_location("emulated_cuda", build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build():
    return link("emulated_cuda.so", units, "-shared")


def build_program(source):
    """A test of device code that needs no binding."""
    return link(source.stem, lambda: [["-O1", source], *emulator_units()])


def link(name, list_units, *options):
    host = compilers.find_host_compiler()
    (BUILD / "cuda" / "ptx").mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Empty headers hide the real wrappers, which instructions.h replaces.
        for wrappers in (CSRC / "cuda" / "ptx").iterdir():
            (BUILD / "cuda" / "ptx" / wrappers.name).touch()
        (BUILD / "wgmma.cuh").touch()
        (BUILD / "dlpack.h").write_bytes(headers.dlpack_header().read_bytes())
        folders = (SOURCES, BUILD, CSRC, headers.pybind11_include(), sysconfig.get_path("include"))
        command = [host.path, "-std=c++20", "-fPIC", "-fvisibility=hidden", "-DFLASH_HOST_TENSORS"]
        command += ["-fno-strict-aliasing", "-ffp-contract=off", *(f"-I{x}" for x in folders)]
        # g++ would call an initialiser for `extern __shared__`, which has none.
        command += ["-fno-extern-tls-init", "-Wno-psabi", f"-I{cuda_include(host)}"]
        # g++ otherwise collects its garbage from 128 MB on, and faults the pages in again.
        command += ["--param=ggc-min-heapsize=500000"]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_once, ([*command, *unit] for unit in list_units())))
        linked = BUILD / f"{digest(repr(objects).encode())}-{name}"
        if not linked.exists():
            subprocess.run([host.path, *options, *objects, "-o", linked], check=True)
    return linked


def units():
    """Each source after its options. Joining the kernels saves parsing CUDA's headers for each."""
    generated = cuda_units.generate(BUILD / "generated", ["sm_80", HOPPER], ["sm_80"], "")
    for part in (
        "(sm80|decode)_fp16",
        "(sm80|decode)_bf16",
        "sm90_fp16",
        "sm90_bf16",
        "sm90_e4m3",
        "short|medium",
    ):
        included = [f"-include{path}" for path in generated if re.match(part, path.name)]
        yield ["-O1", "-includecuda/common/device.h", *included, "-xc++", os.devnull]
    yield ["-O0", BUILD / "generated" / "table.cpp"]
    yield ["-O0", SOURCES / "module.cpp"]
    yield ["-O2", SOURCES / "kernels.cpp"]
    yield ["-O1", SOURCES / "hopper_kernels.cpp"]
    yield from emulator_units()


def emulator_units():
    for name in ("instructions.cpp", "wgmma.cpp"):
        yield ["-O3", "-march=native", SOURCES / name]
    for name in ("threads.cpp", "tma.cpp"):
        yield ["-O2", SOURCES / name]


def cuda_include(host):
    nvcc = compilers.find_nvcc((), host).path
    plan = subprocess.run([nvcc, "--dryrun", "-E", "probe.cu"], capture_output=True, text=True)
    return re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)[1]


def compile_once(command):
    source = subprocess.run([*command, "-E", "-P"], check=True, stdout=subprocess.PIPE).stdout
    target = BUILD / f"{digest(repr(command).encode() + source)}.o"
    if not target.exists():
        subprocess.run([*command, "-c", "-o", target], check=True)
    return target


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]
