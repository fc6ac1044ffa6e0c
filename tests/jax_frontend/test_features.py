"""JAX's side of tests/frontend/test_features.py."""

import dataclasses

import jax.numpy as jnp
import pytest

from flash_attn._core import features
from flash_attn.jax import flash_attn_func
from flash_attn.jax._backends.problem import Problem

X = jnp.zeros((1, 4, 1, 8), jnp.bfloat16)
# Set exactly when a classified field is, or never seen by a backend.
COMPANIONS = {"segment_ids_k", "dropout_p", "dropout_origin", "checkpoint_name"}
COMPANIONS |= {"mask_bitmaps", "mask_intervals"}


@pytest.mark.parametrize("field", dataclasses.fields(Problem), ids=lambda field: field.name)
def test_every_field_is_classified(field):
    problem = Problem(**{field.name: 0 if field.default else 1})
    assert len(features.features_of(problem)) == (field.name not in COMPANIONS)


def test_a_made_up_feature_is_refused(jax_backend, monkeypatch):
    monkeypatch.setattr(features, "features_of", lambda problem: ("made_up",))
    for backend in (jax_backend, None):
        with pytest.raises(ValueError, match="takes no made_up"):
            flash_attn_func(X, X, X, backend=backend)


def test_the_handler_refuses_an_option_that_it_skips(host_backend):
    option = dataclasses.field(default=0, metadata={"static": True})
    longer = dataclasses.make_dataclass(
        "Problem", [("made_up", "int", option)], bases=(Problem,), frozen=True
    )
    with pytest.raises(ValueError, match="an option is unknown"):
        host_backend.forward(X, X, X, longer())


def test_the_handler_refuses_an_array_that_it_skips(host_backend, monkeypatch):
    arrays = "flash_attn.jax._backends.fused.problem_arrays"
    monkeypatch.setattr(arrays, lambda problem: {"made_up": X})
    with pytest.raises(ValueError, match="made_up is unknown"):
        host_backend.forward(X, X, X, Problem())
