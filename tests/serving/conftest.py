"""`target` runs a test on every backend that can take cache calls here."""

import os
from typing import NamedTuple

import pytest
import torch
from conformance.checks import poison_free_memory
from conformance.machine import gpu_backends
from cuda_emulator import emulated_sm80, emulated_sm90

from flash_attn._problem import indices
from flash_attn.backends import selection


class Target(NamedTuple):
    backend: str
    device: str
    # Triton's interpreter computes bf16 wrongly.
    dtype: torch.dtype = torch.bfloat16
    # Sends even the calls that suit the training forward to the decode kernel.
    only_decode: bool = False


class OnlyDecode:
    """A module's functions, on the family that has nothing but the decode kernels."""

    def __init__(self, functions):
        self.functions, self.backward = functions, functions.backward

    def forward(self, family, q, k, v, problem, *rest):
        family = "decode" if problem.cu_seqlens_k is None else family
        self.functions.forward(family, q, k, v, problem, *rest)

    def append_and_attend(self, _, *arguments):
        self.functions.append_and_attend("decode", *arguments)


def targets(on_gpu_only):
    if os.environ.get("TRITON_INTERPRET") == "1":
        return [pytest.param(Target("triton", "cpu", torch.float16), id="triton-interpreted")]
    names = gpu_backends() or ("tiled",)
    on_gpu = [pytest.param(Target(x, "cuda"), id=f"{x}-gpu", marks=pytest.mark.gpu) for x in names]
    if names[0] in ("sm80", "sm90"):
        decode = Target(names[0], "cuda", only_decode=True)
        on_gpu.append(pytest.param(decode, id="decode-gpu", marks=pytest.mark.gpu))
    on_cpu = [
        pytest.param(Target("aten", "cpu"), id="aten-cpu"),
        pytest.param(Target("tiled", "cpu"), id="tiled-cpu"),
        pytest.param(Target("sm90", "cpu"), id="sm90-emulated"),
        pytest.param(Target("sm80", "cpu"), id="sm80-emulated"),
        pytest.param(Target("sm80", "cpu", only_decode=True), id="decode-emulated"),
    ]
    return on_gpu if on_gpu_only else on_cpu + on_gpu


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        on_gpu_only = metafunc.definition.get_closest_marker("gpu") is not None
        metafunc.parametrize("target", targets(on_gpu_only), indirect=True)


@pytest.fixture
def emulated():
    with emulated_sm80() as gpu:
        yield gpu


@pytest.fixture
def emulated_hopper():
    with emulated_sm90() as gpu:
        yield gpu


@pytest.fixture
def target(request, monkeypatch):
    backend, device, _, only_decode = request.param
    if (backend, device) == ("sm80", "cpu"):
        request.getfixturevalue("emulated")
    if (backend, device) == ("sm90", "cpu"):
        request.getfixturevalue("emulated_hopper")
    if only_decode:
        native = selection.load(backend)
        monkeypatch.setattr(native, "functions", OnlyDecode(native.functions))
    monkeypatch.setenv("FLASH_ATTN_BACKEND", backend)
    torch.manual_seed(0)
    poison_free_memory(device)
    with selection.record() as runs:
        yield request.param
    assert {run.backend for run in runs} == {backend}


@pytest.fixture
def unchecked(monkeypatch):
    """Lets bad indices reach a backend on the CPU, as they do on a GPU."""
    monkeypatch.setattr(indices, "checks_enabled", lambda q: False)
