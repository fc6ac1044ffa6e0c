"""The product's CUDA kernels, with their host code and bindings, run on the CPU."""

import contextlib
import functools
from unittest import mock

import torch
from conformance.machine import COMPACT_BYTES

from flash_attn._torch import private
from flash_attn.backends import selection
from flash_attn.backends.native.nvidia import Sm80Backend

from . import build

SHARED_BYTES = {"roomy": 163 << 10, "compact": COMPACT_BYTES}
HOPPER_BYTES = 227 << 10
MULTIPROCESSORS = 6


class EmulatedBackend(Sm80Backend):
    def __init__(self, name="sm80"):
        super().__init__(name, "cuda")
        self.module = load_module()

    def device_refusal(self, device):
        return None


load_module = functools.cache(build.load)


def emulated_sm80(room="roomy"):
    return emulated("sm80", SHARED_BYTES[room])


def emulated_sm90():
    return emulated("sm90", HOPPER_BYTES)


@contextlib.contextmanager
def emulated(name, shared_bytes):
    """Puts the emulator under a backend's name, and gives its controls."""
    backend = EmulatedBackend(name)
    gpu = backend.module.emulator
    gpu.reset(MULTIPROCESSORS, shared_bytes)
    # This fills `torch.empty` with NaN, but must not make every backward a deterministic one.
    torch.use_deterministic_algorithms(True)
    unaware = mock.patch.object(private, "deterministic_algorithms", lambda: False)
    try:
        with selection.substitute(name, backend), unaware:
            yield gpu
    finally:
        torch.use_deterministic_algorithms(False)
