"""A strict NumPy model of the NKI calls that the kernels use, written from NKI 0.7's manual.

It stands in for the `nki` package in tests. It has no notion of time, and its exponentials are
NumPy's. Whatever the manual forbids or leaves undefined raises `Violation`, and so does any legal
argument that is not modelled.
"""

import os

import numpy as np

from . import isa, language, machine
from .machine import Violation, require
from .memory import Tensor

__all__ = ["Violation", "isa", "jit", "language", "simulate"]


def jit(fn):
    return fn


def simulate(kernel):
    """Runs `kernel` on NumPy arrays, once for each core of the logical core."""

    def run(*args, **kwargs):
        chip = machine.Chip(
            os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"],
            int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", "1")),
        )
        args = [_to_device(value) for value in args]
        kwargs = {name: _to_device(value) for name, value in kwargs.items()}
        for core in chip.cores:
            with machine.running(core), np.errstate(all="ignore"):
                results = kernel(*args, **kwargs)
        require(
            all(core.trip_counts == chip.cores[0].trip_counts for core in chip.cores),
            "loops on the device must be equally long on every core",
        )
        run.chip = chip
        if isinstance(results, Tensor):
            return results.returned()
        return tuple(result.returned() for result in results)

    return run


def _to_device(value):
    return Tensor.argument(value) if isinstance(value, np.ndarray) else value
