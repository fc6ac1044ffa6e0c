"""JAX's own tools take our calls as they take `jax.nn.dot_product_attention`."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flash_attn._core.warnings import FallbackWarning
from flash_attn.jax import (
    dot_product_attention,
    flash_attn_func,
    flash_attn_varlen_func,
    ring_attention,
)
from flash_attn.jax._backends import selection
from flash_attn.jax.flax import attention_fn

from .support import assert_close, normals, with_gradients
from .test_sharding import TOKENS, inputs, make_mesh

pytestmark = pytest.mark.sampled(4)

SPECS = [TOKENS, TOKENS, P("data"), P("data")]
# The sharded programs that hold no call back into Python.
SELF_CONTAINED = [
    ("host", AxisType.Explicit),
    ("unfused", AxisType.Explicit),
    ("unfused", AxisType.Auto),
]


def training_step(backend):
    return jax.jit(with_gradients(partial(flash_attn_func, causal=True, backend=backend)))


def placed(arrays, axis_type):
    mesh = make_mesh(axis_type, axis_type)
    return jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in SPECS])


@pytest.fixture
def cache_folder(tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    yield tmp_path
    apply(before)


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize(("backend", "axis_type"), SELF_CONTAINED)
def test_a_sharded_program_leaves_one_cache_entry(cache_folder, backend, axis_type):
    arrays = placed(inputs(backend, 2), axis_type)
    # Both are alive at once, so that no address can repeat.
    for program in [training_step(backend).lower(*arrays) for _ in range(2)]:
        program.compile()
    assert len(list(cache_folder.glob("jit_run-*"))) == 1


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize(("backend", "axis_type"), SELF_CONTAINED)
def test_lowering_for_an_abstract_mesh(backend, axis_type):
    mesh = make_mesh(axis_type, axis_type).abstract_mesh
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(inputs(backend, 2), SPECS, strict=True)
    ]
    text = training_step(backend).trace(*shapes).lower(lowering_platforms=("cpu",)).as_text()
    assert ("flash_attn_host_backward" in text) == (backend == "host")


def with_every_option(q, k, v, bias, **options):
    ids = tuple(jnp.broadcast_to(jnp.arange(x.shape[1])[None] // 9, x.shape[:2]) for x in (q, k))
    per_head = jnp.full(q.shape[2], 0.25)
    return flash_attn_func(
        *(q, k, v, 0.2),
        window_size=(20, 3),
        softcap=5.0,
        alibi_slopes=per_head,
        bias=bias,
        segment_ids=ids,
        learnable_sink=per_head,
        dropout_rng=jax.random.key(0),
        **options,
    )


def with_lengths(q, k, v, bias):
    lengths = jnp.full(q.shape[0], 30, jnp.int32)
    return dot_product_attention(q, k, v, bias, is_causal=True, key_value_seq_lengths=lengths)


def packed(q, k, v, bias):
    starts = [jnp.arange(x.shape[0] + 1) * x.shape[1] for x in (q, k)]
    slopes = bias[:, :, 0, 0]
    tokens = (lax.collapse(x, 0, 2) for x in (q, k, v))
    out = flash_attn_varlen_func(*tokens, *starts, None, None, causal=True, alibi_slopes=slopes)
    return out.reshape(q.shape)


def in_flax(q, k, v, bias):
    return attention_fn(q[None], k[None], v[None], bias[None], is_causal=True)[0]


def in_a_ring(q, k, v, bias):
    ring = partial(ring_attention, axis_name="ring", layout="contiguous", causal=True)
    mesh, spec = Mesh(jax.devices("cpu")[:1], ("ring",)), P(None, "ring")
    return jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)(q, k, v)


def with_probabilities(*arrays):
    out, _, probabilities = with_every_option(*arrays, return_attn_probs=True)
    return out + probabilities[:, :1, :1, :1]


def sized(batch=2, queries=40, keys=45, kv_heads=2, size=8):
    """The shapes of the output's cotangent, q, k, v and a bias."""
    q, kv = (batch, queries, 2 * kv_heads, size), (batch, keys, kv_heads, size)
    return q, q, kv, kv, (batch, 2 * kv_heads, queries, keys)


