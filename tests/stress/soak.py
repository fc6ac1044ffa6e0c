"""10,000 random calls that mix every option, on a Hopper. Run it by its path, before a release."""

import pytest

from . import draws
from .trials import check_random_calls

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]


@pytest.mark.parametrize("seed", range(100))
def test_a_hundred_calls(seed):
    backend = "sm90" if seed % 5 else "sm80"
    check_random_calls(backend, "cuda", 96, f"soak-{seed}", draws.EVERY_KIND[backend])
    check_random_calls(backend, "cuda", 4, f"costly-{seed}", draws.COSTLY)
