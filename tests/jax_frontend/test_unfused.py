"""Where the unfused backend's arithmetic needs care: very large scores, and very small weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flash_attn.jax import flash_attn_func
from flash_attn.jax._backends import tiles

from .support import assert_close, normals, with_gradients

pytestmark = pytest.mark.sampled(2)

attend = partial(flash_attn_func, backend="unfused")


@pytest.fixture(params=[1, 8])
def devices(request, monkeypatch):
    """With one, the backward may branch."""
    monkeypatch.setattr(jax, "device_count", lambda: request.param)
    jax.clear_caches()


def test_large_equal_scores_share_the_gradient(devices):
    vector, v, dout = normals((64,), (1, 50, 2, 64), (1, 50, 2, 64), dtype=jnp.float32)
    x = jnp.broadcast_to(vector.round() * 4096, v.shape)
    _, dv = with_gradients(partial(attend, x, x))(dout, v)
    assert_close(dv, jnp.broadcast_to(dout.mean(1, keepdims=True), v.shape))


def test_rows_hidden_by_a_finite_bias_have_the_gradients_of_jax_nn(devices):
    arrays = normals(*[(3, 48, 2, 16)] * 4, dtype=jnp.float32)
    lowest = np.float32([-1e9, -1e30, np.finfo(np.float32).min]).reshape(3, 1, 1, 1)
    bias = jnp.where(np.tri(48, dtype=bool) & (np.arange(48) >= 5), 0, lowest)
    ours, theirs = (partial(f, bias=bias) for f in (attend, jax.nn.dot_product_attention))
    assert_close(with_gradients(ours)(*arrays), with_gradients(theirs)(*arrays))


@pytest.mark.parametrize(("gpus", "operands"), [([], "f16"), (["gfx90a"], "f32")])
def test_an_amd_gpu_multiplies_fp16_in_fp32(monkeypatch, gpus, operands):
    monkeypatch.setattr(tiles, "local_devices", lambda platform: gpus)
    jax.clear_caches()
    x = jnp.ones((1, 4, 1, 8), jnp.float16)
    lines = jax.jit(with_gradients(attend)).lower(x, x, x, x).as_text().splitlines()
    products = [line.rpartition(" : ")[2].partition("->")[0] for line in lines if "dot_gen" in line]
    assert products and all(each.count(f"x{operands}>") == 2 for each in products)
    jax.clear_caches()
