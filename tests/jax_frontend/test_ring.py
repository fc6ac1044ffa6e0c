"""Ring attention over host devices, judged by the single-device oracle."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flash_attn._core import checks
from flash_attn.jax import arrange_sequence, flash_attn_func, restore_sequence, ring_attention
from flash_attn.jax._ring.schedule import Meeting, Side, plan

from .support import assert_close, dtype_for, normals, torch_rng_state, verify, with_gradients

SPLIT = P(None, "ring")
CASES = {
    "unmasked": (8, None, 48, 32, {}),
    "causal-zigzag": (8, "zigzag", 64, 64, {"causal": True}),
    "causal-contiguous-keyless-rows": (3, "contiguous", 30, 12, {"causal": True}),
    "window-undivided": (4, "zigzag", 53, 53, {"window_size": (9, 2), "softcap": 3.0}),
    "segments-dropout": (3, "zigzag", 41, 41, {"causal": True, "dropout_p": 0.3}),
    "padding-only-ranks": (8, "contiguous", 9, 3, {}),
}


def in_ring(function, ranks):
    mesh = Mesh(np.array(jax.devices("cpu")[:ranks]), ("ring",))
    return jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("backend", ["unfused", "host"])
@pytest.mark.parametrize("name", CASES)
def test_equals_one_device(name, backend, host_kernels):
    ranks, layout, queries, keys, options = CASES[name]
    shapes = [(2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, 16), (2, queries, 4, 16)]
    q, k, v, dout = normals(*shapes, dtype=dtype_for(backend))
    (dlse,) = normals((2, 4, queries), dtype=jnp.float32, seed=1)
    ids = jnp.arange(queries) // jnp.array([[17], [5]]) if "segments" in name else None
    key, order = jax.random.key(5), layout or "contiguous"
    length = (queries, keys) if queries % ranks else None

    def local(q, k, v, ids):
        place = {"axis_name": "ring", "layout": layout, "length": length, "backend": backend}
        out, lse = ring_attention(
            q, k, v, segment_ids=ids, dropout_rng=key, return_lse=True, **place, **options
        )
        return out, lse.swapaxes(1, 2)

    @jax.jit
    def run(q, k, v):
        def whole(*qkv):
            parts = jax.tree.map(lambda x: arrange_sequence(x, ranks, order), (*qkv, ids))
            results = in_ring(local, ranks)(*parts)
            out, lse = (restore_sequence(x, ranks, order, length=queries) for x in results)
            return out, lse.swapaxes(1, 2)

        outputs, pullback = jax.vjp(whole, q, k, v)
        return *outputs, *pullback((dout, dlse))

    window = options.get("window_size", (-1, -1))
    lower, upper = checks.diagonal_bounds(options.get("causal", False), window)
    fields = {"lower": lower, "upper": upper, "softcap": options.get("softcap", 0.0)}
    fields |= {"segment_ids_q": ids, "segment_ids_k": ids}
    if "dropout_p" in options:
        fields |= {"dropout_p": options["dropout_p"], "rng_state": torch_rng_state(key)}
    results = dict(zip(("out", "lse", "dq", "dk", "dv"), run(q, k, v), strict=True))
    verify(results, q, k, v, dout, dlse, **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "length"), [("unfused", 24), pytest.param("fused", 1000, marks=pytest.mark.gpu)]
)
def test_a_ring_on_one_device_through_vmap(backend, length):
    ranks, shape, kv_shape = 4, (1, length, 4, 128), (1, length, 2, 128)
    q, k, v, dout = normals(shape, kv_shape, kv_shape, shape)
    key = jax.random.key(6)
    options = {"axis_name": "ring", "layout": "zigzag", "backend": backend, "dropout_rng": key}
    ring = partial(ring_attention, causal=True, dropout_p=0.2, **options)

    @jax.jit
    def run(*arrays):
        parts = [
            jnp.stack(jnp.split(arrange_sequence(x, ranks, "zigzag"), ranks, 1)) for x in arrays
        ]
        results = jax.vmap(with_gradients(ring), axis_name="ring")(*parts)
        return [restore_sequence(jnp.concatenate(list(x), 1), ranks, "zigzag") for x in results]

    results = dict(zip(("out", "dq", "dk", "dv"), run(dout, q, k, v), strict=True))
    verify(results, q, k, v, dout, upper=0, dropout_p=0.2, rng_state=torch_rng_state(key))


def test_large_equal_scores_give_a_weighted_mean_of_the_values():
    x = jnp.full((1, 32, 1, 16), 4096.0)
    ring = in_ring(partial(ring_attention, axis_name="ring"), 4)
    assert (jax.jit(ring)(x, x, jnp.ones_like(x)) == 1).all()


@pytest.mark.parametrize("manual", [("data", "ring"), ("ring",)])
def test_beside_a_sharded_batch_on_an_explicit_mesh(manual, host_kernels):
    devices = np.array(jax.devices("cpu")).reshape(2, 4)
    mesh = Mesh(devices, ("data", "ring"), axis_types=(AxisType.Explicit,) * 2)
    spec = P("data", "ring") if "data" in manual else SPLIT
    local = partial(ring_attention, axis_name="ring", layout="contiguous", causal=True)
    ring = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=set(manual))
    arrays = normals(*[(2, 32, 2, 8)] * 4, dtype=jnp.float16)
    placed = jax.device_put(arrays, NamedSharding(mesh, P("data", "ring")))
    expected = jax.jit(with_gradients(partial(flash_attn_func, causal=True)))(*arrays)
    assert_close(jax.jit(with_gradients(ring))(*placed), expected)


def test_only_key_heads_travel():
    q, k = normals((1, 64, 6, 8), (1, 64, 2, 8), dtype=jnp.float32)
    ring = in_ring(partial(ring_attention, axis_name="ring"), 8)
    text = jax.jit(jax.grad(lambda *qkv: ring(*qkv).sum(), (0, 1, 2))).lower(q, k, k).as_text()
    transfers = [line for line in text.splitlines() if "collective_permute" in line]
    assert transfers and all("tensor<1x8x2x8xf32>" in line for line in transfers)
    assert "all_gather" not in text


def test_zigzag_gives_every_rank_equal_causal_work_at_every_step():
    side = Side(chunk_size=128, length=128 * 128)
    schedule = plan(64, "zigzag", side, side, (None, 0))
    cost = {None: 0, (None, 0): 0.5, (None, None): 1}
    costs = np.array([cost[bounds] for bounds in schedule.variants])
    work = costs[Meeting(*np.moveaxis(schedule.table, -1, 0)).variant].sum(-1)
    assert (work == 2).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True}, "layout must be .* position"),
        ({"length": 20}, "layout must be .* position"),
        ({"layout": "striped"}, "not 'striped'"),
        ({"layout": "zigzag", "causal": True}, "even number"),
        ({"layout": "contiguous", "length": 25}, "from 0 to 24"),
        ({"axis_name": "other"}, "no enclosing jax.shard_map"),
    ],
)
def test_bad_input(options, message):
    (x,) = normals((1, 24, 1, 8))
    with pytest.raises(ValueError, match=message):
        jax.jit(in_ring(partial(ring_attention, **{"axis_name": "ring", **options}), 8))(x, x, x)
