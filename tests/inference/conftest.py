"""`target` is a backend that takes latent, sparse and FP8 caches."""

import pytest
import torch
from serving.conftest import Target, emulated_hopper, target, unchecked  # noqa: F401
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
    needs = [mark.args[0] for mark in metafunc.definition.iter_markers("needs")]
    if "latent" in needs and not INTERPRETED:
        on_hopper = [pytest.mark.gpu, pytest.mark.sm90]
        targets.append(pytest.param(Target("sm90", "cuda"), id="sm90-gpu", marks=on_hopper))
        targets.append(pytest.param(Target("sm90", "cpu"), id="sm90-emulated"))
    metafunc.parametrize("target", targets, indirect=True)
