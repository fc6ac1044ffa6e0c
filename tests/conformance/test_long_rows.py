"""Rows of millions of keys keep their mass, although matrix instructions truncate their sums."""

from itertools import product

import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

PAGE_SIZE = 256
# What a result near 1 may have lost before it is rounded. Any more would move 1 itself in fp16.
DRIFT = 2**-12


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


@pytest.mark.gpu
@pytest.mark.fused
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.variant)], ids=str
)
@pytest.mark.parametrize("keys", [1 << 17, 1 << 20, pytest.param(1 << 22, marks=pytest.mark.large)])
def test_the_mean_of_many_values(backend, device, keys, dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, 1, 64, dtype=dtype, device=device) for n in (300, keys, keys))
    ones, v = torch.ones_like(v), v.add_(1)
    exact = exact_attention(q, k, v)
    wrong = []
    for attend, queries, num_splits in product((dense, packed, paged), (1, 64, 300), (0, 1)):
        options = {"num_splits": num_splits, "backend": backend}
        lost = (attend(q[:queries], k, ones, **options) - 1).abs().max().item()
        error = (attend(q[:queries], k, v, **options) - exact[:queries]).abs().max().item()
        if not (lost == 0 and error <= torch.finfo(dtype).eps / 2 + DRIFT):
            wrong.append((attend.__name__, queries, num_splits, lost, error))
    assert not wrong
