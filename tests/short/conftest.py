import pytest
from cuda_emulator import emulated_sm80, emulated_sm90


@pytest.fixture
def emulator(request):
    """A GPU of one multiprocessor, for which even a small call has many sequences."""
    name = getattr(request, "param", "sm90")
    with emulated_sm90() if name == "sm90" else emulated_sm80("compact") as gpu:
        gpu.multiprocessors = 1
        yield gpu
    assert gpu.bank_conflicts == 0
