"""The check on first use, with `unfused` standing in for a GPU's kernels."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from flash_attn._core import capabilities, features, trials
from flash_attn.jax._backends import rocm, tiles
from flash_attn.jax._backends.problem import Problem
from flash_attn.jax._backends.self_check import SelfCheckingBackend
from flash_attn.jax._backends.unfused import Unfused

pytestmark = pytest.mark.sampled(4)

(SUBNORMAL,) = (trial for trial in trials.COMMON if trial.name == "subnormal")


class StandIn(SelfCheckingBackend):
    forward, backward = Unfused().forward, Unfused().backward

    def capabilities(self):
        return capabilities.for_each_type(("float16", "bfloat16"), features.TRAINING, 64)


def disagreement(dtype):
    return StandIn("stand-in", "none", "cpu")._disagreement(SUBNORMAL, dtype, (64, 64))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradual_underflow_passes_with_room(monkeypatch, dtype):
    monkeypatch.setattr(trials, "TOLERANCE", trials.TOLERANCE / 2)
    assert disagreement(dtype) is None


def test_flushing_is_seen_though_the_reference_runs_on_the_same_device(monkeypatch):
    product = tiles._product

    def flush(x):
        return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).smallest_normal, 0, x)

    def flushing_product(subscripts, a, b):
        return product(subscripts, flush(a.astype(b.dtype)), flush(b))

    monkeypatch.setattr(tiles, "_product", flushing_product)
    assert "in a subnormal call" in disagreement("float16")


class HipStandIn(StandIn, rocm.HipBackend):
    family = SimpleNamespace(padded_dims=lambda needs: (64, 64))


@pytest.mark.parametrize("drops_bias", [False, True])
def test_hip_runs_its_own_trials(monkeypatch, drops_bias):
    monkeypatch.setattr(trials, "COMMON", ())
    backend = HipStandIn("hip", "hip", "cpu")
    if drops_bias:
        backend.forward = lambda *call: Unfused().forward(*call[:3], replace(call[3], bias=None))
    x = jnp.zeros((1, 1, 1, 64), jnp.bfloat16)
    fault = backend.distrust(capabilities.needs_of(x, x, x, Problem(1.0)))
    assert "in a key bias call" in fault if drops_bias else fault is None
