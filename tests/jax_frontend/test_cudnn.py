"""The cuDNN backend, on a GPU and with JAX's primitives lowered to a stand-in on the CPU."""

import warnings
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

from flash_attn import FallbackWarning
from flash_attn.jax import flash_attn_func, ring_attention
from flash_attn.jax._backends import cudnn, selection
from flash_attn.jax._backends.problem import Problem

from .support import normals, verify, with_gradients

Q, KV = (2, 40, 4, 64), (2, 40, 2, 64)
LIBRARY = cudnn.Cudnn().library


def scores_of(q, k, scale, mask_type, layout, **_):
    assert layout == LIBRARY.AttentionLayout.BTNH.value
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q.astype(jnp.float32), repeated(k, q))
    causal = mask_type is LIBRARY.MaskType.CAUSAL
    return jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf) if causal else scores


def repeated(x, q):
    return jnp.repeat(x, q.shape[2] // x.shape[2], 2).astype(jnp.float32)


def forward(q, k, v, *_, **options):
    scores = scores_of(q, k, **options)
    out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), repeated(v, q))
    return out.astype(q.dtype), jax.nn.logsumexp(scores, 3)


def backward(q, k, v, *rest, **options):
    lse, out, dout = (x.astype(jnp.float32) for x in rest[7:])
    weights = jnp.exp(scores_of(q, k, **options) - lse[..., None])
    delta = jnp.einsum("bqhd,bqhd->bhq", out, dout)[..., None]
    dscores = weights * (jnp.einsum("bqhd,bkhd->bhqk", dout, repeated(v, q)) - delta)
    dscores *= options["scale"]
    dk, dv = (
        jnp.einsum("bhqk,bqhd->bkhd", *pair).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
        for pair in ((dscores, q.astype(jnp.float32)), (weights, dout))
    )
    dq = jnp.einsum("bhqk,bkhd->bqhd", dscores, repeated(k, q))
    return [x.astype(q.dtype) for x in (dq, dk, dv)]


@pytest.fixture
def blackwell(monkeypatch):
    """Makes the CPU one, with cuDNN and without our kernels."""
    for primitive, function in (("fwd", forward), ("bwd", backward)):
        lowering = mlir.lower_fun(function, multiple_results=True)
        mlir.register_lowering(
            getattr(LIBRARY, f"_dot_product_attention_{primitive}_p"), lowering, "cpu"
        )
    gpus = [SimpleNamespace(compute_capability="10.0")]
    for module in (cudnn, selection):
        monkeypatch.setattr(module, "local_devices", lambda platform: gpus)
    monkeypatch.setattr(LIBRARY, "check_cudnn_version", lambda: 91900)
    backend = cudnn.Cudnn()
    entry = selection.KERNELS["cudnn"]._replace(platform="cpu", load=lambda: backend)
    monkeypatch.setattr(selection, "KERNELS", {"cudnn": entry})


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def attend(request):
    if request.param == "stand-in":
        request.getfixturevalue("blackwell")
    return partial(flash_attn_func, backend="cudnn")


@pytest.mark.parametrize("causal", [False, True])
def test_results_and_gradients(attend, causal):
    keys = KV if causal else (2, 75, 2, 64)
    q, k, v, dout = normals(Q, keys, keys, Q)
    found = jax.jit(with_gradients(partial(attend, causal=causal)))(dout, q, k, v)
    names = ("out", "dq", "dk", "dv")
    verify(dict(zip(names, found, strict=True)), q, k, v, dout, upper=0 if causal else None)


def test_the_lse_and_its_gradient(attend):
    q, k, v, dout = normals(Q, KV, KV, Q, dtype=jnp.float16)
    (dlse,) = normals((2, 4, 40), dtype=jnp.float32)
    run = with_gradients(partial(attend, causal=True, return_lse=True))
    (out, lse), dq, dk, dv = jax.jit(run)((dout, dlse), q, k, v)
    verify({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, q, k, v, dout, dlse, upper=0)


def test_equal_large_scores_share_the_gradient(attend):
    v, dout = normals(KV, Q)
    q, k = (jnp.full(shape, 1024, jnp.bfloat16) for shape in (Q, KV))
    out, _, _, dv = jax.jit(with_gradients(attend))(dout, q, k, v)
    verify({"out": out, "dv": dv}, q * 0, k * 0, v, dout)


@pytest.mark.parametrize(
    ("q", "k", "options", "reason"),
    [
        ((1, 16, 1, 64), KV, {}, "more than 16 queries"),
        ((2, 30, 2, 64), KV, {"upper": 0}, "as many queries as keys"),
        ((2, 40, 2, 20), (2, 40, 2, 20), {}, "multiple of 8"),
        (Q, KV, {"lower": -3}, "no window"),
        (Q, KV, {"deterministic": True}, "no deterministic"),
    ],
)
def test_the_rest_goes_on_without_a_warning(blackwell, q, k, options, reason):
    selection._warn_once.cache_clear()
    arrays = normals(q, k, k)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert selection.choose(None, *normals(Q, KV, KV), Problem(upper=0)).name == "cudnn"
        assert selection.choose(None, *arrays, Problem(**options)).name == "unfused"
    with pytest.raises(ValueError, match=reason):
        selection.choose("cudnn", *arrays, Problem(**options))


def test_a_ring_is_refused_since_its_steps_have_other_masks(blackwell):
    ring = partial(ring_attention, axis_name="ring", backend="cudnn")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("ring",))
    sharded = jax.shard_map(ring, mesh=mesh, in_specs=P(None, "ring"), out_specs=P(None, "ring"))
    with pytest.raises(ValueError, match="no top_left"):
        jax.eval_shape(sharded, *normals(Q, KV, KV))


def test_an_old_cudnn_or_another_jax_is_refused(blackwell, monkeypatch):
    monkeypatch.setattr(LIBRARY, "check_cudnn_version", lambda: 91002)
    assert "not 91002" in cudnn.Cudnn().machine_refusal()
    monkeypatch.delattr(LIBRARY, "_dot_product_attention_bwd_p")
    assert "does not offer cuDNN" in cudnn.Cudnn().machine_refusal()
