"""What the tests of other libraries' routes share."""

import contextlib

import pytest
import torch
from conformance.lacking import lacks_patterns

from flash_attn.backends import selection

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def working_dtype(device):
    """One that the device's fastest backend takes."""
    return torch.float32 if device == "cpu" else torch.bfloat16


def randn(*shape, device="cpu", grad=False):
    return torch.randn(*shape, dtype=working_dtype(device), device=device, requires_grad=grad)


@contextlib.contextmanager
def our_kernels(device, forward, backward=0, feature=None):
    """Asserts that exactly these passes ran, and on a GPU that its first backend ran them.

    With a `feature`, that is the first backend which has it.
    """
    with selection.record() as runs:
        yield
    order = selection.order(torch.empty(0, device=device).device)
    order = [name for name in order if feature not in lacks_patterns(name)]
    assert sorted(run.direction for run in runs) == ["backward"] * backward + ["forward"] * forward
    assert {run.backend for run in runs} <= set(order if device == "cpu" else order[:1])


def assert_as_accurate(found, peer, exact):
    """The accuracy rule in the L2 norm, with the reference path, `peer`, as plain PyTorch."""
    assert found.keys() == exact.keys()
    found, peer, exact = map(_pooled, (found, peer, exact))
    for name, truth in exact.items():
        error, peer_error = ((x[name].to(truth.dtype) - truth).norm() for x in (found, peer))
        factor, rounding = 2 if name == "out" else 3, torch.finfo(found[name].dtype).eps / 2
        allowed = factor * peer_error + (rounding + 1e-5) * truth.norm()
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def _pooled(tensors):
    """Joins all biases, and all sinks.

    Alone, one may have two elements or be zero but for rounding, and then the ratio of two errors
    is chance.
    """
    groups = {}
    for name, tensor in tensors.items():
        kind = name.rpartition(".")[2]
        groups.setdefault(kind if kind in ("bias", "sinks") else name, []).append(tensor.flatten())
    return {name: torch.cat(group) for name, group in groups.items()}
