"""Flax's layers on our `attention_fn`, the TransformerEngine-style module, and the example."""

import runpy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from flash_attn.jax.flax import DotProductAttention, SequenceDescriptor, attention_fn

from .conftest import ROOT
from .support import assert_close, normals, verify, with_gradients

pytestmark = pytest.mark.sampled(4)

Q, KV = (2, 10, 4, 8), (2, 14, 2, 8)
Q_USED, K_USED = np.array([10, 6], np.int32), np.array([9, 14], np.int32)
HIDES = (np.arange(10)[:, None] >= Q_USED[:, None, None, None]) | (
    np.arange(14) >= K_USED[:, None, None, None]
)
USED = {"seqused_q": Q_USED, "seqused_k": K_USED}
floats = partial(normals, dtype=jnp.float32)


def test_linen_layer_keeps_its_mask_and_batch_axes():
    x, dout = floats((3, 2, 10, 16), (3, 2, 10, 16))
    mask = linen.make_causal_mask(x[:, :1, :, 0])
    theirs, ours = (
        linen.MultiHeadAttention(2),
        linen.MultiHeadAttention(2, attention_fn=attention_fn),
    )
    params = jax.jit(theirs.init)(jax.random.key(0), x)
    found, expected = (
        jax.jit(with_gradients(partial(layer.apply, params, mask=mask)))(dout, x)
        for layer in (ours, theirs)
    )
    assert_close(found, expected)


def test_nnx_layer_is_causal_from_the_top_left():
    @partial(jax.jit, static_argnums=0)
    def run(function, x, context):
        layer = nnx.MultiHeadAttention(2, 16, decode=False, attention_fn=function, rngs=nnx.Rngs(0))
        return layer(x, context, is_causal=True)

    arrays = floats((2, 10, 16), (2, 14, 16))
    assert_close(run(attention_fn, *arrays), run(nnx.dot_product_attention, *arrays))


@pytest.mark.parametrize(
    "precision", [*jax.lax.Precision, "default", "high", (jax.lax.Precision.DEFAULT,) * 2]
)
def test_attention_fn_takes_every_level_of_precision(precision):
    arrays = floats(Q, Q, Q)
    expected = linen.dot_product_attention(*arrays, precision=precision)
    assert_close(attention_fn(*arrays, precision=precision), expected)


def test_attention_fn_refuses_a_precision_that_it_would_not_reach():
    with jax.default_matmul_precision("bfloat16"), pytest.raises(ValueError, match="precision"):
        attention_fn(*floats(Q, KV, KV), precision="highest")


def test_attention_fn_drops_only_in_training():
    q, k = floats(Q, KV)
    dropping = {"dropout_rate": 0.5, "broadcast_dropout": False, "dropout_rng": jax.random.key(0)}
    run = partial(attention_fn, q, k, jnp.ones_like(k), **dropping)
    np.testing.assert_allclose(run(deterministic=True), 1, 1e-5)
    dropped = np.asarray(run(deterministic=False))
    assert dropped.std() > 0.2 and abs(dropped.mean() - 1) < 0.2


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"dropout_rate": 0.1}, "broadcast_dropout"),
        ({"precision": "bfloat16"}, "precision"),
        ({"module": object()}, "sow_weights"),
        ({"qk_attn_weights_einsum": jnp.einsum}, "qk_attn_weights_einsum"),
        ({"attn_weights_value_einsum": jnp.einsum}, "attn_weights_value_einsum"),
    ],
)
def test_attention_fn_refuses_by_name(options, name):
    with pytest.raises(ValueError, match=name):
        attention_fn(*floats(Q, KV, KV), **options)


@pytest.mark.parametrize(
    ("settings", "descriptor", "fields"),
    [
        (
            {"attn_mask_type": "no_mask", "attn_bias_type": "NO_BIAS", "scale_factor": 0.3}
            | {"qkv_layout": "BSHD_BSHD_BSHD", "dtype": jnp.float32},
            None,
            {"scale": 0.3},
        ),
        ({"window_size": (3, 0)}, None, {"lower": -3, "upper": 0, "bottom_right": False}),
        (
            {"attn_mask_type": "causal_bottom_right", "softmax_type": "off_by_one"},
            None,
            {"upper": 0, "sink": np.zeros(4, np.float32)},
        ),
        ({"attn_mask_type": "padding"}, HIDES.astype(np.uint8), USED),
        ({"attn_mask_type": "padding_causal_bottom_right"}, HIDES, {"upper": 0, **USED}),
        (
            {"attn_mask_type": "padding_causal"},
            SequenceDescriptor.from_seqlens((Q_USED, K_USED)),
            {"upper": 0, "bottom_right": False, **USED},
        ),
    ],
    ids=["maxdiffusion", "window", "bottom-right", "padding", "padded-diagonal", "lengths"],
)
def test_module_masks(settings, descriptor, fields):
    q, k, v = floats(Q, KV, KV)
    out = jax.jit(DotProductAttention(8, 4, 2, **settings).apply)({}, q, k, v, mask=descriptor)
    verify({"out": out}, q, k, v, None, **fields)


