"""Rows of millions of keys keep their mass, although matrix instructions truncate their sums."""

from itertools import product

import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

PAGE_SIZE = 256
# In eps, what a result near 1 may have lost before it is rounded. More would move 1 itself.
DRIFT = 1 / 4
TILED_ON_GPU = pytest.param("tiled", "cuda", marks=pytest.mark.gpu)


def dense(q, k, v, **options):
    return flash_attn_with_kvcache(q[None], k[None], v[None], **options)[0]


def packed(q, k, v, **options):
    starts = (torch.tensor([0, len(x)], dtype=torch.int32, device=q.device) for x in (q, k))
    return flash_attn_varlen_func(q, k, v, *starts, len(q), len(k), **options)


def paged(q, k, v, **options):
    pages = [x.unflatten(0, (-1, PAGE_SIZE)) for x in (k, v)]
    table = torch.arange(len(pages[0]), dtype=torch.int32, device=q.device).flip(0)[None]
    return flash_attn_with_kvcache(
        q[None], *pages, cache_seqlens=len(k), block_table=table, **options
    )[0]


def exact_attention(q, k, v):
    """For one head and small scores, in strips: the oracle would hold all scores at once."""
    total, weight = 0, 0
    for keys, values in zip(k[:, 0].split(1 << 17), v[:, 0].split(1 << 17), strict=True):
        weights = (q[:, 0].double() @ keys.double().T * q.shape[-1] ** -0.5).exp_()
        total, weight = total + weights @ values.double(), weight + weights.sum(1, keepdim=True)
    return (total / weight)[:, None]


def check_means(backend, device, keys, dtype, calls):
    """Each of `calls` is a function above, a number of queries and `num_splits`."""
    torch.manual_seed(0)
    calls, wrong = list(calls), []
    rows = max(queries for _, queries, _ in calls)
    q, k, v = (torch.randn(n, 1, 64, dtype=dtype, device=device) for n in (rows, keys, keys))
    ones, v = torch.ones_like(v), v.add_(1)
    exact = exact_attention(q, k, v)
    for attend, queries, num_splits in calls:
        options = {"num_splits": num_splits, "backend": backend}
        lost = (attend(q[:queries], k, ones, **options) - 1).abs().max().item()
        error = (attend(q[:queries], k, v, **options) - exact[:queries]).abs().max().item()
        if not (lost == 0 and error <= torch.finfo(dtype).eps * (1 / 2 + DRIFT)):
            wrong.append((attend.__name__, queries, num_splits, lost, error))
    assert not wrong


@pytest.mark.gpu
@pytest.mark.fused
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.variant)], ids=str
)
@pytest.mark.parametrize("keys", [1 << 17, 1 << 20, pytest.param(1 << 22, marks=pytest.mark.large)])
def test_the_mean_of_many_values(backend, device, keys, dtype):
    check_means(backend, device, keys, dtype, product((dense, packed, paged), (1, 64, 300), (0, 1)))


@pytest.mark.parametrize(("backend", "device"), [("aten", "cpu"), ("tiled", "cpu"), TILED_ON_GPU])
def test_the_mean_of_many_values_in_pytorch(backend, device):
    check_means(backend, device, 1 << 17, torch.float16, [(dense, 64, 0), (paged, 1, 0)])
