"""An installed wheel, beside whichever torch and JAX its environment has. No GPU is needed.

Each compiled module gets a call that it must refuse in its own words. It can only do so if the
framework's tensors and attributes reached it intact.
"""

import subprocess
import sys
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flash_attn.jax
from flash_attn._core import extension
from flash_attn._problem import Problem
from flash_attn.backends.native.backend import NativeBackend


@pytest.fixture(params=["cuda", "hip"])
def module(request: pytest.FixtureRequest) -> ModuleType:
    module = extension.load(request.param)
    assert module is not None, extension.absence(request.param)
    return module


def run_without_a_compiler(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], env={"PATH": ""}, check=True)


def test_padding_helpers_import() -> None:
    names = "index_first_axis, pad_input, rearrange, unpad_input"
    run_without_a_compiler("-c", f"from flash_attn.bert_padding import {names}")


def test_torch_attention_matches_the_oracle() -> None:
    run_without_a_compiler("-m", "flash_attn", "check", "--device", "cpu")


def test_torch_tensors_reach_the_module(module: ModuleType) -> None:
    q = torch.zeros(1, 8, 1, 64, dtype=torch.bfloat16)
    backend = NativeBackend("any", module.__name__.rpartition("_")[2])
    with pytest.raises(ValueError, match="a tensor is in host memory"):
        backend.forward(q, q, q, Problem(0.125), torch.empty_like(q), None)


def test_jax_attention_matches_jax_nn() -> None:
    q, k, v, dout = jax.random.normal(jax.random.key(0), (4, 2, 70, 2, 16))
    ours = jax.vjp(lambda *x: flash_attn.jax.flash_attn_func(*x, causal=True), q, k, v)
    theirs = jax.vjp(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True), q, k, v)
    results = [(out, *backward(dout)) for out, backward in (ours, theirs)]
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_xla_calls_the_handler(module: ModuleType, direction: str) -> None:
    # XLA's CPU platform checks a handler's FFI version as its GPU platforms do.
    target = f"{module.__name__}.{direction}"
    jax.ffi.register_ffi_target(target, module.xla_handlers()[direction], platform="cpu")
    options = {
        **dict.fromkeys(["scale", "softcap", "dropout_p"], np.float64(0)),
        **dict.fromkeys(["lower", "upper", "attention_chunk"], np.int64(0)),
        **dict.fromkeys(["bottom_right", "deterministic"], np.False_),
        "family": "any",
    }
    q = jnp.zeros((1, 8, 1, 12), jnp.bfloat16)
    handler = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((1,), jnp.uint8))
    with pytest.raises(jax.errors.JaxRuntimeError, match="q has a head size that is no multiple"):
        handler(q, q, q, q, names="q k v out workspace", options=options).block_until_ready()