@pytest.mark.parametrize(("kind", "factor"), [(None, 1), ("pre_scale_bias", 8**-0.5)])
def test_module_bias(kind, factor):
    q, k, v, bias = floats(Q, KV, KV, (1, 4, 10, 14))
    module = DotProductAttention(8, 4, 2, attn_mask_type="no_mask", attn_bias_type=kind)
    verify({"out": module.apply({}, q, k, v, bias=bias)}, q, k, v, None, bias=bias * factor)


def test_module_layouts():
    q, k, v = floats(Q, Q, Q)

    def run(*arrays, **settings):
        return DotProductAttention(8, 4, **settings).apply({}, *arrays)

    results = [
        run(jnp.stack([q, k, v], 2), None, None, qkv_layout="bs3hd"),
        run(q, jnp.stack([k, v], 2), None, qkv_layout="bshd_bs2hd"),
        run(*(x.swapaxes(0, 1) for x in (q, k, v)), transpose_batch_sequence=True).swapaxes(0, 1),
        jax.vmap(run)(q, k, v),
    ]
    assert_close(results, [run(q, k, v)] * 4)


def test_module_dropout_and_learnable_softmax():
    arrays = floats(Q, KV, KV)
    module = DotProductAttention(8, 4, 2, 0.5, dropout_rng_name="noise", softmax_type="learnable")
    variables = jax.jit(partial(module.init, deterministic=True))(jax.random.key(0), *arrays)

    @jax.jit
    def offset_gradient(key):
        gradients = jax.grad(lambda p: module.apply(p, *arrays, rngs={"noise": key}).sum())(
            variables
        )
        return gradients["params"]["softmax_offset"]

    first, again, second = (offset_gradient(jax.random.key(seed)) for seed in (1, 1, 2))
    assert first.shape == (1, 4, 1, 1) and (first == again).all() and (first != second).all()


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"qkv_layout": "thd_thd_thd"}, {}, "qkv_layout"),
        ({"qkv_layout": "bs3hd"}, {}, "key must be None"),
        ({"max_segments_per_seq": 2}, {}, "max_segments_per_seq"),
        ({"context_parallel_axis": "x"}, {}, "context_parallel_axis"),
        ({"context_parallel_strategy": "RING"}, {}, "context_parallel_strategy"),
        ({"context_parallel_causal_load_balanced": True}, {}, "load_balanced"),
        ({"score_mod": abs}, {}, "score_mod"),
        ({}, {"score_mod_tensors": {}}, "score_mod_tensors"),
        ({"attn_mask_type": "alibi"}, {}, "attn_mask_type"),
        ({"attn_mask_type": "padding"}, {}, "needs a mask"),
        ({}, {"mask": HIDES}, "would ignore the mask"),
        ({"attn_bias_type": "no_bias"}, {"bias": np.zeros(14)}, "would ignore the bias"),
        ({"attn_bias_type": "post_scale_bias"}, {}, "needs a bias"),
        ({"num_gqa_groups": 4}, {}, "num_gqa_groups is 4"),
    ],
)
def test_module_refuses_by_name(settings, arguments, message):
    module = DotProductAttention(8, 4, **{"num_gqa_groups": 2, **settings})
    with pytest.raises(ValueError, match=message):
        module.apply({}, *floats(Q, KV, KV), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", pytest.param("flux", marks=pytest.mark.gpu)])
def test_flux_block_learns(size):
    example = runpy.run_path(str(ROOT / "examples" / "flux_block.py"))
    devices = jax.devices("cpu" if size == "small" else "gpu")
    losses = example["train"](example["SIZES"][size], 5, devices)
    assert losses[-1] < 0.9 * losses[0]
