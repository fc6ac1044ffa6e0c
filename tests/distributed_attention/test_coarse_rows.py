"""Rows whose LSE cannot hold the logarithm of their number of keys get one device's results."""

import pytest
import torch
import torch.distributed as dist

from distributed_attention.workers import first_ranks
from flash_attn import flash_attn_func
from flash_attn.distributed import context_parallel_attention, gather_sequence, shard_sequence

RANKS, LENGTH = 3, 47


def compare_with_one_device(q, k, bias=None, **options):
    generator = torch.Generator().manual_seed(1)
    v, dout = torch.randn(2, *q.shape, generator=generator)
    dlse = torch.randn(q.shape[:3], generator=generator).mT
    place = {"group": first_ranks(RANKS), "layout": "zigzag"}

    def ring(*qkv, **options):
        out, lse = context_parallel_attention(
            *(shard_sequence(x, **place) for x in qkv), **place, **options
        )
        return gather_sequence(out, **place), gather_sequence(lse, dim=2, **place)

    def results(attend):
        leaves = [x.clone().requires_grad_() for x in (q, k, v, bias) if x is not None]
        learned = None if bias is None else leaves[3]
        outputs = attend(*leaves[:3], bias=learned, return_lse=True, **options)
        return *outputs, *torch.autograd.grad(outputs, leaves, (dout, dlse))

    found = results(ring)
    for gradient in found[2:]:
        dist.all_reduce(gradient, group=place["group"])
    for ours, wanted in zip(found, results(flash_attn_func), strict=True):
        size = wanted.abs().amax() if ours is not found[1] else 1
        torch.testing.assert_close(ours, wanted, rtol=1e-5, atol=1e-5 * float(size))


def check_hidden_rows(lowest):
    q, k = torch.randn(2, 2, LENGTH, 2, 16, generator=torch.Generator().manual_seed(0))
    # The first row's padding spans several blocks. The second has whole blocks of it too, after
    # real keys.
    is_pad = torch.stack((torch.arange(LENGTH) < 29, torch.arange(LENGTH) > 20))
    bias = torch.where(is_pad, lowest, 0.0)[:, None, None]
    compare_with_one_device(q, k, bias, causal=True)


def check_equal_scores(factor):
    x = (torch.arange(16.0) % 3 + 1).expand(1, LENGTH, 2, 16)
    compare_with_one_device(x * factor, x * abs(factor), window_size=(30, 9))


@pytest.mark.parametrize("lowest", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_rows_hidden_by_a_finite_bias(workers, lowest):
    workers.run(check_hidden_rows, lowest, ranks=RANKS)


@pytest.mark.parametrize("factor", [256, -4096])
def test_large_equal_scores(workers, factor):
    workers.run(check_equal_scores, factor, ranks=RANKS)
