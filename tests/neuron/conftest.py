import pytest

from .simulation import CORES, simulated


@pytest.fixture(params=list(CORES))
def launches(request):
    """Runs the test once on each generation, and lists the kernels that it launches."""
    with simulated(request.param) as launches:
        yield launches
