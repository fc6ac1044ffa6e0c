"""`vmap`, `remat` and `scan` give what a Python loop over plain calls gives."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from flash_attn.jax import flash_attn_func, flash_attn_varlen_func

from .support import assert_close, dtype_for, normals, with_gradients

pytestmark = pytest.mark.sampled(4)

MAPPED = 3
Q, KV, BIAS = (2, 9, 4, 8), (2, 11, 2, 8), (2, 1, 9, 11)


def loop(function, arguments, axes):
    def element(index):
        return (x if axis is None else x[index] for x, axis in zip(arguments, axes, strict=True))

    results = [function(*element(index)) for index in range(MAPPED)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("mapped", "dropout_p"),
    [("dout q k v bias", 0.0), ("q", 0.0), ("sink", 0.0), ("dout q bias", 0.3), ("key", 0.3)],
)
def test_vmap_of_gradients(jax_backend, mapped, dropout_p):
    shapes = {"dout": Q, "q": Q, "k": KV, "v": KV, "bias": BIAS, "sink": (4,)}
    axes = [0 if name in mapped.split() else None for name in ("key", *shapes)]
    shapes = [
        (MAPPED, *shape) if name in mapped.split() else shape for name, shape in shapes.items()
    ]
    key = jax.random.split(jax.random.key(0), MAPPED) if mapped == "key" else jax.random.key(0)
    arguments = [key, *normals(*shapes, dtype=dtype_for(jax_backend))]

    @jax.jit
    def run(key, *arrays):
        def attention(q, k, v, bias, sink):
            options = {"bias": bias, "learnable_sink": sink, "dropout_rng": key}
            return flash_attn_func(q, k, v, dropout_p, causal=True, backend=jax_backend, **options)

        return with_gradients(attention)(*arrays)

    assert_close(jax.jit(jax.vmap(run, axes))(*arguments), loop(run, arguments, axes))


def test_gradient_of_nested_vmap_is_one_launch_each_way(host_kernels):
    q, k, v, dout = normals((3, 2, *Q), (3, *KV), (3, *KV), (3, 2, *Q), dtype=jnp.float16)

    def joined(q, k, v):
        k, v = (jnp.broadcast_to(x[:, None], (3, 2, *KV)).reshape(-1, *KV[1:]) for x in (k, v))
        return flash_attn_func(q.reshape(-1, *Q[1:]), k, v).reshape(q.shape)

    nested = jax.vmap(jax.vmap(flash_attn_func, (0, None, None)))
    before = host_kernels.launches()
    results = jax.block_until_ready(jax.jit(with_gradients(nested))(dout, q, k, v))
    assert host_kernels.launches() - before == 2
    assert_close(results, jax.jit(with_gradients(joined))(dout, q, k, v))


def test_vmap_over_offsets(jax_backend):
    arrays = normals(*[(MAPPED, 20, 2, 8)] * 4, dtype=dtype_for(jax_backend))
    starts = jnp.array([[0, 5, 20], [0, 0, 17], [0, 19, 20]])

    @jax.jit
    def run(starts, *arrays):
        attention = partial(flash_attn_varlen_func, causal=True, backend=jax_backend)
        return with_gradients(lambda *qkv: attention(*qkv, starts, starts, 20, 20))(*arrays)

    assert_close(jax.vmap(run)(starts, *arrays), loop(run, [starts, *arrays], [0] * 5))


def test_scan_and_remat_keep_the_dropout_mask(jax_backend):
    dout, x, keys = normals(Q, Q, (MAPPED, *KV), dtype=dtype_for(jax_backend))
    rngs = jax.random.split(jax.random.key(1), MAPPED)

    def layer(x, inputs):
        k, rng = inputs
        return flash_attn_func(x, k, k, 0.4, dropout_rng=rng, backend=jax_backend), None

    def scanned(x, keys):
        return lax.scan(jax.checkpoint(layer), x, (keys, rngs))[0]

    def unrolled(x, keys):
        for index in range(MAPPED):
            x, _ = layer(x, (keys[index], rngs[index]))
        return x

    assert_close(*(jax.jit(with_gradients(f))(dout, x, keys) for f in (scanned, unrolled)))


@pytest.mark.parametrize(("name", "kept"), [("flash_attn", [Q, (2, 4, 9)]), ("other", [])])
def test_remat_policy_can_keep_the_forward(name, kept):
    policy = jax.checkpoint_policies.save_only_these_names(name)
    layer = jax.checkpoint(flash_attn_func, policy=policy)
    residuals = jax.eval_shape(lambda *qkv: jax.vjp(layer, *qkv)[1], *normals(Q, KV, KV))
    assert sorted(x.shape for x in jax.tree.leaves(residuals)) == sorted([Q, KV, KV, *kept])


def test_gradient_of_the_lse_alone(jax_backend):
    q, k, v = normals(Q, (2, 11, 4, 8), (2, 11, 4, 8), dtype=dtype_for(jax_backend))

    def ours(q, k):
        return flash_attn_func(q, k, v, return_lse=True, backend=jax_backend)[1].sum()

    def plain(q, k):
        q, k = q.astype(jnp.float32), k.astype(jnp.float32)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
        return jax.nn.logsumexp(scores / 8**0.5, -1).sum()

    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(q, k) for f in (ours, plain)))
