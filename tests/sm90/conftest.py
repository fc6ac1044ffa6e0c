import pytest
from cuda_emulator import emulated_sm90


@pytest.fixture
def emulated():
    with emulated_sm90() as gpu:
        yield gpu
