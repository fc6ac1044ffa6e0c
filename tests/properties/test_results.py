"""Any shapes, strides, dtypes and options give what the oracle gives."""

import pytest
from hypothesis import given, note, reject
from hypothesis import strategies as st
from stress import draws, trials

pytestmark = pytest.mark.sampled(6)

MIXED = pytest.param(draws.mixed_cache, marks=pytest.mark.variant)


@pytest.mark.parametrize("kind", [*draws.KINDS, MIXED], ids=lambda kind: kind.__name__)
@given(rng=st.randoms(use_true_random=False))
def test_call_matches_the_oracle(backend, device, kind, rng):
    trial = kind(rng, draws.space_of(backend, device))
    note(trial)
    try:
        trials.check(trial, backend, device)
    except ValueError as error:
        if trials.is_refusal(error):
            reject()
        raise
