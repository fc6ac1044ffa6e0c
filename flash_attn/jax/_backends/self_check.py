"""Holds kernels that were written without their GPU against unfused, on first use. Internal."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flash_attn._core import capabilities, trials
from flash_attn._core.capabilities import Needs
from flash_attn._core.kernel_table import Dims
from flash_attn._core.trials import Trial
from flash_attn.jax._backends.fused import FusedBackend, local_devices
from flash_attn.jax._backends.problem import Backend, Problem
from flash_attn.jax._backends.unfused import Unfused


class SelfCheckingBackend(FusedBackend):
    own_trials: tuple[Trial, ...] = ()

    def __init__(self, name: str, vendor: str, platform: str) -> None:
        super().__init__(name, vendor, platform)
        self._faults: dict[tuple[str, Dims], str | None] = {}

    def distrust(self, needs: Needs) -> str | None:
        variant = (needs.types.q, self.family.padded_dims(needs))
        if variant not in self._faults:
            found = (self._disagreement(x, *variant) for x in trials.COMMON + self.own_trials)
            # A new thread is outside the caller's trace, so it really runs the kernels.
            with ThreadPoolExecutor(1) as pool:
                self._faults[variant] = pool.submit(next, filter(None, found), None).result()
        fault = self._faults[variant]
        return fault and f"its kernels failed their self-check ({fault}); please report this"

    def _disagreement(self, trial: Trial, dtype: str, dims: Dims) -> str | None:
        q, k, v, _, problem = inputs = _inputs(trial, jnp.dtype(dtype), dims)
        if capabilities.refusal(self.capabilities(), capabilities.needs_of(q, k, v, problem)):
            return None
        inputs = jax.device_put(inputs, local_devices(self.platform)[0])
        expected = jax.jit(partial(_expected, trial))(*inputs)
        try:
            found = jax.block_until_ready(jax.jit(partial(_results, self, trial))(*inputs))
        except jax.errors.JaxRuntimeError as error:
            return str(error)
        for name in expected:
            ours, wanted = (np.asarray(results[name], np.float32) for results in (found, expected))
            if not np.abs(ours - wanted).max() <= trials.TOLERANCE * np.abs(wanted).max():
                return f"{name} is wrong for {dtype} at head sizes {dims}, in a {trial.name} call"
        return None


def _inputs(trial: Trial, dtype: Any, dims: Dims) -> tuple[Any, Any, Any, Any, Problem]:
    """q, k, v, dout and the problem, on the host."""
    generator = np.random.default_rng(0)
    shapes = trial.shapes(*dims).values()
    q, k, v, dout = (generator.standard_normal(shape).astype(dtype) for shape in shapes)
    dout *= np.array(trial.dout_scales, dtype)[:, None]
    arrays: dict[str, Any] = {
        name: np.array(values, kind) for name, (kind, values) in trial.arrays.items()
    }
    if "rng_state" in arrays:
        arrays["rng_state"] = arrays["rng_state"].view(np.uint32)
        arrays["dropout_origin"] = np.zeros(4, np.int32)
    if "alibi_slopes" in arrays:
        arrays["alibi_slopes"] = arrays["alibi_slopes"][None]
    return q, k, v, dout, Problem(**trial.options(dims[0]), **arrays)


def _expected(
    trial: Trial, q: Array, k: Array, v: Array, dout: Array, problem: Problem
) -> dict[str, Array]:
    """In fp32, as 16-bit products would share the faults of the GPU's matrix instructions."""
    q, k, v, dout = (x.astype(jnp.float32) for x in (q, k, v, dout))
    return _results(Unfused(), trial, q, k, v, dout, problem)


def _results(
    backend: Backend, trial: Trial, q: Array, k: Array, v: Array, dout: Array, problem: Problem
) -> dict[str, Array]:
    out, lse = backend.forward(q, k, v, problem)
    results = {"out": out, "lse": jnp.where(lse == -jnp.inf, -1.0, lse)}
    for kind in ("", "deterministic ") if trial.has_backward else ():
        problem = replace(problem, deterministic=bool(kind))
        needs_dbias = problem.bias is not None
        gradients = backend.backward(dout, None, q, k, v, out, lse, problem, needs_dbias)
        names = ("dq", "dk", "dv", "dbias") if needs_dbias else ("dq", "dk", "dv")
        results |= {kind + name: getattr(gradients, name) for name in names}
    return results
