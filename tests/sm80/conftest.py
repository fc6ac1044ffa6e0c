import pytest
from cuda_emulator import SHARED_BYTES, emulated_sm80


@pytest.fixture
def emulated():
    with emulated_sm80() as gpu:
        yield gpu
    assert gpu.bank_conflicts == 0


@pytest.fixture(params=SHARED_BYTES)
def either_room(request):
    """The emulator, with the shared memory of an A100 and then with that of a consumer GPU."""
    with emulated_sm80(request.param) as gpu:
        yield gpu
    assert gpu.bank_conflicts == 0
