"""`target` runs a test on every backend that can take cache calls here."""

import os
from typing import NamedTuple

import pytest
import torch
from conformance.checks import poison_free_memory

from flash_attn import _indices
from flash_attn.backends import selection

from .emulation import EmulatedBackend


class Target(NamedTuple):
    backend: str
    device: str
    # Triton's interpreter computes bf16 wrongly.
    dtype: torch.dtype = torch.bfloat16


def targets(on_gpu_only):
    if os.environ.get("TRITON_INTERPRET") == "1":
        return [pytest.param(Target("triton", "cpu", torch.float16), id="triton-interpreted")]
    names = selection.order(torch.device("cuda", 0)) if torch.cuda.is_available() else ("tiled",)
    if "sm90" in names:  # which leaves some calls to its training kernel
        names = ("sm80", *names)
    on_gpu = [pytest.param(Target(x, "cuda"), id=f"{x}-gpu", marks=pytest.mark.gpu) for x in names]
    on_cpu = [
        pytest.param(Target("tiled", "cpu"), id="tiled-cpu"),
        pytest.param(Target("sm80", "cpu"), id="sm80-emulated"),
    ]
    return on_gpu if on_gpu_only else on_cpu + on_gpu


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        on_gpu_only = metafunc.definition.get_closest_marker("gpu") is not None
        metafunc.parametrize("target", targets(on_gpu_only), indirect=True)


@pytest.fixture(scope="session")
def emulated_backend():
    return EmulatedBackend()


@pytest.fixture
def emulated(emulated_backend):
    """The decode kernels on the CPU, under the name "sm80"."""
    emulated_backend.module.set_multiprocessors(6)
    # Fills `torch.empty` with NaN.
    torch.use_deterministic_algorithms(True)
    with selection.substitute("sm80", emulated_backend):
        yield emulated_backend.module
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def target(request, monkeypatch):
    backend, device, _ = request.param
    if (backend, device) == ("sm80", "cpu"):
        request.getfixturevalue("emulated")
    monkeypatch.setenv("FLASH_ATTN_BACKEND", backend)
    torch.manual_seed(0)
    poison_free_memory(device)
    with selection.record() as runs:
        yield request.param
    assert {run.backend for run in runs} == {backend}


@pytest.fixture
def unchecked(monkeypatch):
    """Lets bad indices reach a backend on the CPU, as they do on a GPU."""
    monkeypatch.setattr(_indices, "checks_enabled", lambda q: False)
