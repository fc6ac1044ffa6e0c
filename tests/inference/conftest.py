"""`target` is a backend that takes latent, sparse and FP8 caches."""

import pytest
import torch
from serving.conftest import Target, target, unchecked  # noqa: F401
from triton_backend.conftest import INTERPRETED, fast_interpreter  # noqa: F401


def pytest_generate_tests(metafunc):
    targets = [pytest.param(Target("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu)]
    if INTERPRETED:
        targets = [pytest.param(Target("triton", "cpu", torch.float16), id="triton-interpreted")]
    if "triton_target" in metafunc.fixturenames:
        metafunc.parametrize("triton_target", targets)
    if "target" not in metafunc.fixturenames:
        return
    if not INTERPRETED and not metafunc.definition.get_closest_marker("gpu"):
        targets.append(pytest.param(Target("tiled", "cpu"), id="tiled-cpu"))
    metafunc.parametrize("target", targets, indirect=True)
