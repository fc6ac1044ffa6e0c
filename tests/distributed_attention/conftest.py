import pytest

from distributed_attention.workers import Workers


@pytest.fixture(scope="package")
def workers():
    pool = Workers(4)
    yield pool
    pool.close()
