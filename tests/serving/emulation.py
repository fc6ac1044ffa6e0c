"""Builds the product's decode kernels and bindings for the host, and makes a backend of them."""

import fcntl
import hashlib
import importlib.util
import re
import subprocess
import sysconfig
from pathlib import Path

from build_tools import compilers, headers
from flash_attn.backends.decode import DecodeBackend

SOURCES = Path(__file__).with_name("emulator")
CSRC = Path(__file__).parents[2] / "csrc"
# Kept between runs, so that only what changed is compiled again.
BUILD = CSRC.parent / "build" / "decode-tests"
FLAGS = {
    # g++ would call an initialiser for `extern __shared__`, which has none.
    "kernels.cpp": ["-O2", "-fno-extern-tls-init"],
    "threads.cpp": ["-O2"],
    "module.cpp": ["-O0"],
}


class EmulatedBackend(DecodeBackend):
    def __init__(self):
        super().__init__()
        spec = importlib.util.spec_from_file_location("emulated_decode", build())
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def device_refusal(self, q):
        return None


def build():
    host = compilers.find_host_compiler()
    (BUILD / "cuda" / "ptx").mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Empty headers hide the real wrappers, which instructions.h replaces.
        for wrappers in (CSRC / "cuda" / "ptx").iterdir():
            (BUILD / "cuda" / "ptx" / wrappers.name).touch()
        (BUILD / "dlpack.h").write_bytes(headers.dlpack_header().read_bytes())
        folders = (SOURCES, BUILD, CSRC, headers.pybind11_include(), sysconfig.get_path("include"))
        command = [host.path, "-std=c++20", "-fPIC", "-fvisibility=hidden", "-DFLASH_HOST_TENSORS"]
        command += ["-fno-strict-aliasing", "-ffp-contract=off", *(f"-I{x}" for x in folders)]
        command.append(f"-I{cuda_include(host)}")
        objects = [compile_once([*command, *FLAGS[name], SOURCES / name]) for name in FLAGS]
        library = BUILD / f"emulated_decode-{digest(repr(objects).encode())}.so"
        if not library.exists():
            subprocess.run([host.path, "-shared", *objects, "-o", library], check=True)
    return library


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
