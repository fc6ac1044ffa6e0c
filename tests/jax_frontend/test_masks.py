"""A mask under JAX's transformations. test_conformance.py holds its results to the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from flash_attn import masks
from flash_attn.jax import flash_attn_func

from .support import assert_close, normals, with_gradients
from .test_sharding import TOKENS, check, make_mesh

pytestmark = pytest.mark.sampled(4)

LENGTH = 130


def arrays(count, batch=1, heads=2):
    return normals(*[(batch, LENGTH, heads, 8)] * count, dtype=jnp.float32)


def random_mask(seed, batch=1, heads=2):
    starts = np.random.default_rng(seed).integers(LENGTH, size=(batch, heads, LENGTH, 1))
    return masks.from_intervals(jnp.asarray(starts), starts + 40, LENGTH)


def as_bias(mask):
    return mask.to_dense().numpy()


def test_a_mask_is_an_argument_of_jit_and_of_vmap():
    traces, qkv = [], arrays(3)

    @jax.jit
    def attend(mask):
        traces.append(mask)
        return flash_attn_func(*qkv, mask=mask)

    both = [random_mask(seed) for seed in range(2)]
    expected = [flash_attn_func(*qkv, bias=as_bias(mask)) for mask in both]
    assert_close([attend(mask) for mask in both], expected)
    assert len(traces) == 1
    assert_close(list(jax.vmap(attend)(jax.tree.map(lambda *x: jnp.stack(x), *both))), expected)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mask_follows_sharded_heads_and_batches(axes):
    mask = masks.from_dense(random_mask(0, 2, 4).to_dense())
    check(
        lambda *qkv: flash_attn_func(*qkv, mask=mask),
        lambda *qkv: flash_attn_func(*qkv, bias=as_bias(mask)),
        arrays(4, 2, 4),
        [TOKENS] * 4,
        make_mesh(axes, axes),
    )


def test_empty_cells_are_skipped_and_a_bad_index_spoils_its_rows(monkeypatch):
    monkeypatch.setattr("flash_attn.masks._blocks.checks_enabled", lambda _: False)
    mask = masks.from_block_indices(np.array([[[[0], [0], [3]]]]), 64, LENGTH, LENGTH)
    dout, q, k, v = arrays(4)
    attend = with_gradients(lambda *qkv: flash_attn_func(*qkv, mask=mask))
    out, dq, _, _ = attend(dout, q, k, v.at[:, 64:].set(jnp.nan))
    assert_close(out[:, :128], flash_attn_func(q[:, :128], k[:, :64], v[:, :64]))
    assert jnp.isfinite(dq[:, :128]).all()
    assert jnp.isnan(attend(dout, q, k, v)[0][:, 128:]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((LENGTH, LENGTH), bool)}, "mask must be a flash_attn.masks.Mask"),
        ({"mask": masks.neighborhood(9, 3)}, "mask was built for 9 queries"),
        ({"mask": random_mask(0, heads=3)}, "mask has 3 heads"),
        ({"attention_chunk": -1}, "attention_chunk must be positive"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_func(*(x.astype(jnp.float16) for x in arrays(3)), **options)
