"""Sends the kernels to AWS's simulator if it is installed, and otherwise to the NumPy model."""

import contextlib
import functools
import importlib
import os
import sys
from unittest import mock

import ml_dtypes
import numpy as np

from flash_attn.backends.neuron import sdk

from . import nki_model

# Trainium 2 pairs its cores by default.
CORES = {"trn1": 1, "trn2": 2}
KERNELS = "flash_attn.backends.neuron.kernels"


@contextlib.contextmanager
def simulated(generation, prefer_aws=True):
    """Makes the `neuron` backend work on the CPU. Yields the list of (direction, chip) it runs.

    The chip is the model's record of the launch, and None under AWS's simulator.
    """
    launches = []
    environment = {
        "NEURON_PLATFORM_TARGET_OVERRIDE": generation,
        "NEURON_LOGICAL_NC_CONFIG": str(CORES[generation]),
        "NKI_SIMULATOR": "1",
    }
    use_aws = prefer_aws and sdk.absence() is None
    build = sdk.kernel.__wrapped__

    def kernel(direction):
        def on_numpy(*arguments):
            run = importlib.import_module("nki").simulate(build(direction))
            results = run(*arguments)
            launches.append((direction, getattr(run, "chip", None)))
            return results

        return functools.partial(_bridge, on_numpy, direction, CORES[generation])

    with (
        mock.patch.dict(os.environ, environment),
        contextlib.nullcontext() if use_aws else _model_as_nki(),
        mock.patch.object(sdk, "kernel", kernel),
    ):
        yield launches


@contextlib.contextmanager
def _model_as_nki():
    def take_modules():
        sdk.absence.cache_clear()
        names = [name for name in sys.modules if f"{name}.".startswith(("nki.", f"{KERNELS}."))]
        vars(sys.modules[sdk.__package__]).pop("kernels", None)
        return {name: sys.modules.pop(name) for name in names}

    # The kernels hold on to the nki that they first imported, so they are swapped along with it.
    saved = take_modules()
    sys.modules.update(
        {"nki": nki_model, "nki.isa": nki_model.isa, "nki.language": nki_model.language}
    )
    try:
        yield
    finally:
        take_modules()
        sys.modules.update(saved)


def _bridge(on_numpy, direction, cores, *arguments):
    """Does what nki.jit does on a device: takes either framework's arrays, and returns the same."""
    if type(arguments[0]).__module__ == "torch":
        import torch

        arrays = [to_numpy(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        assert all(x.flags.c_contiguous for x in arrays if isinstance(x, np.ndarray))
        return tuple(map(to_torch, on_numpy(*arrays)))

    import jax

    arrays = {i: x for i, x in enumerate(arguments) if isinstance(x, jax.Array)}

    def callback(arrays):
        return on_numpy(
            *(np.asarray(arrays[i]) if i in arrays else x for i, x in enumerate(arguments))
        )

    shapes = [jax.ShapeDtypeStruct(*result) for result in _results(direction, cores, arguments)]
    return jax.pure_callback(callback, tuple(shapes), arrays)


def _results(direction, cores, arguments):
    """The shapes and dtypes that a kernel returns. JAX checks them against what it does return."""
    if direction == "forward":
        q_t, _, v = arguments[:3]
        rows = (*q_t.shape[:2], q_t.shape[3])
        return [((*rows, v.shape[2]), v.dtype), ((*rows, 1), np.float32)]
    q, _, k, _, v_t = arguments[:5]
    bias, with_dbias = arguments[10], arguments[-1]
    gradients = [(q.shape, np.float32), (k.shape, k.dtype), (v_t.mT.shape, v_t.dtype)]
    return gradients + ([((cores, *bias.shape), np.float32)] if with_dbias else [])


def to_numpy(tensor):
    import torch

    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_torch(array):
    import torch

    array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
