"""`dot_product_attention` against JAX's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flash_attn.jax import dot_product_attention

from .support import assert_close, normals, with_gradients

pytestmark = pytest.mark.sampled(4)

Q, KV = (2, 35, 4, 8), (2, 45, 2, 8)
MASK = np.random.default_rng(0).random((2, 1, 35, 45)) > 0.3
LENGTHS = {
    "query_seq_lengths": np.array([35, 11], np.int32),
    "key_value_seq_lengths": np.array([20, 99], np.int32),
}


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.2, **LENGTHS},
        {"local_window_size": 3, "is_causal": True},
        {"local_window_size": (-2, 7)},
        {"mask": MASK},
    ],
    ids=["causal-lengths", "causal-window", "shifted-window", "mask"],
)
def test_equals_jax(options):
    arrays = normals(Q, Q, KV, KV, (4, 35, 45), dtype=jnp.float32)
    ours, theirs = (
        jax.jit(with_gradients(partial(function, **options)))(*arrays)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_residual_without_a_batch_and_with_a_traced_scale():
    *arrays, scale = normals(Q[1:], KV[1:], KV[1:], (), dtype=jnp.float32)
    ours, theirs = (
        jax.jit(partial(function, return_residual=True))(*arrays, scale=scale)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_implementation_chooses_the_backend(host_kernels):
    arrays = normals(Q, KV, KV, dtype=jnp.float16)
    results = []
    for implementation, launches in (("xla", 0), ("cudnn", 1), (None, 1)):
        before = host_kernels.launches()
        out = dot_product_attention(
            *arrays, is_causal=True, implementation=implementation, **LENGTHS
        )
        results.append(out.block_until_ready())
        assert host_kernels.launches() - before == launches
    assert_close(results[1:], results[:2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "triton"}, ValueError, "implementation"),
        ({"mask": MASK.astype(np.float32)}, TypeError, "mask must be bool"),
        ({"mask": MASK[..., :7]}, ValueError, "mask has shape"),
        ({"query_seq_lengths": np.zeros(3, np.int32)}, ValueError, "query_seq_lengths"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        dot_product_attention(*normals(Q, KV, KV), **options)
