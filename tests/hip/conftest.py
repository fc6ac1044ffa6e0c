"""The compiler, the built extension and the emulated backend."""

import contextlib
import fcntl

import pytest
import torch
from serving.conftest import Target

from build_tools import hip
from flash_attn.backends import selection

from . import emulation


@contextlib.contextmanager
def build_lock():
    """Parallel workers share the build folder."""
    emulation.BUILD.mkdir(parents=True, exist_ok=True)
    with open(emulation.BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def compiler():
    return hip.find_compiler() or pytest.skip("no clang that compiles HIP: see docs/amd.md")


@pytest.fixture(scope="session")
def build_folder(compiler):
    with build_lock():
        return emulation.build_extension(compiler)


@pytest.fixture(scope="session")
def extension(build_folder):
    return emulation.import_extension(build_folder)


@pytest.fixture(scope="session")
def emulator(compiler):
    if torch.version.hip:
        pytest.skip("the extension would find PyTorch's HIP runtime before the emulator")
    with build_lock():
        return emulation.load_emulator(compiler)


@pytest.fixture
def emulated(extension, emulator):
    """A fresh backend on the emulator, which the public functions know as "hip"."""
    backend = emulation.EmulatedBackend(extension)
    with selection.substitute("hip", backend):
        yield backend


@pytest.fixture
def target(emulated, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_BACKEND", "hip")
    torch.manual_seed(0)
    with selection.record() as runs:
        yield Target("hip", "cpu")
    assert {run.backend for run in runs} == {"hip"}


@pytest.fixture
def emulate(emulated, emulator, monkeypatch):
    """Makes the emulator another GPU, for the kernels in `emulation.OTHER_KERNELS`."""

    def become(architecture):
        monkeypatch.setattr(emulator, "generation", hip.generation(architecture))
        return emulated

    return become
