import pytest


@pytest.fixture
def times(backend, device):
    """Picks the full count for a GPU's kernels, and the small one for the CPU and `tiled`."""
    return lambda full, small: small if device == "cpu" or backend == "tiled" else full
