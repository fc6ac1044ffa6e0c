"""Conformance and a three-rank ring through `flash_attn.jax`."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from jax_frontend.support import normals, torch_rng_state, verify, with_gradients
from jax_frontend.test_conformance import check

from flash_attn.jax import arrange_sequence, flash_attn_func, restore_sequence, ring_attention
from flash_attn.jax._backends import neuron

from .cases import BOTH_FRONT_ENDS

jax.config.update("jax_num_cpu_devices", 8)
# PyTorch's tests run the same kernels on both.
GENERATIONS = ["trn2"]


@pytest.fixture
def on_cpu(launches, monkeypatch):
    monkeypatch.setattr(neuron, "PLATFORM", jax.default_backend())
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # a compiled call holds on to this test's launches


@pytest.mark.sampled(8)
@pytest.mark.parametrize("case", BOTH_FRONT_ENDS, ids=lambda case: case.name)
def test_case(launches, on_cpu, case):
    *_, results = check(case, "neuron")
    has_work = results.dq.numel()
    assert [direction for direction, _ in launches] == (["forward", "backward"] if has_work else [])


@pytest.mark.slow
def test_three_rank_ring(launches, on_cpu):
    length, key, split = 200, jax.random.key(3), PartitionSpec(None, "ring")
    q, dout = normals(*[(1, length, 4, 32)] * 2)
    k, v = normals(*[(1, length, 2, 32)] * 2, seed=1)
    ids = jnp.arange(length)[None] // 120
    options = {"causal": True, "dropout_p": 0.2, "dropout_rng": key, "backend": "neuron"}

    @functools.partial(
        jax.shard_map, mesh=Mesh(jax.devices("cpu")[:3], "ring"), in_specs=split, out_specs=split
    )
    def on_each_rank(q, k, v, ids):
        return ring_attention(
            q, k, v, axis_name="ring", layout="zigzag", length=length, segment_ids=ids, **options
        )

    def attention(*qkv):
        out = on_each_rank(*(arrange_sequence(x, 3, "zigzag") for x in (*qkv, ids)))
        return restore_sequence(out, 3, "zigzag", length=length)

    results = jax.jit(with_gradients(attention))(dout, q, k, v)
    verify(
        dict(zip(("out", "dq", "dk", "dv"), results, strict=True)),
        *(q, k, v, dout),
        upper=0,
        segment_ids_q=ids,
        segment_ids_k=ids,
        dropout_p=0.2,
        rng_state=torch_rng_state(key),
    )
    # Six chunks meet in 21 causal pairs.
    assert sorted(direction for direction, _ in launches) == ["backward"] * 21 + ["forward"] * 21


def test_the_graph_has_nothing_of_64_bits(launches, on_cpu):
    def attention(q, k, v):
        options = {"dropout_p": 0.2, "dropout_rng": jax.random.key(3), "backend": "neuron"}
        return flash_attn_func(q, k, v, segment_ids=jnp.zeros((1, 8), jnp.int32), **options)

    graph = str(jax.make_jaxpr(with_gradients(attention))(*normals(*[(1, 8, 1, 8)] * 4)))
    assert graph.count("pure_callback") == 2 and "64[" not in graph


def test_another_platform_is_refused(launches):
    x = np.zeros((1, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match="run on Trainium, with jax-neuronx"):
        flash_attn_func(x, x, x, backend="neuron")


def test_the_backend_imports_neither_torch_nor_nki():
    program = (
        "import sys; sys.modules.update(torch=None, nki=None);"
        "import numpy, flash_attn.jax; x = numpy.zeros((1, 4, 1, 8), 'float32');"
        "flash_attn.jax.flash_attn_func(x, x, x, backend='neuron')"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ValueError" in error and "install nki>=0.7" in error, error
