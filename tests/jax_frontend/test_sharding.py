"""Calls sharded over eight host devices equal one device's, and gather nothing."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flash_attn.jax import flash_attn_func, flash_attn_varlen_func

from .support import assert_close, dtype_for, normals, with_gradients

pytestmark = pytest.mark.sampled(4)

TOKENS = P("data", None, "model", None)
MOVES = ("all-gather", "all-to-all", "collective-permute")


@pytest.fixture(params=["unfused", "host"])
def cpu_backend(request, host_kernels):
    return request.param


@pytest.fixture(params=["shardy", "gspmd"])
def partitioner(request):
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    yield
    jax.config.update("jax_use_shardy_partitioner", before)


def make_mesh(*types):
    devices = np.array(jax.devices("cpu")).reshape(2, 4)
    return Mesh(devices, ("data", "model"), axis_types=types or (AxisType.Auto,) * 2)


def check(sharded, single, arrays, specs, mesh, absent=MOVES):
    """`arrays` starts with the output's cotangent. Returns the sharded results."""
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]
    compiled = jax.jit(with_gradients(sharded)).lower(*placed).compile()
    assert not [name for name in absent if name in compiled.as_text()]
    results = compiled(*placed)
    assert_close(results, jax.jit(with_gradients(single))(*arrays))
    return results


def inputs(backend, kv_heads, *extra):
    q, kv = (4, 40, 8, 8), (4, 40, kv_heads, 8)
    return normals(q, q, kv, kv, *extra, dtype=dtype_for(backend))


def with_options(backend, dropout_p):
    def attention(q, k, v, bias, sink):
        options = {"bias": bias, "learnable_sink": sink, "dropout_rng": jax.random.key(2)}
        return flash_attn_func(q, k, v, dropout_p, causal=True, backend=backend, **options)

    return attention


@pytest.mark.usefixtures("partitioner")
def test_jit_with_a_shared_bias_and_dropout(cpu_backend):
    attention = with_options(cpu_backend, 0.3)
    arrays = inputs(cpu_backend, 4, (1, 8, 40, 40), (8,))
    specs = [*[TOKENS] * 4, P(None, "model"), P("model")]
    results = check(attention, attention, arrays, specs, make_mesh())
    for x in results[:4]:
        assert x.sharding.is_equivalent_to(NamedSharding(make_mesh(), TOKENS), 4)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_jit_with_fewer_key_heads_than_shards(host_kernels, kv_heads):
    attention = with_options(None, 0.3)
    arrays = inputs("host", kv_heads, (1, 1, 40, 40), (8,))
    specs = [TOKENS, TOKENS, P("data"), P("data"), P(), P("model")]
    before = host_kernels.launches()
    check(attention, attention, arrays, specs, make_mesh())
    assert host_kernels.launches() - before == 2 * 8 + 2


@pytest.mark.usefixtures("partitioner")
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_unfused_with_fewer_key_heads_than_shards(kv_heads):
    attention = with_options("unfused", 0.3)
    arrays = inputs("unfused", kv_heads, (1, 1, 40, 40), (8,))
    specs = [TOKENS, TOKENS, P("data"), P("data"), P(), P("model")]
    check(attention, attention, arrays, specs, make_mesh())


@pytest.mark.usefixtures("partitioner")
def test_unfused_with_heads_over_two_axes():
    attention, heads = with_options("unfused", 0.0), P(None, None, ("data", "model"))
    arrays = inputs("unfused", 4, (1, 1, 40, 40), (8,))
    check(attention, attention, arrays, [heads, heads, *[P()] * 4], make_mesh(), absent=())


@pytest.mark.parametrize("model_axis", [AxisType.Explicit, AxisType.Auto])
def test_explicit_mesh_axes(cpu_backend, model_axis):
    attention = with_options(cpu_backend, 0.0)
    arrays = inputs(cpu_backend, 4, (1, 8, 40, 40), (8,))
    specs = [*[TOKENS] * 4, P(None, "model"), P("model")]
    check(attention, attention, arrays, specs, make_mesh(AxisType.Explicit, model_axis))


@pytest.mark.parametrize(
    "specs",
    [
        [TOKENS, TOKENS, P("data"), P("data"), P(), P("model")],
        [*[P("data", "model")] * 4, P(None, None, "model"), P("data")],
        [P(), P(), P("model"), P(None, None, "data"), P(), P()],
    ],
    ids=["shared key heads", "sequence", "mismatched"],
)
def test_explicit_axes_outside_jit_with_dropout(cpu_backend, specs):
    attention = with_gradients(with_options(cpu_backend, 0.3))
    arrays = inputs(cpu_backend, 2, (1, 1, 40, 40), (8,))
    mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, specs)
        results = attention(*placed)
    assert [jax.typeof(x) for x in results] == [jax.typeof(x) for x in placed]
    assert_close(results, jax.jit(attention)(*arrays))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(cpu_backend, check_vma):
    attention, mesh = with_options(cpu_backend, 0.0), make_mesh()
    specs = (TOKENS, P("data"), P("data"), P(None, "model"), P("model"))
    mapped = jax.shard_map(
        attention, mesh=mesh, in_specs=specs, out_specs=TOKENS, check_vma=check_vma
    )
    check(mapped, attention, inputs(cpu_backend, 1, (1, 8, 40, 40), (8,)), (TOKENS, *specs), mesh)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_over_some_axes(cpu_backend, axis_type):
    def attention(*qkv):
        return flash_attn_func(*qkv, backend=cpu_backend)

    mesh = make_mesh(axis_type, axis_type)
    mapped = jax.shard_map(
        attention, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    # On explicit axes, shard_map itself gathers over those that it does not map.
    absent = MOVES if (cpu_backend, axis_type) == ("unfused", AxisType.Auto) else ()
    check(mapped, attention, inputs(cpu_backend, 4), [TOKENS] * 4, mesh, absent)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_vmap_around_a_sharded_batch(cpu_backend, axis_type):
    mapped = jax.vmap(lambda *qkv: flash_attn_func(*qkv, backend=cpu_backend))
    arrays = normals(*[(4, 2, 12, 2, 8)] * 4, dtype=dtype_for(cpu_backend))
    check(mapped, mapped, arrays, [P("model", "data")] * 4, make_mesh(axis_type, axis_type))


def test_packed_heads(cpu_backend):
    starts = np.array([0, 7, 30], np.int32)

    def attention(*qkv):
        options = {"backend": cpu_backend, "dropout_rng": jax.random.key(3)}
        return flash_attn_varlen_func(*qkv, starts, starts, 30, 30, 0.2, **options)

    arrays = normals(*[(30, 8, 8)] * 4, dtype=dtype_for(cpu_backend))
    check(attention, attention, arrays, [P(None, ("data", "model"))] * 4, make_mesh())


def test_a_sharded_sequence_is_gathered(host_kernels):
    specs = [P("data", "model")] * 4
    check(flash_attn_func, flash_attn_func, inputs("host", 4), specs, make_mesh(), absent=())