def export(function, shapes, dtype=jnp.float32, **options):
    specs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return jax.export.export(function, **options)(*specs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "count"),
    [(with_probabilities, 4), (with_lengths, 4), (packed, 4), (in_flax, 4), (in_a_ring, 1)],
)
def test_export_with_symbolic_shapes(attention, count):
    step = jax.jit(with_gradients(attention))
    exported = export(step, sized(*jax.export.symbolic_shape("b, q, k, h")[:count]))
    for sizes in ((3, 40, 45, 2), (1, 5, 1, 1)):
        arrays = normals(*sized(*sizes[:count]), dtype=jnp.float32)
        assert_close(exported.call(*arrays), step(*arrays))


@pytest.mark.parametrize("backend", ["host", pytest.param("fused", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("batch", "reason"), [("2", "jax.export"), ("b", "symbolic shapes")])
def test_export_where_there_are_kernels(request, backend, batch, reason):
    if backend == "host":
        request.getfixturevalue("host_kernels")
    selection._warn_once.cache_clear()
    with pytest.warns(FallbackWarning, match=reason):
        shapes = sized(*jax.export.symbolic_shape(batch), size=64)[:4]
        exported = export(training_step(None), shapes, jnp.float16)
    arrays = normals(*sized(size=64)[:4], dtype=jnp.float16)
    assert_close(exported.call(*arrays), training_step("unfused")(*arrays))


def test_export_of_forced_kernels_over_a_symbolic_vmap(host_kernels):
    step = jax.jit(jax.vmap(training_step("host")))
    (mapped,) = jax.export.symbolic_shape("m")
    targets = "flash_attn_host_forward", "flash_attn_host_backward"
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    exported = export(step, [(mapped, *s) for s in sized()[:4]], "float16", disabled_checks=allowed)
    arrays = normals(*[(3, *shape) for shape in sized()[:4]], dtype=jnp.float16)
    before = host_kernels.launches()
    results = jax.block_until_ready(exported.call(*arrays))
    assert host_kernels.launches() - before == 2 * 3
    assert_close(results, step(*arrays))


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore:.*jax.export takes the kernels")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("mapped", [False, True])
def test_export_of_a_sharded_program(host_kernels, axis_type, mapped):
    arrays, step = placed(inputs("host", 2), axis_type), training_step(None)
    if mapped:
        arrays = jax.device_put(arrays, NamedSharding(arrays[0].sharding.mesh, P("data")))
        mesh = arrays[0].sharding.mesh
        step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    assert_close(jax.export.export(step)(*arrays).call(*arrays), step(*arrays))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_export_of_a_symbolic_batch_on_a_mesh(axis_type):
    arrays, step = placed(inputs("unfused", 2), axis_type), training_step(None)
    (batch,) = jax.export.symbolic_shape("2 * b")
    specs = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype, sharding=x.sharding) for x in arrays
    ]
    assert_close(jax.export.export(step)(*specs).call(*arrays), step(*arrays))


def test_a_symbolic_vmap_under_explicit_axes_is_named():
    sharding = NamedSharding(make_mesh(AxisType.Explicit, AxisType.Explicit), P(None, "data"))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 2, 4, 2, 8"), "f4", sharding=sharding)
    with pytest.raises(ValueError, match="vmap over a symbolic size"):
        jax.export.export(jax.jit(jax.vmap(flash_attn_func)))(x, x, x)


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize(
    ("attention", "size", "message"),
    [
        (with_every_option, "size", "head sizes cannot be symbolic"),
        (partial(with_every_option, backend="host"), "batch", "use backend='unfused'"),
        (in_a_ring, "queries", "ring is planned from the lengths"),
    ],
)
def test_a_size_that_cannot_be_symbolic_is_named(attention, size, message):
    (n,) = jax.export.symbolic_shape("n")
    with pytest.raises(ValueError, match=message):
        export(jax.jit(attention), sized(**{size: n})[1:], jnp.float16)


@pytest.mark.parametrize("attention", [with_every_option, with_lengths, packed, in_flax, in_a_ring])
@pytest.mark.parametrize("has_kernels", [False, True])
def test_strict_promotion_changes_nothing(request, attention, has_kernels):
    if has_kernels:
        request.getfixturevalue("host_kernels")
    arrays = normals(*sized(), dtype=jnp.float16)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(with_gradients(attention), *arrays)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("has_kernels", [False, True])
def test_debug_nans_finds_none_step_by_step(request, has_kernels):
    if has_kernels:
        request.getfixturevalue("host_kernels")
    arrays = normals(*sized(1, 4, 4), dtype=jnp.float16)
    with jax.debug_nans(True), jax.disable_jit():
        out = with_lengths(*arrays[1:])
    assert_close(out, with_lengths(*arrays[1:]))
