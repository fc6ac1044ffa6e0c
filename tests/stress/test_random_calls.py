"""Seeded random calls and corrupt indices, with guard regions round every buffer."""

import pytest

from .corruption import check_corrupt_cache_indices, check_corrupt_offsets
from .trials import check_random_calls


# In parts, so that several processes can share them.
@pytest.mark.parametrize("seed", range(10))
def test_random_calls(backend, device, times, seed):
    check_random_calls(backend, device, times(170, 10), seed)


def test_corrupt_offsets(backend, device, times):
    check_corrupt_offsets(backend, device, times(100, 15))


def test_corrupt_cache_indices(backend, device, times):
    check_corrupt_cache_indices(backend, device, times(150, 25))
