"""10,000 random calls that mix every option, on a Hopper. Run it by its path, before a release."""

import pytest

from . import draws
from .trials import check_random_calls

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

COMMON = (*draws.KINDS, *draws.ENGINES, draws.masked, draws.chunked, draws.fp8_cache)
ONLY_SM90 = (draws.all_fp8, draws.wide_cache, draws.wide_heads)
# The oracle takes about a second for each of these.
COSTLY = (draws.crowd, draws.longer)


@pytest.mark.parametrize("seed", range(100))
def test_a_hundred_calls(seed):
    backend, kinds = ("sm90", COMMON + ONLY_SM90) if seed % 5 else ("sm80", COMMON)
    check_random_calls(backend, "cuda", 96, f"soak-{seed}", kinds)
    check_random_calls(backend, "cuda", 4, f"costly-{seed}", COSTLY)
