"""Seeded random calls and corrupt indices, with guard regions round every buffer."""

import pytest

from .corruption import check_corrupt_cache_indices, check_corrupt_mixes, check_corrupt_offsets
from .draws import ENGINES, chunked, fp8_cache, inference, masked, wide_heads
from .trials import check_random_calls

pytestmark = pytest.mark.sampled(4)


# In parts, so that several processes can share them.
@pytest.mark.parametrize("seed", range(10))
def test_random_calls(backend, device, times, seed):
    check_random_calls(backend, device, times(170, 10), seed)


def test_random_calls_of_engines(backend, device, times):
    count = 6 if backend == "triton" else times(90, 15)  # which compiles for most of them
    check_random_calls(backend, device, count, kinds=ENGINES)


@pytest.mark.gpu
@pytest.mark.sm90
def test_random_calls_with_wide_heads():
    check_random_calls("sm90", "cuda", 100, kinds=(wide_heads,))


@pytest.mark.needs("mask")
def test_random_calls_with_masks(backend, device, times):
    check_random_calls(backend, device, times(100, 15), kinds=(masked,))


@pytest.mark.needs("attention_chunk")
def test_random_calls_with_chunks(backend, device, times):
    count = 6 if backend == "triton" else times(100, 15)
    check_random_calls(backend, device, count, kinds=(chunked,))


@pytest.mark.variant
@pytest.mark.needs("inference")
def test_random_calls_of_latent_sparse_and_fp8_caches(backend, device, times):
    check_random_calls(backend, device, times(100, 20), kinds=(inference,))


@pytest.mark.variant
@pytest.mark.needs("fp8_cache")
def test_random_and_corrupt_calls_on_fp8_caches(backend, device, times):
    check_random_calls(backend, device, times(150, 10), kinds=(fp8_cache,))
    check_corrupt_cache_indices(backend, device, times(40, 5), fp8="kv")
    check_corrupt_mixes(backend, device, times(30, 3), fp8="kv")


def test_corrupt_offsets(backend, device, times):
    check_corrupt_offsets(backend, device, times(100, 15))


def test_corrupt_mixes(backend, device, times):
    check_corrupt_mixes(backend, device, 3 if backend == "triton" else times(100, 12))


def test_corrupt_cache_indices(backend, device, times):
    check_corrupt_cache_indices(backend, device, times(150, 25))
