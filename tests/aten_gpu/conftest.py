"""`place`: aten's GPU code on an NVIDIA GPU, or on the CPU with stand-ins for the operators."""

import os

import pytest
import torch

from aten_gpu import stand_ins
from flash_attn.backends import selection, triton
from flash_attn.backends.aten import cudnn_kernel, gpu

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_NVIDIA = [] if torch.version.hip else [pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def operators(monkeypatch):
    """Makes the CPU a Blackwell, which has Triton if that is interpreted. Lists the calls."""
    monkeypatch.setattr(gpu, "nvidia_major", lambda device: 10)
    monkeypatch.setattr(cudnn_kernel, "_version", lambda: 91900)
    monkeypatch.setattr(triton, "is_at_hand", lambda device: INTERPRETED)
    with stand_ins.installed() as calls, selection.substitute("aten", gpu):
        yield calls


@pytest.fixture(params=["cpu", *ON_NVIDIA])
def place(request):
    if request.param == "cpu":
        request.getfixturevalue("operators")
    return request.param


@pytest.fixture(params=["cpu"] if INTERPRETED else ON_NVIDIA)
def place_with_triton(request):
    if request.param == "cpu":
        request.getfixturevalue("operators")
    return request.param


@pytest.fixture(params=["cudnn", "efficient"])
def kernel(request):
    """The one that is preferred."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(request.param == "cudnn")
    yield request.param
    torch.backends.cuda.enable_cudnn_sdp(before)
